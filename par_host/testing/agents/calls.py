"""A call's arguments, and the rarer ways through a turn."""

import asyncio
import re
from contextlib import nullcontext
from functools import partial
from typing import Any

from par_host import (
    Agent,
    Event,
    File,
    Message,
    ModelRequest,
    ModelResponse,
    ParError,
    TextDelta,
    ToolCall,
    ToolResult,
    Usage,
)
from par_host.testing.agents.chat import BUSY, CLIENT
from par_host.testing.agents.definitions import ADD, CUT, DEFINED, GUARDED, TO_B
from par_host.testing.agents.detached import DETACHED
from par_host.testing.agents.rig import (
    ANNOUNCED,
    ERRORS,
    SAME_RUN,
    Rig,
    ServiceContract,
    Work,
    logged,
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
_TOOLS = [7, ["pick"], [{"name": "a b"}], [_PICK] * 129, *([{**_PICK, "parameters": it}] for it in _SCHEMAS)]
_WRONG: dict[str, list[Any]] = {
    "invalid_input": [{"input": 7}, {"options": 7}, {"variables": 7}, {"on_busy": "shout"}, {"request_id": 7}],
    "invalid_options": [{"options": {"retry": {"absent": 1}}}],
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
            for given in dict[str, Any](agent="a"), {"message_id": "m"}:
                with refused("invalid_input", f"a resume with {given}"):
                    await host.agents.resume("s", **given)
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
            for wrong in (
                [one.id],
                *[{one.id: it} for it in (object(), "x" * 1_000_001, ToolResult("", files=_SCHEMAS))],
            ):
                with refused("invalid_client_tools", f"the results {wrong!r:.80}"):
                    await resume(tool_results=wrong)
            [two] = (await resume(tool_results={one.id: "may"}, client_tools=[{"name": "new"}])).client_calls
            same([(await resume(tool_results={two.id: "yes"})).text for _ in range(2)], ["Done."] * 2, "a repeat")
            for other in "no", ToolResult("yes", True), ToolResult("yes", files=[File.from_bytes(b"a", "text/plain")]):
                with refused("call_answered", "another result under that request id"):
                    await resume(tool_results={two.id: other})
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
            same([it.text async for it in old if isinstance(it, TextDelta)], ["One."], "what a late reader is shown")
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
            with refused("guardrail_tripped", "a steer with a secret") as caught:
                await second
            same(type(caught[0]).__name__, "GuardrailError", "the class of the refusal")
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
            for id in "s", "t", "u", "empty":
                await host.conversations.create(id, messages=[] if id == "empty" else messages)
            await host.agents.invoke("a", "three", session_id="s")
            again = [(await host.agents.resume("t", regenerate=True, request_id="r")).text for _ in range(2)]
            host.agents.register(Agent(name="b", model="mock/m"))
            for id, code in ("empty", "nothing_to_regenerate"), ("u", "agent_required"):
                with refused(code, f"a regeneration of {id}"):
                    await host.agents.resume(id, regenerate=True)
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
            same({it.code for it in await host.runs.check()}, {"deps_required", "unknown_tool"}, "the faults")
            for code, deps in ("deps_required", None), ("unknown_tool", "db"):
                with refused(code, "a resume"):
                    await host.agents.resume("s", deps=deps)
            host.tools.register(work.add, approval=True)
            same(((await host.agents.resume("s", deps="db")).text, work.added), ("Done.", [(1, 0)]), "the end")
        found = [(it.settings.get("tool_choice"), it.run.deps, it.run.resumed) for it in rig.model.requests[1:3]]
        same(found, [({"name": "add"}, "db", False), (None, "db", True)], "the sub-agent's requests")

    @promises(DEFINED)
    async def test_settings_hold_through_a_handoff_and_a_resume_may_change_them(self, rig: Rig) -> None:
        work, down = Work(), ParError("Down.", code="down")
        own = ModelResponse(Message("assistant", tool_calls=(ToolCall("add", '{"a": 1}', provider_id="p"),)))
        agent = {"handoffs": ["b"], "top_p": 0.5}
        async with rig.host(TO_B, own, down, down, ADD, "1", tools=[work.add], agent=agent) as host:
            host.agents.register(Agent(name="b", model="mock/m", tools=["add"], tool_choice="required"))
            with refused("down", "a turn whose model fails"):
                await host.agents.invoke("a", "Go.", session_id="s", settings={"top_p": None, "max_tokens": 9})
            with refused("down", "a resume whose model fails"):
                await host.agents.resume("s", model="mock/big", settings={"tool_choice": "none"}, output_type=int)
            same(((await host.agents.resume("s")).output, len(work.added)), (1, 1), "the output, and the tool's runs")
            header, last = (await logged(host, "s", "request/header"))[-1], rig.model.requests[-1]
        found = [{"tool_choice": "auto", **it.settings} for it in rig.model.requests]
        choices = "auto", "required", "auto", "none", "none", "none"
        same(found, [{"tool_choice": it, "max_tokens": 9} for it in choices], "the settings")
        same((last.model, [*last.tools], last.withheld_tools[0].name), ("mock/big", [], "add"), "the last request")
        same((header["withheld_tools"][0]["name"], header["output_schema"]), ("add", last.output_schema), "its header")
        same(last.messages[3].tool_calls[0].provider_id, "p", "the provider's id of a call")

    @promises(DEFINED)
    async def test_a_sub_agent_inherits_counts_once_and_ends_at_some_depth(self, rig: Rig) -> None:
        def dig(request: ModelRequest) -> Any:
            if (last := request.messages[-1]).role == "tool":
                return ParError("Down.", code="down") if last.is_error and request.run.agent == "b" else last.text
            return ModelResponse(Message("assistant", tool_calls=(call("b", input="Dig."),)), usage=Usage(1, 0))

        async with rig.host(*[dig] * 99, agent={"tools": ["b"]}) as host:
            tools = ["b", "ask_user"]
            host.agents.register(Agent(name="b", model="mock/m", tools=tools, as_tool=True, description="Digs."))
            host.agents.register(Agent(name="c", model="mock/m", tools=["*"], as_tool=True))
            given: Any = {"session_id": "s", "scope": "ana", "options": {"retry": False}, "model": "mock/big"}
            result, (parent, child, *rest) = await host.agents.invoke("a", "Go.", **given), rig.model.requests
            same(
                (result.usage, await host.agents.resume("s", scope="ana")), (Usage(len(rest) // 2 + 1, 0), result), "it"
            )
            await host.agents.invoke("c", "Go.")
        assert len(rest) < 90 and "Down." in result.text, f"{len(rest)} calls gave {result.text!r}"
        found = child.model, child.run.scope, child.run.options, child.run.session and child.run.session.header.parent
        same(found, ("mock/m", "ana", {"retry": False}, "s"), "the child's run")
        offers = [[tool.name for tool in it.tools] for it in (child, rig.model.requests[len(rest) + 2])]
        same((parent.tools[0].description, offers), ("Digs.", [["b"], ["b"]]), "the tools of a child, and under `*`")

    @promises(ANNOUNCED)
    async def test_each_stretch_of_a_turn_is_observed_and_published(self, rig: Rig) -> None:
        def observe_work(work: Any) -> Any:
            seen.append(work)
            return nullcontext()

        seen, events = list[Any](), list[Any]()
        steps: Any = TO_B, ParError("Down.", code="down"), "No.", CUT[0], "2]", "Anew."
        agent = {"handoffs": ["b"], "options": {"hooks": False}}
        async with rig.host(*steps, hooks=[observe_work], agent=agent) as host:
            host.agents.register(Agent(name="b", model="mock/m", output_type="builtins:list", max_continuations=1))
            host.events.subscribe(Event, events.append, session_id="s")
            with refused("down", "a turn whose model fails"):
                await host.agents.invoke("a", "Go.", session_id="s", options={"hooks": True})
            same((await host.agents.resume("s")).output, [1, 2], "the output")
            await host.agents.resume("s", regenerate=True, options={"hooks": False})
        found = [(it.kind, it.name, it.header.id, it.status) for it in seen]
        same(found, [("turn", "a", "s", "running"), ("turn", "b", "s", "completed")], "the work that was observed")
        own = [it for it in events if it.type.startswith(("turn/", "agent/"))]
        found = [(it.agent, it.type.partition("/")[2], getattr(it, "to", getattr(it, "attempts", 0))) for it in own]
        first = [("a", "started", 0), ("a", "handed_off", "b"), ("b", "ended", 0)]
        second = [("b", "started", 0), ("b", "continued", 0), ("b", "output_validated", 2), ("b", "ended", 0)]
        same(found[:7], [*first, *second], "the events")
        assert 0 <= own[2].seconds < self.timeout, f"the turn is said to have taken {own[2].seconds} seconds"
        same([bool(it.output_schema) for it in rig.model.requests[2:5]], [True, True, False], "who got a schema")
