"""The settings of the `skills` plugin."""

from pathlib import Path
from typing import ClassVar

from pydantic import BaseModel, Field


class Config(BaseModel):
    shorthand: ClassVar[str] = "active"

    paths: list[Path] = Field([], description="Folders of skills, or of one skill. A later one wins an id.")
    discover: bool = Field(True, description="Whether `.par/skills` is read, at home and beside the composition.")
    builtin_triggers: bool = Field(False, description="Whether the built-in skills act without being named.")
    # Strict, since a set would not be logged, and a resumed turn would lose its filters.
    active: list[str] = Field([], strict=True, description="A list of the ids of the skills that a run has active.")
