import sys
from pathlib import Path
from textwrap import dedent

import pytest

from support.distributions import Distributions

PROBE = """
    from pathlib import Path
    from pydantic import BaseModel, Field, SecretStr
    from par_host import plugin

    class Limits(BaseModel):
        low: int = 0
        high: int = 9
        log: Path | None = None

    class Config(BaseModel):
        text: str = ""
        count: int = Field(default=0, description="How many.")
        either: int | list[str] = 0
        key: SecretStr | None = None
        limits: Limits = Limits()
        rules: list[Limits] = []
        path: Path = Path("default.db")
        paths: list[Path] = [Path("default.d")]
        source: Path | None = Field(default=None, alias="from")

    class Needs(BaseModel):
        url: str = Field(description="The server's address.")

    @plugin
    def probe(ctx, config: Config): ...

    @plugin
    def twin(ctx, config: Config): ...

    @plugin
    def needy(ctx, config: Needs): ...
"""


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Has the plugins `probe`, `twin` and `needy` installed."""
    with Distributions(tmp_path / "site", monkeypatch) as site:
        points = {name: f"kernel_probe:{name}" for name in ("probe", "twin", "needy")}
        site.install("kernel-probe", {"par_host.plugins": points}, {"kernel_probe": PROBE})
        yield site
    sys.modules.pop("myapp", None)


@pytest.fixture
def write():
    def write(name, text):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text if isinstance(text, bytes) else dedent(text).encode())

    return write
