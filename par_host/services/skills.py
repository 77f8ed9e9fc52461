"""`skills`: folders of instructions that a run takes on, and that may narrow its tools."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import ClassVar, Literal, Protocol

from par_host.services.events import Event
from par_host.services.scopes import DEFAULT_SCOPE, AnyScope
from par_host.services.values import value_type


@value_type(frozen=True, slots=True)
class Skill:
    id: str
    description: str
    path: Path
    """Its file. Bundled files lie in the same folder."""
    body: str = ""
    trigger: Literal["model", "auto", "keyword", "manual"] = "model"
    keywords: tuple[str, ...] = ()
    allowed_tools: tuple[str, ...] = ("*",)
    denied_tools: tuple[str, ...] = ()
    instructions: str | None = None
    """What replaces the agent's own while it is active."""

    def allows(self, tool: str) -> bool:
        """Both lists hold names and `*` patterns, in any case."""

        def among(patterns: Sequence[str]) -> bool:
            return any(fnmatchcase(tool.lower(), pattern.lower()) for pattern in patterns)

        return among(self.allowed_tools) and not among(self.denied_tools)


@value_type(frozen=True, slots=True)
class SkillProblem:
    """Why a file is no usable skill, or which part of it does not act as it says."""

    path: Path
    reason: str


class SkillActivated(Event):
    """A skill comes into force in a session."""

    type: ClassVar[str] = "skill/activated"
    skill: str


class SkillDeactivated(Event):
    """A skill is deactivated, or a session's next turn goes without it."""

    type: ClassVar[str] = "skill/deactivated"
    skill: str


class SkillService(Protocol):
    async def list(self) -> Sequence[Skill]:
        """The usable skills as they are now, in order of id."""

    async def problems(self) -> Sequence[SkillProblem]: ...

    async def activate(self, skill: str, session_id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> None:
        """Keep a skill active in a session, which is made if need be. It waits for a running turn.

        Raises `unknown_skill`. A repeat changes nothing.
        """

    async def deactivate(self, skill: str, session_id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> None:
        """Undo `activate`, even for a skill that is gone. Raises `unknown_skill` and `session_not_found`."""

    async def active(self, session_id: str, *, scope: AnyScope = DEFAULT_SCOPE) -> Sequence[str]:
        """The ids that `activate` has stored, in order. Raises `session_not_found`."""
