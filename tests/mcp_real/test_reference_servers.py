"""The MCP project's own servers, over stdio. Their HTTP modes listen on every interface, so no test starts those."""

import asyncio
import os
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from par_host import Host, McpService, ToolProgressed
from par_host.testing import ScriptedModel
from support.mcp_real import npm_program

pytestmark = pytest.mark.real
call = ScriptedModel.call


@asynccontextmanager
async def serving(name, argument, model=None):
    """A host with that server, whose process must be gone once the host has closed."""
    program = [*npm_program(f"mcp-server-{name}"), argument]
    server = {"command": "sh", "args": ["-c", 'echo $$ > pid; exec "$@"', "sh", *program], "cwd": os.getcwd()}
    tree = {
        "services": {"session_storage": {"use": "memory"}},
        "plugins": {"mcp": {"servers": {name: server}}},
        "agents": {"a": {"model": "mock/m", "tools": [f"mcp__{name}__*"]}},
    }
    async with Host.from_dict(tree, instances={"providers.mock": model or ScriptedModel()}) as host:
        assert [(it.status, it.error, it.skipped) for it in host.get(McpService).servers()] == [("ready", None, {})]
        pid = int(Path("pid").read_text())
        os.kill(pid, 0)
        yield host
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("pid").read_text()), 0)


async def test_an_agent_reads_and_writes_files(tmp_path):
    (root := tmp_path / "root").mkdir()
    (root / "in.txt").write_text("café ☃", encoding="utf-8")

    def shout(request):
        return call(
            "mcp__filesystem__write_file", path=str(root / "out.txt"), content=request.messages[-1].text.upper()
        )

    model = ScriptedModel(
        call("mcp__filesystem__read_text_file", path=str(root / "in.txt")),
        shout,
        call("mcp__filesystem__write_file", path=str(tmp_path / "outside.txt"), content="x"),
        lambda request: request.messages[-1].text,
    )
    async with serving("filesystem", str(root), model) as host:
        result = await host.agents.invoke("a", "Copy it in capitals.")
    model.assert_done()
    assert (root / "out.txt").read_text(encoding="utf-8") == "CAFÉ ☃"
    assert "Access denied" in result.text
    assert not (tmp_path / "outside.txt").exists()


async def test_tools_progress_resources_and_prompts():
    model = ScriptedModel(
        call("mcp__everything__get-sum", a=2, b=40),
        call("mcp__everything__trigger-long-running-operation", duration=0.8, steps=4),
        "Done.",
    )
    fractions = asyncio.Queue()
    async with serving("everything", "stdio", model) as host:
        host.events.subscribe(ToolProgressed, lambda event: fractions.put_nowait(event.fraction))
        await host.agents.invoke("a", "Add, then work.")
        assert "42" in model.requests[1].messages[-1].text
        assert "completed" in model.requests[2].messages[-1].text
        # The last notice races with the result, and a client may drop it.
        assert [await asyncio.wait_for(fractions.get(), 10) for _ in range(3)] == [0.25, 0.5, 0.75]
        assert (await host.tools.call("mcp__everything__get-sum", {"a": "two"})).code == "invalid_arguments"

        resources = {it.uri: it for it in await host.get(McpService).resources("everything")}
        assert resources["demo://resource/dynamic/blob/{resourceId}"].template
        document = resources["demo://resource/static/document/architecture.md"]
        [page] = await host.get(McpService).read_resource("everything", document.uri)
        assert (page.media_type, "Architecture" in page.data) == ("text/markdown", True)
        [blob] = await host.get(McpService).read_resource("everything", "demo://resource/dynamic/blob/7")
        assert blob.data.startswith(b"Resource 7")

        prompts = {it.name: it.arguments for it in await host.get(McpService).prompts("everything")}
        assert prompts["args-prompt"] == {"city": True, "state": False}
        [message] = await host.get(McpService).render_prompt("everything", "args-prompt", {"city": "Oslo"})
        assert (message.role, message.text) == ("user", "What's weather in Oslo?")


async def test_a_server_at_work_ends_with_its_host():
    working = asyncio.Event()
    model = ScriptedModel(call("mcp__everything__trigger-long-running-operation", duration=100, steps=1000))
    async with serving("everything", "stdio", model) as host:
        host.events.subscribe(ToolProgressed, lambda event: working.set())
        turn = asyncio.create_task(host.agents.invoke("a", "Work."))
        await asyncio.wait_for(working.wait(), 30)
        turn.cancel()  # the server works on regardless, so closing its input does not end it
        with pytest.raises(asyncio.CancelledError):
            await turn
