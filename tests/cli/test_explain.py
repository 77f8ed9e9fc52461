"""`par check --explain`."""

from argparse import Namespace
from pathlib import Path

import pytest

from par_host import Invocation
from support.cli import par
from support.distributions import Distributions

SOURCE = """
from dataclasses import dataclass
from pydantic import BaseModel, Field, Secret, SecretStr
from par_host import plugin

@dataclass
class Login:
    user: str
    pin: SecretStr

class Config(BaseModel):
    logins: list[Login] = []
    vault: dict[str, list[SecretStr | None]] = {}
    number: Secret[int] | None = None
    word: SecretStr = Field(SecretStr("hunter2"), alias="magic")
    url: str = "redis://:hunter2@127.0.0.1"
    extra: dict = {}

@plugin
def safe(ctx, config: Config): ...
"""


def explained(*words):
    outcome = par("check", "--explain", "--json", *words)
    return outcome.code, {".".join(row.pop("key")): tuple(row.values()) for row in outcome.json["settings"]}


def test_each_value_has_its_origin(monkeypatch):
    monkeypatch.setenv("FIRST", "1")
    Path("sub").mkdir()
    Path("sub/.env").write_text("SECOND=2")
    Path("sub/base.toml").write_text('[plugins.retry]\nmax_delay = "${SECOND}"\nmax_attempts = "${SECOND}"')
    Path("compose.toml").write_text(
        'extends = ["sub/base.toml"]\n[plugins.retry]\nmax_attempts = 4\ninitial_delay = "${FIRST}.${THIRD:-5}"'
    )
    code, rows = explained("--set", "services.tools.timeout=9")
    assert code == 0
    assert rows["services.tools.use"] == ("registry", "defaults", {})
    assert rows["services.tools.timeout"] == (9, "overrides", {})
    assert rows["plugins.retry.max_attempts"] == (4, "compose.toml", {})
    assert rows["plugins.retry.max_retry_after"] == (120, "plugin default", {})
    assert rows["plugins.retry.initial_delay"] == ("1.5", "compose.toml", {"FIRST": "environment", "THIRD": "unset"})
    sub = Path.cwd() / "sub"
    assert rows["plugins.retry.max_delay"] == ("2", str(sub / "base.toml"), {"SECOND": str(sub / ".env")})
    shown = " ".join(par("check", "--explain").out.split())
    assert 'plugins.retry.initial_delay = "1.5" # compose.toml, ${FIRST}: environment, ${THIRD}: unset' in shown


@pytest.mark.parametrize(
    ("text", "code", "visible"),
    [
        (
            """
            [plugins.safe]
            logins = [{user = "ana", pin = "hunter2"}]
            vault.a = ["hunter2"]
            number = 271828
            magic = "hunter2"
            extra = {headers = {x = "hunter2"}, deep = [{password = "hunter2"}], a = "/${MY_TOKEN}/"}
            [providers.openai]
            api_key = "hunter2"
            base_url = "http://me:hunter2@127.0.0.1:9/v1?sig=hunter2"
            headers.X-Any = "hunter2"
            body = {a = "db://me:a/b#hunter2@c@host", b = "host=x password=hunter2"}
            [agents.a]
            model = "openai/m"
            options.safe.magic = "hunter2"
            """,
            0,
            ['"user": "ana"', "http://<hidden>@127.0.0.1:9/v1?<hidden>", '"max_completion_tokens"'],
        ),
        (
            """
            stray = "hunter2"
            plugins.broken = {plain = "hunter2", number = 271828, list = [{a = "hunter2"}]}
            plugins.absent.plain = "hunter2"
            plugins.safe = {enabled = false, magic = "hunter2"}
            providers.openai = {api_kye = "hunter2", timeout = "hunter2", headers = "hunter2", base_url = "${NOPE}"}
            plugins.retry.max_attempts = 7
            agents.a = {model = "openai/m", options.broken.plain = "hunter2"}
            """,
            2,
            ['plugins.broken.plain = "<hidden>"', "max_attempts = 7", "enabled = false", "${NOPE}: unset"],
        ),
        ("not toml hunter2", 2, ['services.events.use = "bus"']),
    ],
    ids=["sound", "faulty", "unreadable"],
)
def test_no_secret_shows(text, code, visible, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    Path("compose.toml").write_text(text)
    with Distributions(tmp_path / "site", monkeypatch) as site:
        site.install("acme", {"par_host.plugins": {"safe": "acme:safe", "broken": "gone:thing"}}, {"acme": SOURCE})
        shown, as_json = par("check", "--explain"), par("check", "--explain", "--json")
    assert (shown.code, as_json.code) == (code, code), shown.err
    assert as_json.json["settings"]
    assert [part for part in visible if part not in shown.out] == []
    everything = shown.out + shown.err + as_json.out + as_json.err
    assert [line for line in everything.splitlines() if "hunter2" in line or "271828" in line] == []


def test_a_variable_that_is_a_secret_somewhere_is_hidden_everywhere(monkeypatch):
    monkeypatch.setenv("PLAIN", "hush-hush")
    Path("compose.toml").write_text('providers.openai.api_key = "${PLAIN}"\nagents.a = {model = "openai/${PLAIN}"}')
    shown = {setting.key: setting.value for setting in Invocation(Namespace()).explain()}
    assert shown["agents", "a", "model"] == shown["providers", "openai", "api_key"] != "hush-hush"
