"""Switch a session into review mode and out again. The model tries to write in both."""

import asyncio
from pathlib import Path

from par_host import Host, SkillService
from par_host.testing import ScriptedModel

COMPOSITION = {
    "services": {"session_storage": {"use": "memory"}},
    "plugins": {"skills": {"paths": [Path(__file__).absolute().parent / "skills"], "discover": False}},
    "agents": {"editor": {"model": "mock/any", "tools": ["*_draft"]}},
}


async def main() -> None:
    versions = ["Helo"]
    model = ScriptedModel(*[ScriptedModel.call("write_draft", text="Hello"), "Done."] * 2)
    async with Host.from_dict(COMPOSITION, instances={"providers.mock": model}) as host:

        @host.tools.register
        async def read_draft() -> str:
            """Read the draft."""
            return versions[-1]

        @host.tools.register
        async def write_draft(text: str) -> str:
            """Replace the draft."""
            versions.append(text)
            return "Saved."

        skills = host.get(SkillService)
        for mode, switch in ("review", skills.activate), ("normal", skills.deactivate):
            await switch("review", "letter")
            await host.agents.invoke("editor", "See to the spelling.", session_id="letter")
            print(f"After a turn in {mode} mode: {versions[-1]}")


if __name__ == "__main__":
    asyncio.run(main())
