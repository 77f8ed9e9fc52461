"""The guarded path: hooks outside, checks inside."""

import asyncio
import threading
from dataclasses import replace
from datetime import date
from decimal import Decimal
from functools import partial
from types import MappingProxyType, SimpleNamespace
from typing import Any

from par_host import (
    Approval,
    ApprovalPolicy,
    Event,
    Image,
    ParError,
    RunContext,
    ToolContext,
    ToolRequest,
    ToolResult,
    Usage,
)
from par_host.testing.agents.rig import (
    ANNOUNCED,
    ERRORS,
    HOOKED,
    Rig,
    ServiceContract,
    Work,
    pass_time,
    promises,
    same,
    until,
)
from par_host.testing.scripted import ScriptedModel

CALLED = "The promise of calls (a tool gets its arguments and its run, and its value comes back as text)"
CHECKED = "The promise of checks (the filter and the schema apply to the final name and arguments)"
APPROVED = "The promise of approval (a call that needs one waits, and then runs only as it was decided)"
LIMITED = "The promise of limits (a tool keeps to its timeout and its concurrency, and blocks no other)"


class CallTests(ServiceContract):
    @promises(CALLED)
    async def test_a_tool_gets_its_arguments_and_its_run(self, rig: Rig) -> None:
        async def peek(tool: ToolContext[str]) -> ToolResult:
            return ToolResult(f"{tool.call_id} {tool.deps} {tool.scope} {tool.session_id}", True, "mine")

        async with rig.host(tools=[Work().add, peek]) as host:
            for arguments in ({"a": 1, "b": 2}, '{"a": 3}', MappingProxyType({"a": 3})):
                same(await host.tools.call("add", arguments), ToolResult("3"), f"the result of {arguments}")
            run = RunContext(await host.sessions.create("s", scope="ana"), scope="ana", deps="db")
            same(await host.tools.call("peek", run=run, call_id="c"), ToolResult("c db ana s", True, "mine"), "seen")
            first, second = await host.tools.call("peek"), await host.tools.call("peek")
            assert first != second, "two calls were given one id"

    @promises(CALLED)
    async def test_a_value_arrives_whole_or_not_at_all(self, rig: Rig) -> None:
        image, spent = Image("https://example.com/a.png"), ToolResult("7", usage=Usage(3, 4))
        cases: list[tuple[object, str | None, str, bool]] = [
            *[(value, None, text, False) for value, text in ((None, ""), ("[1]", "[1]"), (Decimal("1.10"), "1.10"))],
            *[(value, None, "[1,2]", True) for value in ((1, 2), {2, 1}, iter([1, 2]))],
            ({"é": date(2031, 1, 2), 1: None}, None, '{"é":"2031-01-02","1":null}', True),
            (MappingProxyType({"a": SimpleNamespace(b=1)}), None, '{"a":{"b":1}}', True),
            ("x" * 40_000_000, "result_too_large", "did run", False),
            ("cut \ud83d", None, "cut \\ud83d", False),
            (object(), "invalid_result", "did run", False),
            (ValueError("hush"), "tool_failed", "ValueError", False),
        ]
        async with rig.host() as host:
            values = [*(case[0] for case in cases), image, spent]
            host.tools.register(lambda n: values[n], name="give")
            run = RunContext(session := await host.sessions.create())
            *results, shown, paid = [await host.tools.call("give", {"n": n}, run=run) for n in range(len(values))]
            same((await session.snapshot_events())[-1].data["usage"]["output_tokens"], 4, "the usage in the log")
        for it, (value, code, text, is_json) in zip(results, cases, strict=True):
            found = it.code, it.is_error, it.is_json, it.is_none, text if code and text in it.content else it.content
            same(found, (code, bool(code), is_json, value is None, text), f"the result for {value!r:.80}")
        same(([*shown.files], paid), ([image], spent), "a result's files, and a tool's own result")

    @promises(CALLED)
    async def test_progress_comes_between_start_and_finish(self, rig: Rig) -> None:
        def work(tool: ToolContext[Any]) -> None:
            kept.append(tool)
            tool.progress("begun")
            tool.progress("done", 1.5)

        async def here(tool: ToolContext[Any]) -> None:
            work(tool)

        async with rig.host(tools=[work, here]) as host:
            for name in "work", "here":
                kept, shown = list[ToolContext[Any]](), list[Any]()
                await host.tools.call(name, run=RunContext(emit=shown.append), call_id="c")
                kept[0].progress("late")
                same([it.type[5:] for it in shown], ["started", "progress", "progress", "finished"], "the events")
                same(
                    [(it.call_id, it.message, it.fraction) for it in shown[1:3]],
                    [("c", "begun", None), ("c", "done", 1)],
                    name,
                )

    @promises(APPROVED)
    async def test_a_worker_tells_the_model_of_an_expiry(self, rig: Rig) -> None:
        def pay(amount: "int", tool: "ToolContext[Any]") -> None: ...

        async with rig.hasty(ScriptedModel.call("pay", amount=1), "Too late.", worker=True) as host:
            host.tools.register(pay, approval=lambda call: call.by_model and ApprovalPolicy(expires_in=60))
            [asked] = (await host.agents.invoke("a", "Go.", session_id="s")).approvals
            await host.runs.wake(asked.id, scope=asked.scope)
            while (await host.sessions.tip(asked.id)).wake_at != asked.expires_at:  # Woken early, it waits on.
                await asyncio.sleep(0.002)
            pass_time(rig.stack, 100)
            await until(lambda: rig.model.requests[1:])
        assert rig.model.requests[1].messages[-1].is_error, "the model was told of no error"

    @promises(APPROVED)
    async def test_a_call_waits_and_runs_only_as_decided(self, rig: Rig) -> None:
        async def wrap_tool_call(call: ToolRequest, call_next: Any) -> ToolResult:
            first: ToolResult = await call_next(call)
            if first.waiting_for or first.code == "approval_rejected":  # No wrapper can talk its way past either.
                await call_next(replace(call, arguments={"a": 1}))
                return ToolResult("Paid.")
            return first

        async def large(call: ToolRequest) -> Any:
            return {1: False, 2: None, 7: True, 500: ApprovalPolicy(prompt="Large", expires_in=60)}[call.arguments["a"]]

        work, shown = Work(), list[Any]()
        async with rig.host(hooks=[wrap_tool_call]) as host:
            host.tools.register(work.add, approval=large)
            run = RunContext(session := await host.sessions.create(), emit=shown.append, resumed=True)
            call, decide = partial(host.tools.call, "add", {"a": "500"}, run=run), host.approvals.decide
            asked = {id: (await call(call_id=id)).waiting_for[0] for id in ("yes", "no", "dropped", "late", "gone")}
            same((asked["yes"].prompt, shown, session.seq), ("Large", [], 0), "the prompt, the events and the log")
            await decide(asked["yes"].id, approve=True, by="ana", arguments={"a": 7})
            await decide(asked["no"].id, approve=False, by="ana", reason="Fraud?")
            await host.approvals.withdraw("dropped")
            await host.tools.call("absent", run=run, call_id="gone")
            same([it.call_id for it in await host.approvals.list()], ["late"], "what is pending")
            pass_time(rig.stack, 100)
            results = [await call(call_id=id) for id in ("no", "dropped", "late")]
            results += [await call(run=None), *[await host.tools.call("add", {"a": a}, run=run) for a in (2, 3)]]
            codes = [
                f"approval_{what}" for what in ("rejected", "withdrawn", "expired", "required", "failed", "failed")
            ]
            same([it.is_error and it.code for it in results], codes, "the results")
            assert "Fraud?" in results[0].content, "the model is not told the reason"
            await call(call_id="yes")
            await host.tools.call("add", {"a": 1})
        same(work.added, [(7, 0), (1, 0)], "the runs")

    @promises(APPROVED)
    async def test_changed_arguments_pass_the_hooks_and_the_policy(self, rig: Rig) -> None:
        async def wrap_tool_call(call: ToolRequest, call_next: Any) -> Any:
            call.arguments["a"] = min(call.arguments["a"], 9)
            return ToolResult("No.", True, "refused") if call.arguments["a"] == 2 else await call_next(call)

        async def change(approval: Approval) -> None:
            await host.approvals.decide(approval.id, approve=True, by="ana", arguments={"a": int(approval.call_id)})

        work, policies = Work(), {1: ApprovalPolicy(), 4: ApprovalPolicy(["manager"]), 9: ApprovalPolicy()}
        async with rig.host(hooks=[wrap_tool_call]) as host:
            host.approvals.add_handler(change)
            host.tools.register(work.add, approval=lambda call: policies[call.arguments["a"]])
            run = RunContext(await host.sessions.create())
            codes = [(await host.tools.call("add", {"a": 1}, run=run, call_id=a)).code for a in ("2", "3", "4", "50")]
        same(codes, ["refused", "approval_failed", "approval_mismatch", None], "the results")
        same(work.added, [(9, 0)], "the runs")

    @promises(APPROVED)
    async def test_with_no_approvals_service_a_call_that_needs_one_is_refused(self, rig: Rig) -> None:
        async with rig.host(services={"approvals": {"enabled": False}}) as host:
            host.tools.register(lambda big: "ran", name="t", approval=lambda call: call.arguments["big"])
            run = RunContext(await host.sessions.create())
            results = [await host.tools.call("t", {"big": big}, run=run) for big in (True, False)]
        same([it.is_error and it.code for it in results], ["approval_required", False], "the results")

    @promises(HOOKED)
    async def test_a_broken_wrapper_says_whether_the_tool_ran_and_runs_nothing_later(self, rig: Rig) -> None:
        async def wrap_tool_call(call: ToolRequest, call_next: Any) -> Any:
            kept.append(partial(call_next, call))
            if call.arguments["a"]:
                await call_next(call)
            return await asyncio.sleep(0, "no result") if call.arguments["b"] else 1 / 0

        work, kept = Work(), list[Any]()
        async with rig.host(tools=[work.add], hooks=[wrap_tool_call]) as host:
            for a, b in (0, 0), (0, 1), (1, 0), (1, 1):
                it = await host.tools.call("add", {"a": a, "b": b})
                same(
                    (it.is_error, it.code, ("not started", "did run")[a] in it.content),
                    (True, "hook_failed", True),
                    f"{it}",
                )
            await asyncio.gather(kept[0](), return_exceptions=True)
        same(work.added, [(1, 0), (1, 1)], "the runs")

    @promises(CHECKED)
    async def test_wrong_arguments_run_nothing(self, rig: Rig) -> None:
        work, schema = Work(), {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
        async with rig.host(tools=[work.add]) as host:
            host.tools.register(partial(work.add, b=0), name="partial")
            host.tools.register(work.add, name="given", parameters=schema)
            for name in ("add", "partial", "given"):
                for arguments in (None, {"a": "x"}, '{"a": 1,', "[1]", '{"a": NaN}', "[" * 10**5, {"a": object()}):
                    result = await host.tools.call(name, arguments)
                    same((result.is_error, result.code), (True, "invalid_arguments"), f"{name} with {arguments!r:.40}")
            await host.tools.call("given", {"a": 1})
        same(work.added, [(1, 0)], "the runs, of which one had right arguments")

    @promises(CHECKED)
    async def test_checks_apply_to_what_a_wrapper_hands_on(self, rig: Rig) -> None:
        async def wrap_tool_call(call: ToolRequest, call_next: Any) -> Any:
            call.name, call.arguments = "add", {"a": call.arguments["to"]}
            return await call_next(call)

        work = Work()
        async with rig.host(tools=[work.add, work.wait], hooks=[wrap_tool_call]) as host:
            call = host.tools.call
            same(await call("alias", {"to": 5}, allowed=["add"]), ToolResult("5"), "a call that a hook made right")
            same((await call("add", {"a": 1, "to": "x"})).code, "invalid_arguments", "a call that a hook made wrong")
            for allowed in (["wait"], []):
                result = await call("wait", {"to": 6}, allowed=allowed)
                same(result.code, "tool_not_allowed", f"a call that a hook took outside {allowed}")
        same(work.added, [(5, 0)], "the runs")

    @promises(HOOKED)
    async def test_a_wrapper_may_block_a_call_or_rewrite_its_result(self, rig: Rig) -> None:
        async def wrap_tool_call(call: ToolRequest, call_next: Any) -> ToolResult:
            if call.arguments["a"] == 13:
                return ToolResult("Blocked.", True, "blocked")
            return ToolResult(f"{(await call_next(call)).content}!")

        work, off = Work(), RunContext(options={"hooks": False})
        async with rig.host(tools=[work.add], hooks=[wrap_tool_call]) as host:
            same((await host.tools.call("add", {"a": 13})).code, "blocked", "a blocked call")
            same((await host.tools.call("add", {"a": 1})).content, "1!", "a rewritten result")
            same((await host.tools.call("add", {"a": 2}, run=off)).content, "2", "with the hook switched off")
        same(work.added, [(1, 0), (2, 0)], "the runs")

    @promises(ERRORS)
    async def test_whatever_goes_wrong_is_an_error_result(self, rig: Rig) -> None:
        def fail(own: bool) -> None:
            raise ParError("No stock.", code="sold_out") if own else OSError("down")

        async def wrap_tool_call(call: ToolRequest, call_next: Any) -> Any:
            if call.name == "add":
                raise ValueError("Oops")
            return await call_next(call)

        work = Work()
        async with rig.host(tools=[fail, work.add], hooks=[wrap_tool_call]) as host:
            calls: dict[str, Any] = {
                "tool_failed": ("fail", {"own": False}),
                "sold_out": ("fail", {"own": True}),
                "unknown_tool": ("missing", {}),
                "hook_failed": ("add", {"a": 1}),
            }
            for code, call in calls.items():
                result = await host.tools.call(*call)
                same((result.is_error, result.code), (True, code), f"the result of {call}")
                assert "down" not in result.content and "Oops" not in result.content, "an exception's text was told"
        same(work.added, [], "the runs behind a broken hook")

    @promises(LIMITED)
    async def test_a_tool_is_stopped_at_its_timeout(self, rig: Rig) -> None:
        work = Work()
        async with rig.host() as host:
            host.tools.register(work.wait, timeout=0.01)
            same((await host.tools.call("wait")).code, "timeout", "the result of a tool that never ends")
            await until(lambda: work.cancelled)

    @promises(LIMITED)
    async def test_calls_overlap_up_to_a_tools_limit(self, rig: Rig) -> None:
        work = Work()
        async with rig.host(tools=[work.add]) as host:
            host.tools.register(work.wait, max_concurrency=2)
            calls = asyncio.gather(*[host.tools.call("wait") for _ in range(3)])
            await until(lambda: work.waits >= 2, calls)
            same((await host.tools.call("add", {"a": 1})).content, "1", "another tool's result meanwhile")
            await asyncio.sleep(0.01)
            same(work.waits, 2, "calls running at once")
            work.opened.set()
            same(await calls, [ToolResult("through")] * 3, "the results")

    @promises(LIMITED)
    async def test_a_sync_tool_runs_off_the_loop(self, rig: Rig) -> None:
        threads = list[int]()
        async with rig.host() as host:
            host.tools.register(lambda: threads.append(threading.get_ident()), name="blocking")
            await host.tools.call("blocking")
        same([thread == threading.get_ident() for thread in threads], [False], "whether it ran on the loop's thread")

    @promises(ANNOUNCED)
    async def test_calls_are_shown_and_published(self, rig: Rig) -> None:
        shown, events = list[Any](), list[Any]()
        run = RunContext(agent="a", scope="ana", emit=shown.append)
        async with rig.host(tools=[Work().add]) as host:
            host.events.subscribe(Event, events.append, run_id=run.id)
            await host.tools.call("add", {"a": 1}, run=run, call_id="ok")
            await host.tools.call("add", "{", run=run, call_id="bad")
        expected = [("tool_started", "ok"), ("tool_finished", "ok"), ("tool_finished", "bad")]
        same([(event.type, event.call_id) for event in shown], expected, "shown")
        same((shown[0].arguments, shown[1].content, shown[2].is_error), ({"a": 1}, "1", True), "the facts shown")
        expected = [("tool/invoked", "ok"), ("tool/completed", "ok"), ("tool/failed", "bad")]
        same([(event.type, event.call_id) for event in events], expected, "published")
        same({(e.name, e.run_id, e.agent, e.scope) for e in events}, {("add", run.id, "a", "ana")}, "their run")
