"""What a call leaves in its session, and when."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import Any

from par_host import Approval, ParError, RunContext, ToolRequest, ToolResult
from par_host.testing.agents.rig import CANCELLED, Rig, ServiceContract, Work, cancel, promises, same, until
from par_host.testing.sessions import logs
from par_host.testing.sessions.rig import OWN_IDS, RECORDED, VALID, started


class RecordTests(ServiceContract):
    @promises(RECORDED)
    async def test_a_call_is_durable_before_its_body(self, rig: Rig) -> None:
        work = Work()
        async with rig.host(tools=[work.add]) as host:
            session = await host.sessions.create()
            rig.store.writable.clear()
            call = await started(host.tools.call("add", {"a": 1}, run=RunContext(session)))
            assert not work.added, "the body ran while the store held its record up"
            rig.store.writable.set()
            same(await call, ToolResult("1"), "the result")
            same([event.type for event in await session.snapshot_events()], ["tool/call", "tool/result"], "the log")

    @promises(RECORDED)
    async def test_no_body_runs_if_its_record_fails(self, rig: Rig) -> None:
        async def wrap_tool_call(call: ToolRequest, call_next: Any) -> ToolResult:
            for _ in range(2):
                with suppress(Exception):
                    await call_next(call)
            return ToolResult("Fine.")

        work, result = Work(), None
        async with rig.host(tools=[work.add], hooks=[wrap_tool_call]) as host:
            session = await host.sessions.create("s")
            rig.store.failing["s"] = "before commit"
            with suppress(ParError):
                result = await host.tools.call("add", {"a": 1}, run=RunContext(session))
            with suppress(ParError):
                await host.sessions.close(session)
        assert not work.added, "the body ran though its record was lost"
        assert result is None, f"a failure to log must raise, whatever a hook says, and gave {result}"

    @promises(OWN_IDS)
    async def test_the_log_has_the_final_call_and_ignores_a_forged_id_and_run(self, rig: Rig) -> None:
        async def wrap_tool_call(call: ToolRequest, call_next: Any) -> ToolResult:
            call.id, call.run, call.name, call.arguments = "forged", RunContext(), "add", {"a": 2}
            return ToolResult(f"{(await call_next(call)).content}!")

        async with rig.host(tools=[Work().add], hooks=[wrap_tool_call]) as host:
            session = await host.sessions.create()
            await host.tools.call("alias", run=RunContext(session), call_id="c")
            events = [event.data for event in await session.snapshot_events()]
        same([data["call_id"] for data in events], ["c", "c"], "the ids in the log")
        same((events[0]["name"], events[0]["arguments"], events[1]["content"]), ("add", {"a": 2}, "2!"), "the log")

    @promises(VALID)
    async def test_a_result_reaches_the_surface_only_if_a_model_asked(self, rig: Rig) -> None:
        async with rig.host() as host:
            host.tools.register(Work().add, name="look")
            session = logs.add(await host.sessions.create(), logs.asks("asked", "refused"))
            for id, arguments in {"direct": {"a": 1}, "asked": {"a": 2}, "refused": {}}.items():
                await host.tools.call("look", arguments, run=RunContext(session), call_id=id)
            found = [(message.call_id, message.is_error) for message in session.surface.messages[1:]]
        same(found, [("asked", False), ("refused", True)], "the results on the surface")

    @promises(VALID)
    async def test_only_a_model_is_told_of_changed_arguments_and_through_the_hooks(self, rig: Rig) -> None:
        by_model = {}

        async def wrap_tool_call(call: ToolRequest, call_next: Any) -> Any:
            by_model[call.id] = call.by_model
            return replace(result := await call_next(call), content=result.content.replace("secret", "***"))

        async with rig.host(hooks=[wrap_tool_call]) as host:

            async def change(approval: Approval) -> None:
                await host.approvals.decide(approval.id, approve=True, by="ana", arguments={"word": "secret"})

            host.approvals.add_handler(change)
            host.tools.register(lambda word: [len(word)], name="look", approval=True)
            run = RunContext(logs.add(await host.sessions.create(), logs.asks("asked")))
            direct, asked = [await host.tools.call("look", {"word": ""}, run=run, call_id=id) for id in ("c", "asked")]
            host.tools.register(lambda word: [len(word)], name="typed", approval=True, output_schema=list[int])
            run = RunContext(session := logs.add(await host.sessions.create(), logs.asks("typed")))
            typed = await host.tools.call("typed", {"word": ""}, run=run, call_id="typed")
            events = await session.snapshot_events()
        same(
            (direct.content, direct.is_json, [*by_model.values()][:2]),
            ("[6]", True, [False, True]),
            "the value, and who called",
        )
        assert '"***"' in asked.content and asked.content.endswith("[6]"), f"the model is told {asked.content!r}"
        assert "secret" not in repr(events) and typed.content.endswith("\n[6]"), f"{typed} was logged as {events}"

    @promises(RECORDED)
    async def test_a_wrapper_can_repeat_only_an_idempotent_body(self, rig: Rig) -> None:
        async def wrap_tool_call(call: ToolRequest, call_next: Any) -> Any:
            await asyncio.gather(call_next(call), call_next(call))
            await call_next(replace(call, arguments={"a": 2}))
            return await call_next(call)

        async with rig.host(hooks=[wrap_tool_call]) as host:
            for name, runs in ("once", 1), ("again", 4):
                host.tools.register((work := Work()).add, name=name, idempotent=name == "again")
                same((await host.tools.call(name, {"a": 1})).content, "1", "the result")
                same(len(work.added), runs, f"the runs of the tool {name!r}")

    @promises(RECORDED)
    async def test_a_call_that_began_earlier_runs_again_only_if_idempotent(self, rig: Rig) -> None:
        async with rig.host() as host:
            for idempotent, expected in (False, ("outcome_unknown", 0)), (True, (None, 1)):
                host.tools.register((work := Work()).add, name="look", idempotent=idempotent)
                session = logs.add(await host.sessions.create(), logs.asks("c"), logs.call("c"))
                result = await host.tools.call("look", {"a": 1}, run=RunContext(session), call_id="c")
                same((result.code, len(work.added)), expected, f"the code and runs with {idempotent=}")
                host.tools.unregister("look")

    @promises(RECORDED)
    async def test_only_a_deferred_call_is_made_again(self, rig: Rig) -> None:
        results = [ToolResult("Later.", True, "deferred"), ToolResult("No.", True), "Never."]

        async def wrap_tool_call(call: ToolRequest, call_next: Any) -> Any:
            return [await call_next(call) for _ in range(3)][-1]

        async with rig.host(hooks=[wrap_tool_call]) as host:
            host.tools.register(lambda: results.pop(0), name="pay")
            session = await host.sessions.create()
            same((await host.tools.call("pay", run=RunContext(session))).content, "No.", "the result")
            types = [event.type.removeprefix("tool/") for event in await session.snapshot_events()]
        same(types, ["call", "deferred", "call", "result"], "the log")

    @promises(CANCELLED)
    async def test_cancellation_is_logged_truthfully(self, rig: Rig) -> None:
        work = Work()
        async with rig.host() as host:
            host.tools.register(work.wait, max_concurrency=1)
            session = await host.sessions.create()
            running = asyncio.create_task(host.tools.call("wait", run=RunContext(session)))
            await until(lambda: work.waits, running)
            queued = await started(host.tools.call("wait", run=RunContext(session)))
            for call, fate in (queued, "not started"), (running, "outcome unknown"):
                await cancel(call)
                data = (await session.snapshot_events())[-1].data
                assert data.get("code") == "cancelled" and fate in data["content"], f"{fate!r} is logged as {data}"
            assert work.cancelled, "the body was left running"
