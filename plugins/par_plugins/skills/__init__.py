"""Skills: folders of instructions that a run takes on, and that may narrow its tools."""

import os
from pathlib import Path

from par_host import Context, SkillService, plugin
from par_plugins.skills.config import Config
from par_plugins.skills.library import Library
from par_plugins.skills.runs import TOOL, Runs
from par_plugins.skills.service import Skills


@plugin(requires=["events", "sessions", "tools"], provides="skills", protocol=SkillService)
def skills(ctx: Context, config: Config) -> SkillService:
    """Offer skills to every agent, and hold each run to the filters of those that are active."""
    usual = [Path(os.path.expanduser("~/.par/skills")), ctx.root / ".par/skills"] if config.discover else []
    library = Library(usual, config.paths, config.builtin_triggers)
    service = Skills(ctx, library)
    runs = Runs(ctx, config, library, service.projection)
    ctx.tools.register(runs.load_skill, name=TOOL, idempotent=True)
    ctx.hooks.add(runs.prepare_turn, priority=-1000)  # an override replaces the agent's words, not other plugins'
    ctx.hooks.add(runs.prepare_step, priority=-1000)  # ahead of those that measure the request
    ctx.hooks.add(runs.wrap_tool_call, priority=1000)  # inside those that rename a call
    return service
