"""What a model's name selects: a file here, a file on the hub, or a repository to convert."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from par_host import ParError

DEFAULT_REPO = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMOLLM2_TEMPLATE = Path(__file__).with_name("smollm2.jinja")
FORMS = (
    'Name "default", a file as "<path>.gguf", a file on the Hugging Face hub as "<owner>/<repo>/<file>.gguf", '
    'or a SmolLM2 Instruct model as "<owner>/<repo>".'
)
_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]{0,95}/\w[\w.-]{0,95})(?P<file>(/\w[\w.+-]{0,199})*)", re.ASCII)
_SHARD = re.compile(r"-\d{5}-of-\d{5}\.gguf$", re.IGNORECASE)


@dataclass(frozen=True)
class Model:
    path: Path
    """Where the GGUF file is, or will be."""
    repo: str | None = None
    file: str | None = None
    """Its name within `repo`."""

    @property
    def is_converted(self) -> bool:
        return self.repo is not None and self.file is None


def resolve(name: str, root: Path, cache: Path) -> Model:
    hub = _HUB_NAME.fullmatch(DEFAULT_REPO if name == "default" else name)
    if not name.lower().endswith(".gguf"):
        if hub and not hub["file"]:
            return Model(cache / hub["repo"] / "converted.Q4_0.gguf", hub["repo"])
        raise ParError(f"{name!r} does not name a local model.", code="unknown_model", remedy=FORMS)

    path = root / os.path.expanduser(name)
    if os.path.isfile(path):
        return Model(path)
    # A slip in a path under an existing folder is not a question for the hub.
    if not hub or not hub["file"] or os.path.isdir(root / name.partition("/")[0]):
        remedy = f"A relative path starts at {root}. {FORMS}"
        raise ParError(f"There is no model file {path}.", code="unknown_model", remedy=remedy)
    if _SHARD.search(name):
        raise ParError(
            f"{name!r} is one part of a model that is split over several files.",
            category="unsupported",
            code="unsupported_model",
            remedy="Download all its parts into one folder, and name the path of the first.",
        )
    return Model(cache / name, hub["repo"], hub["file"][1:])
