"""A decider's arguments, on their way through the hooks that the model's have passed."""

import json
from collections.abc import Mapping
from typing import Any


def differing(one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    """The names of the arguments that differ as JSON, in which 1 is not true."""

    def text(arguments: Mapping[str, Any], name: str) -> str | None:
        return json.dumps(arguments[name], sort_keys=True) if name in arguments else None

    return [name for name in {**one, **other} if text(one, name) != text(other, name)]


class Revision:
    """The decider saw what the hooks had made of the call, so a hook that converts a value must not do so twice."""

    def __init__(self, asked: dict[str, Any], approved: dict[str, Any], changed: list[str]) -> None:
        self.asked = asked
        """What the hooks made of the caller's arguments."""
        self._proposed, self._written = approved, [name for name in changed if name in approved]
        self.shown = {name: approved[name] for name in differing(approved, asked) if name in approved.keys() - changed}
        """What the decider saw and left alone, where the hooks now give something else."""
        self._rewritten: dict[str, Any] | None = None
        self.granted: dict[str, Any] | None = None
        self.refused: list[str] = []

    @property
    def decided(self) -> dict[str, Any]:
        return {name: self._proposed[name] for name in self._written if name in self._proposed}

    def proposal(self, given: dict[str, Any]) -> dict[str, Any]:
        """For the next pass. What the decider left alone enters the hooks as the caller gave it."""
        others = {*self._written, *self.shown}
        return {name: value if name in others else given.get(name, value) for name, value in self._proposed.items()}

    def take(self, passed: dict[str, Any]) -> None:
        """A rewrite of the decider's values counts once a further pass leaves it alone, as a cap does.

        One that brings back the value which the decider turned down does not.
        """
        moved = [name for name in differing(self._proposed, passed) if name in self._written]
        if not moved:
            self.granted = passed if self._rewritten is None else self._rewritten
        elif self._rewritten is None and {*moved} <= {*differing(self.asked, passed)}:
            kept = {name: value for name, value in self._proposed.items() if name not in moved}
            self._rewritten, self._proposed = passed, kept | {name: passed[name] for name in moved if name in passed}
        else:
            self.refused = moved
