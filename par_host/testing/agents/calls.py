"""A call's arguments, and the rarer ways through a turn."""

import asyncio
import re
from functools import partial
from typing import Any

from par_host import Agent, Event, Message, ModelRequest, ModelResponse, ParError, TextDelta, ToolCall, ToolResult
from par_host.testing.agents.chat import BUSY, CLIENT
from par_host.testing.agents.definitions import DEFINED, GUARDED
from par_host.testing.agents.detached import DETACHED
from par_host.testing.agents.rig import (
    ERRORS,
    SAME_RUN,
    Rig,
    ServiceContract,
    Work,
    promises,
    refused,
    same,
    steering,
    until,
)
from par_host.testing.scripted import ScriptedModel

call = ScriptedModel.call
_PICK = {"name": "pick", "description": "Pick.", "parameters": {"required": ["n"]}, "strict": True}
_SCHEMAS: list[Any] = [{"type": "string"}, {"properties": []}, {"required": 7}]
_TOOLS = ["pick", [{"name": "a b"}], [_PICK] * 129, *([{**_PICK, "parameters": it}] for it in _SCHEMAS)]
_WRONG: dict[str, list[Any]] = {
    "invalid_input": [{"input": 7}, {"options": 7}, {"variables": 7}, {"on_busy": "shout"}],
    "empty_input": [{"input": " "}, {"input": []}],
    "invalid_settings": [{"settings": {"temperature": 9}}, {"model": "bare"}],
    "invalid_variables": [{"variables": {"who": object()}}],
    "invalid_client_tools": [{"client_tools": it} for it in _TOOLS],
    "client_tools_not_allowed": [{"agent": "closed", "client_tools": [_PICK]}],
}


class CallTests(ServiceContract):
    @promises(ERRORS)
    async def test_a_wrong_call_is_refused_and_leaves_nothing(self, rig: Rig) -> None:
        async with rig.host() as host:
            host.agents.register(Agent(name="closed", model="mock/m", allow_client_tools=False))
            for code, given in [(code, it) for code, cases in _WRONG.items() for it in cases]:
                with refused(code, f"{given!r:.80}"):
                    await host.agents.invoke(**{"agent": "a", "input": "Go.", **given})
            same([id async for id in host.sessions.ids()], [], "the sessions")

    @promises(CLIENT)
    async def test_a_clients_calls_are_checked_and_its_results_pass_the_hooks(self, rig: Rig) -> None:
        async def wrap_tool_call(call: Any, call_next: Any) -> Any:
            seen.append((call.id, call.name, call.arguments, call.by_model, call.run.session_id))
            return ToolResult((await call_next(call)).content.upper())

        seen, agent = list[Any](), {"tools": ["ask_user"], "parallel_tools": False}
        calls = [ToolCall("pick", "[1"), call("pick"), call("pick", n=1), call("ask_user", question="Sure?")]
        async with rig.host(calls, "Done.", hooks=[wrap_tool_call], agent=agent) as host:
            [one] = (await host.agents.invoke("a", "Go.", session_id="s", client_tools=[_PICK])).client_calls
            resume: Any = partial(host.agents.resume, "s", request_id="r")
            for wrong in [one.id], {one.id: object()}, {one.id: "x" * 1_000_001}:
                with refused("invalid_client_tools", f"the results {wrong!r:.80}"):
                    await resume(tool_results=wrong)
            [two] = (await resume(tool_results={one.id: "may"}, client_tools=[{"name": "new"}])).client_calls
            same([(await resume(tool_results={two.id: "yes"})).text for _ in range(2)], ["Done."] * 2, "a repeat")
            with refused("call_answered", "another result under that request id"):
                await resume(tool_results={two.id: "no"})
        first, last = rig.model.requests
        same([it.is_error or it.text for it in last.messages[2:]], [True, True, "MAY", "YES"], "the results")
        same(seen, [(it.id, it.name, it.arguments, True, "s") for it in (one, two)], "what the hook saw")
        same([it.name for it in (*first.tools, *last.tools)], ["ask_user", "pick", "ask_user", "new"], "the tools")
        found = first.tools[1].description, first.tools[1].parameters
        same(found, ("Pick.", {"type": "object", "properties": {}, "required": ["n"]}), "the client's tool")

    @promises(DEFINED)
    async def test_an_agent_of_any_name_can_be_asked_and_handed_the_turn(self, rig: Rig) -> None:
        def calling(position: int, **arguments: str) -> Any:
            return lambda request: call(request.tools[position].name, **arguments)

        names = ["Help Desk", "Help.Desk", "退款", "é" * 300]
        cut = ModelResponse(Message("assistant", ("1",)), "length")
        handoffs = [{"agent": name, "context": False} for name in names]
        async with rig.host(agent={"tools": names, "handoffs": handoffs}) as host:
            for name in names:
                host.agents.register(Agent(name=name, model="mock/m", instructions="{{agent}} {{n}}", as_tool=True))
            same([*await host.agents.check("a")], [], "the faults")
            for n, name in enumerate(names):
                rig.model.script(calling(n, input="Go."), cut, calling(4 + n), calling(4 + n, task="Bill."), "Done.")
                async with host.agents.stream("a", "Go.", variables={"n": n}) as run:
                    shown: Any = [it async for it in run if it.type in ("child_event", "handoff")]
                _, child, _, again, target = rig.model.requests[-5:]
                same({child.instructions, target.instructions}, {f"{name} {n}"}, "the instructions")
                result, _, refusal = again.messages[2:]
                found = shown[-2].agent, shown[-2].session_id, shown[-2].call_id, shown[-2].event
                same(found, (name, child.run.session_id, result.call_id, TextDelta("1")), "the child's event")
                same((shown[-1].agent, shown[-1].to, refusal.is_error), ("a", name, True), "the handoffs")
                assert result.text.startswith("1\n"), f"the parent is not told that {result.text!r} was cut"
        same(len({it.name for it in again.tools if re.fullmatch(r"[\w-]{1,64}", it.name, re.A)}), 8, "legal names")

    @promises(DETACHED)
    async def test_a_view_is_of_one_turn_and_a_stopped_answer_is_kept(self, rig: Rig) -> None:
        async def talk(request: ModelRequest) -> Any:
            request.emit(TextDelta("Once "))
            request.emit(TextDelta("upon"))
            await asyncio.Future()

        async with rig.hasty() as other, rig.hasty("One.", talk, " a time.") as host:
            old = await host.agents.start("a", "Hi.", session_id="s")
            await old.result()
            views = [await it.agents.start("a", "Go.", session_id="s", request_id="r") for it in (host, host, other)]
            await until(lambda: rig.model.requests[1:])
            same(len({view.cursor for view in views}), 1, "the turns of three starts under one request id")
            same((await (await other.agents.attach("s", turn=0)).result()).text, "One.", "the earlier turn")
            with refused("run_not_found", "a turn that starts nowhere"):
                await other.agents.attach("s", turn=1)
            same([await old.cancel(), await views[2].cancel()], [False, True], "the cancels of both turns")
            with refused("cancelled", "the result in another host"):
                await views[2].result()
            same([(await it.agents.resume("s")).text for it in (host, other)], ["Once upon a time."] * 2, "the text")

    @promises(BUSY)
    async def test_a_refused_steer_fails_only_its_sender_and_an_interruption_ends_a_wait(self, rig: Rig) -> None:
        work, events, agent = Work(), list[Any](), {"input_guardrails": [lambda text: text != "Secret"]}
        steps = call("wait"), call("pick"), ParError("Down.", code="down"), "Next."
        async with rig.host(*steps, tools=[work.wait], agent=agent) as host:
            host.events.subscribe(Event, events.append, session_id="s", scope="ana")
            send = partial(host.agents.invoke, "a", session_id="s", scope="ana")
            first = asyncio.create_task(send("Go.", client_tools=[{"name": "pick"}]))
            await until(lambda: work.waits, first)
            async with steering(host):
                second = asyncio.create_task(send("Secret", on_busy="steer"))
            work.opened.set()
            with refused("guardrail_tripped", "a steer with a secret"):
                await second
            same((await first).status, "waiting", "the turn")
            with refused("down", "the turn that interrupts"):
                await send("Stop.", on_busy="interrupt")
            await send("Again.", on_busy="steer")
        ends = [(it.agent, it.status, it.code) for it in events if it.type == "turn/ended"]
        same(ends, [("a", "waiting", None), ("a", "failed", "down"), ("a", "completed", None)], "the published ends")

    @promises(GUARDED)
    async def test_imported_messages_are_guarded_for_a_turn_and_a_regeneration(self, rig: Rig) -> None:
        messages: Any = [{"role": "user", "content": it} for it in ("secret", "one", "two")]
        agent = {"input_guardrails": [lambda text: text != "secret" and f"<{text}>"]}
        async with rig.host("A.", "B.", agent=agent) as host:
            for id in "s", "t", "empty":
                await host.conversations.create(id, messages=[] if id == "empty" else messages)
            await host.agents.invoke("a", "three", session_id="s")
            again = [(await host.agents.resume("t", regenerate=True, request_id="r")).text for _ in range(2)]
            with refused("nothing_to_regenerate", "a regeneration with no message"):
                await host.agents.resume("empty", regenerate=True)
        found = [[message.text for message in it.messages[1:]] for it in rig.model.requests]
        same((found, again), ([["<one>", "<two>", "<three>"], ["<one>", "<two>"]], ["B."] * 2), "inputs and answers")
        assert "secret" not in repr(rig.model.requests), "a refused message was sent"

    @promises(SAME_RUN)
    async def test_a_host_that_lacks_the_deps_or_a_sub_agents_tool_uses_nothing_up(self, rig: Rig) -> None:
        work, clerk = Work(), Agent(name="b", model="mock/m", tools=["add"], as_tool=True, tool_choice={"name": "add"})
        async with rig.host(call("b", input="Go."), call("add", a=1), "Added.", "Done.") as host:
            host.agents.register(clerk)
            host.tools.register(work.add, approval=True)
            [asked] = (await host.agents.invoke("a", "Go.", session_id="s", deps="db")).approvals
            same([*(await (await host.agents.attach("s")).result()).approvals], [asked], "what a follower is told")
            await host.approvals.decide(asked.id, approve=True, by="ana", resume=False)
            host.agents.register_deps("a", lambda run: "undone")()
            same([(it.id, it.code, it.warning) for it in await host.runs.check()], [("s", "deps_required", True)], "it")
            host.tools.unregister("add")
            for code, deps in ("deps_required", None), ("unknown_tool", "db"):
                with refused(code, "a resume"):
                    await host.agents.resume("s", deps=deps)
            host.tools.register(work.add, approval=True)
            same(((await host.agents.resume("s", deps="db")).text, work.added), ("Done.", [(1, 0)]), "the end")
        found = [(it.settings.get("tool_choice"), it.run.deps, it.run.resumed) for it in rig.model.requests[1:3]]
        same(found, [({"name": "add"}, "db", False), (None, "db", True)], "the sub-agent's requests")
