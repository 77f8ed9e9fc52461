"""Globs and regular expressions. The search worker loads this module, so it imports only the standard library."""

import fnmatch
import re
from collections.abc import Sequence

from .text import Refusal

_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_ATOMS = re.compile(r"\\.|\[\^?+\]?+(?:\\.|[^\]\\])*+\]", re.DOTALL)


class Glob:
    """`*`, `?`, `[a-z]`, `{a,b}` and `**`. Without a slash it matches a name at any depth."""

    def __init__(self, pattern: str) -> None:
        self._choices = []
        for choice in _expand(pattern):
            parts = choice.rstrip("/").split("/")
            if choice.startswith("/") or ".." in parts:
                raise Refusal("invalid_pattern", "A glob must be relative, without '..'.", "Put the folder in `path`.")
            parts = ["**", *parts] if len(parts) == 1 else [part for part in parts if part not in ("", ".")]
            if parts[-1:] == ["**"]:
                parts.append("*")
            self._choices.append([None if part == "**" else re.compile(fnmatch.translate(part)) for part in parts])

    def matches(self, names: Sequence[str]) -> bool:
        for choice in self._choices:
            reached = [0]  # how many names the parts so far can have taken
            for part in choice:
                if part is None:
                    reached = [*range(reached[0], len(names) + 1)]
                elif not (reached := [at + 1 for at in reached if at < len(names) and part.match(names[at])]):
                    break
            if len(names) in reached:
                return True
        return False


def _expand(pattern: str) -> list[str]:
    choices = [pattern]
    for at, _ in enumerate(choices):  # grows as it goes
        while found := _BRACES.search(choice := choices[at]):
            choices[at], *others = (choice[: found.start()] + it + choice[found.end() :] for it in found[1].split(","))
            choices += others
            if len(choices) > 256:
                raise Refusal("invalid_pattern", "The glob has over 256 alternatives.", "Use fewer braces.")
    return choices


def compile_regex(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError, ValueError, Warning) as error:
        cause = f"The pattern is not a regular expression: {error}."
        raise Refusal("invalid_pattern", cause, r"Put \ before a literal ( [ * + or ?. Globs go in `glob`.") from None


def safe_width(pattern: str) -> int:
    """The longest line on which the pattern is sure to end soon, for where a match cannot be interrupted."""
    bare = _ATOMS.sub("a", pattern)
    repeats = len(re.findall(r"[*+{]", bare))
    forks = len(re.findall(r"(?<![(*+}])\?", bare)) + (bare.count("|") if "(" in bare else 0)
    width = int((1e8 / 2 ** min(forks, 64)) ** (1 / (repeats + 1)))
    if width < 100 or re.search(r"\)[*+{]|\(\?(#|[a-z]*x)", bare):
        cause = "The pattern might run too long, and on this platform it could not be stopped."
        raise Refusal("runaway_pattern", cause, "Repeat no group, and use * and + at most twice.")
    return width
