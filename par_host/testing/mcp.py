"""The contract of the `mcp` service, which connects a host to MCP servers."""

import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

from par_host import Event, File, Host, Image, McpContent, McpPrompt, McpResource, McpService, RunContext
from par_host.testing.agents.rig import ANNOUNCED, ERRORS, Rig, ServiceContract, promises, refused, same, until

OFFERED = "The promise of tools (a server's tools are the host's, as mcp__<server>__<tool>)"
RELAYED = "The promise of resources and prompts (they arrive as the server gave them)"
ASKED = "The promise of elicitation (the callback fills in a form, and with none it is declined)"
RECONNECTED = "The promise of reconnection (a server that died fails one call, and is started again)"


class _McpRig(Rig):
    async def started(self) -> Host:
        """A host whose one server is "tiny"."""
        tiny = {"command": sys.executable, "args": ["-I", str(Path(__file__).with_name("_mcp_server.py"))]}
        tree = {
            "services": {"session_storage": {"use": "memory"}},
            "plugins": {"mcp": {**self._mount, "servers": {"tiny": tiny}}},
        }
        return await self.stack.enter_async_context(Host.from_dict(tree))


class McpContract(ServiceContract):
    """`mount` is the `[plugins.mcp]` table. The suite adds a stdio server of its own under `servers`."""

    service = "mcp"
    timeout: float = 60

    @pytest.fixture
    def rig(self, mount: Mapping[str, Any]) -> Rig:
        return _McpRig(self.service, mount)

    @promises(OFFERED)
    async def test_tools_are_offered(self, rig: _McpRig) -> None:
        host = await rig.started()
        tools = {f"mcp__tiny__{name}": name for name in ("add", "ask", "fail", "quit", "show", "swap")}
        found = [(it.name, it.transport, it.status, dict(it.tools)) for it in host.get(McpService).servers()]
        same(found, [("tiny", "stdio", "ready", tools)], "the servers")
        added, failed = (
            await host.tools.call("mcp__tiny__add", {"a": 2, "b": 3}),
            await host.tools.call("mcp__tiny__fail"),
        )
        same((added.is_error, added.content), (False, "5"), "a result")
        same((failed.is_error, "It broke." in failed.content), (True, True), "a failure, and whether it says why")
        [spec] = host.tools.list(["mcp__tiny__add"])
        same(
            (spec.description, [*spec.parameters["required"]], spec.idempotent),
            ("To add.", ["a", "b"], False),
            "a spec",
        )
        events = list[Any]()
        shown = await host.tools.call("mcp__tiny__show", run=RunContext(emit=events.append))
        assert all(text in shown.content for text in ("See.", "tiny://link", "A note.")) and shown.files, (
            f"it gave {shown}"
        )
        same([(it.message, it.fraction) for it in events if it.type == "tool_progress"], [("On", 0.25)], "the progress")
        file, sound, image = shown.files
        assert isinstance(file, File) and isinstance(sound, File) and isinstance(image, Image), (
            f"the files are {shown.files}"
        )
        same((file.name, await file.read(), sound.size), ("b c.txt", b"Hi", 12), "the files")
        same(json.loads((await host.tools.call("mcp__tiny__swap")).content), {"swapped": True}, "a structured result")
        await until(lambda: host.get(McpService).servers()[0].skipped)
        [it] = host.get(McpService).servers()
        same(
            ({*it.tools.values()} ^ {*tools.values()}, [*it.skipped]),
            ({"swap", "a.b", "a b", "x" * 99}, ["bad"]),
            "changes",
        )
        same({spec.name for spec in host.tools.list(["mcp__tiny__*"])}, {*it.tools}, "the tools after a change")

    @promises(RELAYED)
    async def test_resources_and_prompts_arrive(self, rig: _McpRig) -> None:
        mcp = (await rig.started()).get(McpService)
        listed = [McpResource("tiny://pid", "pid"), McpResource("tiny://dot", "dot", "A dot.", "image/png")]
        same(
            [*await mcp.resources("tiny")], [*listed, McpResource("tiny://{x}", "any", template=True)], "the resources"
        )
        same(
            [*await mcp.read_resource("tiny", "tiny://dot")],
            [McpContent("tiny://dot", b"\0\xff", "image/png")],
            "bytes",
        )
        same([str(it.data).isdigit() for it in await mcp.read_resource("tiny", "tiny://pid")], [True], "the contents")
        same([*await mcp.prompts("tiny")], [McpPrompt("greet", "Hi.", {"who": True, "how": False})], "prompts")
        messages = await mcp.render_prompt("tiny", "greet", {"who": "all"})
        same([(it.role, it.text) for it in messages], [("user", "Greet all.")], "the rendered prompt")

    @promises(ASKED)
    async def test_a_form_is_filled_in_or_declined(self, rig: _McpRig) -> None:
        host = await rig.started()
        undo = host.get(McpService).on_elicitation(lambda form: {"name": f"{form.server}: {form.message}"})
        filled = json.loads((await host.tools.call("mcp__tiny__ask")).content)
        same(filled.get("content"), {"name": "tiny: Who?", "size": 3}, "the values")
        undo()
        same(json.loads((await host.tools.call("mcp__tiny__ask")).content)["action"], "decline", "after the undo")

    @promises(ERRORS)
    async def test_failures_have_their_codes(self, rig: _McpRig) -> None:
        mcp = (await rig.started()).get(McpService)
        with refused("unknown_server", "A request to no server"):
            await mcp.resources("absent")
        with refused("mcp_no_login", "A login to a program") if hasattr(mcp, "logout") else suppress(AttributeError):
            await mcp.start_login("tiny")
        with refused("mcp_error", "A resource that the server lacks"):
            await mcp.read_resource("tiny", "tiny://absent")

    @promises(RECONNECTED)
    async def test_a_dead_server_is_started_again(self, rig: _McpRig) -> None:
        host = await rig.started()
        before = await host.get(McpService).read_resource("tiny", "tiny://pid")
        same((await host.tools.call("mcp__tiny__quit")).is_error, True, "whether the fatal call failed")
        assert await host.get(McpService).read_resource("tiny", "tiny://pid") != before, (
            "the answer is the dead server's"
        )
        same((await host.tools.call("mcp__tiny__add", {"a": 1, "b": 1})).content, "2", "a later result")

    @promises(ANNOUNCED)
    async def test_each_use_is_published(self, rig: _McpRig) -> None:
        host = await rig.started()
        seen: list[Any] = []
        run = RunContext(scope="ana")
        host.events.subscribe(Event, seen.append)
        await host.tools.call("mcp__tiny__add", {"a": 1, "b": 1}, run=run, call_id="c")
        await host.get(McpService).read_resource("tiny", "tiny://pid", run=run)
        await host.get(McpService).render_prompt("tiny", "greet", {"who": "all"}, run=run)
        host.events.publish(last := Event())
        await until(lambda: last in seen)
        uses = [f"mcp/{what}" for what in ("tool_invoked", "tool_completed", "resource_read", "prompt_rendered")]
        same([event.type for event in seen if event.type in uses], uses, "the events")
        began, ended, read, rendered = used = [event for event in seen if event.type in uses]
        same({(it.server, it.run_id, it.scope) for it in used}, {("tiny", run.id, "ana")}, "their server and run")
        facts = {(it.tool, it.call_id) for it in (began, ended)}, ended.is_error, read.uri, rendered.prompt
        same(facts, ({("add", "c")}, False, "tiny://pid", "greet"), "their facts")
