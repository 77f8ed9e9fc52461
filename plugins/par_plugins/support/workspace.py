"""The folders that a tool may work in."""

import os
from collections.abc import Iterable
from pathlib import Path

from par_host import ParError

PRIVATE = (".par", ".env")
"""The runtime's data and secrets: out of reach at any depth below a root, as are `.env.local` and the like."""
_SAMPLES = (".env.example", ".env.sample", ".env.template")
MAX_PATH = 4096


def is_private(name: str) -> bool:
    name = name.casefold().partition(":")[0].rstrip(". ")  # spellings that some file systems take for one name
    return name in PRIVATE or (name.startswith(".env.") and name not in _SAMPLES)


class Workspace:
    """Admits paths that lie in one of the roots. A relative path starts from the first."""

    def __init__(self, roots: Iterable[str | Path]) -> None:
        self.roots = tuple(Path(os.path.realpath(root)) for root in roots)
        if not self.roots:
            raise ParError("A workspace has no roots.", remedy="Name at least one folder in `roots`.")

    def admit(self, path: str | Path) -> Path:
        """The real path, which need not exist, with every symbolic link followed."""
        text = os.fspath(path)
        try:
            if len(text) > MAX_PATH or "\0" in text:
                raise ValueError
            given = self.roots[0] / text
            real = Path(os.path.realpath(given))
            # At a loop of links `realpath` gives up, and leaves the rest of the path unresolved.
            if any(os.path.islink(step) for step in (real, *real.parents)):
                raise ValueError
        except (OSError, ValueError, RecursionError):
            cause = f"{text[:200]!r} is not a usable path: it is too long, has a forbidden character, or loops."
            raise ParError(cause, code="invalid_path", remedy="Give the plain path of a file or folder.") from None
        if not any(real.is_relative_to(root) for root in self.roots):
            raise ParError(
                f"{text!r} leads outside the workspace.",
                category="permission_denied",
                code="outside_workspace",
                remedy=f"Use a path under {' or '.join(map(str, self.roots))}.",
            )
        if self._private(real) or self._private(Path(os.path.normpath(given))):
            raise ParError(
                f"{text!r} holds the runtime's own data or secrets, which tools cannot reach.",
                category="permission_denied",
                code="protected_path",
                remedy="Do without it, or ask the user for what you need.",
            )
        return real

    def _private(self, path: Path) -> bool:
        """Judged below the nearest root, so that naming such a folder as a root opens it."""
        below = [path.relative_to(root).parts for root in self.roots if path.is_relative_to(root)]
        return any(map(is_private, min(below, key=len, default=())))
