"""Definitions, and what a turn asks, runs and returns."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from par_host import (
    ALL_SCOPES,
    Agent,
    Context,
    Image,
    Message,
    ModelResponse,
    ParError,
    Step,
    ToolCall,
    ToolContext,
    Turn,
    Usage,
    plugin,
)
from par_host.testing.agents.rig import (
    ERRORS,
    HOOKED,
    OWNED,
    REGISTRY,
    Rig,
    ServiceContract,
    Work,
    logged,
    promises,
    refused,
    said,
    same,
    until,
)
from par_host.testing.scripted import ScriptedModel
from par_host.testing.sessions.rig import ASKED, SCOPED

TURNS = "The promise of turns (the model sees the conversation, its calls are run, and its answer is returned)"
BOUNDED = "The promise of definitions (an agent keeps to its tools and its limits)"
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABAQAAAAA3bvkkAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="

call = ScriptedModel.call


def named(name: str, model: str = "mock/m") -> Agent:
    return Agent.model_validate({"name": name, "model": model})


class TurnTests(ServiceContract):
    @promises(REGISTRY)
    async def test_an_agent_is_known_until_its_undo(self, rig: Rig) -> None:
        async with rig.host() as host:
            undo = host.agents.register(agent := named("b"))
            with refused("duplicate_agent", "a second agent of one name"):
                host.agents.register(named("b", "mock/n"))
            same(host.agents.get("b"), agent, "the agent")
            undo()
            same([each.name for each in host.agents.list()], ["a"], "the agents after the undo")
            with refused("unknown_agent", "a run after the undo"):
                await host.agents.invoke("b", "go")

    @promises(OWNED)
    async def test_a_stopping_plugin_takes_only_its_own_agents(self, rig: Rig) -> None:
        left = list[str]()

        @plugin(requires=["agents"])
        async def outer(ctx: Context) -> AsyncIterator[None]:
            ctx.agents.register(named("outer"))
            yield
            left.extend(agent.name for agent in ctx.agents.list())

        @plugin(requires=["agents"])
        def inner(ctx: Context) -> None:
            ctx.agents.register(named("inner"))

        async with rig.host(plugins=[outer, inner]):
            pass
        same(sorted(left), ["a", "outer"], "the agents left once the inner plugin had stopped")

    @promises(ERRORS)
    async def test_check_names_all_that_cannot_resolve(self, rig: Rig) -> None:
        async with rig.host(agent={"model": "nobody/x", "tools": ["missing"], "options": {"hooks": {"x": 1}}}) as host:
            codes = sorted(fault.code for fault in await host.agents.check("a"))
            same(codes, ["invalid_options", "unknown_provider", "unknown_tool"], "the faults")
            for keys in {"stop_at_tools": ["absent"]}, {"tool_choice": "absent"}:
                undo = host.agents.register(Agent.model_validate({"name": "b", "model": "mock/m", **keys}))
                same(len(await host.agents.check("b")), 1, f"the faults of {keys}")
                undo()
            host.agents.register(named("b"))
            same(list(await host.agents.check("b")), [], "the faults of a sound agent")

    @promises(TURNS)
    async def test_a_turn_calls_a_tool_and_answers(self, rig: Rig) -> None:
        asks = ModelResponse(Message("assistant", tool_calls=(call("add", a=1, b=2),)), "tool_calls", Usage(10, 2))
        answers = ModelResponse(Message("assistant", ("It is 3.",)), usage=Usage(20, 3))
        async with rig.host(asks, answers, "x", tools=[Work().add]) as host:
            result = await host.agents.invoke("a", "1+2?")
            same((result.text, result.status, result.finish), ("It is 3.", "completed", "stop"), "the result")
            same(said(rig.model.requests[1]), [("user", "1+2?"), ("assistant", ""), ("tool", "3")], "the request")
            later = await host.agents.invoke("a", "go", session_id=result.session_id)
        same((result.usage, later.usage), (Usage(30, 5), None), "each turn's own usage")

    @promises(TURNS)
    async def test_a_conversation_goes_on_in_another_host(self, rig: Rig) -> None:
        picture = Image(f"data:image/png;base64,{PIXEL}")
        async with rig.host("one") as host:
            await host.agents.invoke("a", ["look", picture], session_id="s")
        async with rig.host("two", "new") as host:
            await host.agents.invoke("a", "again", session_id="s")
            await host.agents.invoke("a", "apart")
        expected = [[("user", "look"), ("assistant", "one"), ("user", "again")], [("user", "apart")]]
        same([said(request) for request in rig.model.requests], expected, "the requests")
        same(rig.model.requests[0].messages[0].content, ("look", picture), "the first input")

    @promises(ASKED)
    async def test_a_request_can_be_rebuilt_from_the_log(self, rig: Rig) -> None:
        settings = {"temperature": 0.5, "top_p": 0.9, "max_tokens": 9, "stop": ["x"]}
        async with rig.host("one", "two", tools=[Work().add], agent={"instructions": "Add.", **settings}) as host:
            for _ in range(2):
                await host.agents.invoke("a", "go", session_id="s")
            same(len(rig.model.requests), 2, "model calls")
            last = rig.model.requests[-1]
            same((last.instructions, last.settings, last.tools[0].name), ("Add.", settings, "add"), "the request")
            tools = [{"name": t.name, "description": t.description, "parameters": t.parameters} for t in last.tools]
            header = {"model": "mock/m", "instructions": "Add.", "tools": tools, "settings": settings}
            same(await logged(host, "s", "request/header"), [header], "the headers")
            answers = [(data["content"], data.get("model")) for data in await logged(host, "s", "assistant/message")]
            same(answers, [("one", "mock/m"), ("two", "mock/m")], "the responses")
            same((await host.sessions.open("s")).surface.messages[:-1], last.messages, "the surface")

    @promises(BOUNDED)
    async def test_calls_overlap_unless_the_agent_says_otherwise(self, rig: Rig) -> None:
        for parallel in (True, False):
            work, calls = Work(), [call("wait"), call("add", a=1)]
            async with rig.host(calls, "ok", tools=[work.wait, work.add], agent={"parallel_tools": parallel}) as host:
                turn = asyncio.create_task(host.agents.invoke("a", "go"))
                await until(lambda: work.waits and (work.added or not parallel), turn)  # noqa: B023
                await asyncio.sleep(0.01)
                same(bool(work.added), parallel, "whether the second call ran beside the first")
                work.opened.set()
                await turn
            same(said(rig.model.requests[1])[2:], [("tool", "through"), ("tool", "1")], "the results, in call order")

    @promises(BOUNDED)
    async def test_a_runaway_response_is_refused_and_the_session_goes_on(self, rig: Rig) -> None:
        work, calls = Work(), tuple(ToolCall("add", '{"a": 1}') for _ in range(5000))
        runaway = ModelResponse(Message("assistant", tool_calls=calls), usage=Usage(3, 7))
        async with rig.host(runaway, [call("add", a=2)] * 2, "ok", tools=[work.add]) as host:
            with refused("too_many_tool_calls", "5,000 calls in one response"):
                await host.agents.invoke("a", "go", session_id="s")
            same(work.added, [], "the runs of the tool")
            result = await host.agents.resume("s")
            same((result.text, len(work.added)), ("ok", 2), "the answer and the runs after a resume")
            assert result.usage and result.usage.output_tokens >= 7, "the refused response's cost was lost"
        same(said(rig.model.requests[1]), [("user", "go")], "the request after the refusal")

    @promises(BOUNDED)
    async def test_a_tool_that_the_agent_does_not_list_is_neither_offered_nor_run(self, rig: Rig) -> None:
        work = Work()
        async with rig.host(call("add", a=1), "sorry", tools=[work.add, work.wait], agent={"tools": ["w*"]}) as host:
            same((await host.agents.invoke("a", "go")).text, "sorry", "the answer")
        same(work.added, [], "the runs of the unlisted tool")
        same([tool.name for tool in rig.model.requests[0].tools], ["wait"], "the tools offered")
        assert rig.model.requests[1].messages[-1].is_error, "the model was not told that its call failed"

    @promises(BOUNDED)
    async def test_the_iteration_limit_ends_the_turn_and_resume_goes_on(self, rig: Rig) -> None:
        steps = call("add", a=1), call("add", a=2), "enough"
        async with rig.host(*steps, tools=[Work().add], agent={"max_iterations": 2}) as host:
            with refused("iteration_limit", "a third model call"):
                await host.agents.invoke("a", "go", session_id="s")
            same(len(rig.model.requests), 2, "model calls")
            same((await host.agents.resume("s")).text, "enough", "the resumed answer")

    @promises(TURNS)
    async def test_the_calls_of_a_response_that_was_cut_short_never_run(self, rig: Rig) -> None:
        work, message = Work(), Message("assistant", ("par",), tool_calls=(call("add", a=1),))
        steps = ModelResponse(message, "length"), ModelResponse(message, "refusal")
        async with rig.host(*steps, tools=[work.add]) as host:
            for step in steps:
                result = await host.agents.invoke("a", "go", session_id="s")
                same((result.text, result.finish, work.added), ("par", step.finish, []), "the result and the runs")

    @promises(SCOPED)
    async def test_two_scopes_share_ids_and_nothing_else(self, rig: Rig) -> None:
        work = Work()
        ids: dict[str, Any] = {"session_id": "chat-1", "request_id": "r"}
        async with rig.host(call("wait"), "Ben's", call("wait"), "Ana's", tools=[work.wait]) as host:
            hers = asyncio.create_task(host.agents.invoke("a", "Ana asks", scope="ana", **ids))
            await until(lambda: work.waits, hers)
            same((await host.agents.invoke("a", "Ben asks", scope="ben", **ids)).text, "Ben's", "the second's answer")
            same(said(rig.model.requests[1]), [("user", "Ben asks")], "what the second scope's turn asked")
            his = await host.agents.start("a", "More", session_id="chat-1", scope="ben")
            await until(lambda: work.waits == 2)
            with refused("session_ambiguous", "`invoke` in all scopes"):
                await host.agents.invoke("a", "Whose?", session_id="chat-1", scope=ALL_SCOPES)
            same(await host.agents.cancel(his.session_id, scope="ben"), True, "the second scope's cancel")
            work.opened.set()
            same(((await hers).text, (await hers).session_id), ("Ana's", "chat-1"), "the first scope's result")

    @promises(SCOPED)
    async def test_a_run_has_its_sessions_scope_and_no_other_reaches_it(self, rig: Rig) -> None:
        seen = list[Any]()

        async def peek(tool: ToolContext[str]) -> None:
            seen.append((tool.deps, tool.scope, tool.session_id))

        async with rig.host(call("peek"), "1", call("peek"), "2", tools=[peek]) as host:
            await host.agents.invoke("a", "go", session_id="s", scope="ana", deps="hush")
            for how in (dict[str, Any](scope="ben"), dict[str, Any]()):
                with refused("session_not_found", f"`resume` with {how}"):
                    await host.agents.resume("s", **how)
                with refused("session_not_found", f"`cancel` with {how}"):
                    await host.agents.cancel("s", **how)
            await host.agents.invoke("a", "go", session_id="s", scope=ALL_SCOPES)
            events = await (await host.sessions.open("s", scope="ana")).snapshot_events()
        same(seen, [("hush", "ana", "s"), (None, "ana", "s")], "the deps, scope and session that a tool saw")
        assert "hush" not in repr((events, rig.model.requests)), "`deps` reached the log or the model"

    @promises(HOOKED)
    async def test_hooks_shape_the_turn_before_it_is_logged_and_options_switch_them_off(self, rig: Rig) -> None:
        async def prepare_turn(turn: Turn) -> None:
            turn.input, turn.instructions, turn.tools = ["my ***"], "Be kind.", []
            turn.context.append(("hooks", "It is Friday."))

        async def prepare_step(step: Step) -> None:
            step.settings["max_tokens"] = step.number

        work, agent = Work(), {"options": {"hooks": False}}
        hooks = prepare_turn, prepare_step
        async with rig.host(call("add", a=1), "x", "y", tools=[work.add], hooks=hooks, agent=agent) as host:
            await host.agents.invoke("a", "my secret", session_id="s", request_id="r", options={"hooks": True})
            await host.agents.invoke("a", "my secret")
            shaped, second, plain = rig.model.requests
            events = await (await host.sessions.open("s")).snapshot_events()
        same(said(shaped), [("user", "It is Friday."), ("user", "my ***")], "the shaped input")
        same((shaped.instructions, work.added), ("Be kind.", []), "the instructions, and the runs of a withheld tool")
        same((shaped.settings, second.settings), ({"max_tokens": 1}, {"max_tokens": 2}), "each step's settings")
        same((said(plain), plain.instructions, plain.settings), ([("user", "my secret")], "", {}), "with hooks off")
        assert "secret" not in repr(events), "input was logged before a hook masked it"

    @promises(HOOKED)
    async def test_model_and_tool_calls_pass_their_hooks_and_a_hook_may_refuse_the_turn(self, rig: Rig) -> None:
        seen = list[Any]()

        async def prepare_turn(turn: Turn) -> None:
            if turn.input == ["bad"]:
                raise ParError("No.", code="nope")

        async def wrap_model_call(request: Any, call_next: Any) -> Any:
            seen.append(("model", request.run.agent, request.run.session_id))
            return await call_next(request)

        async def wrap_tool_call(call: Any, call_next: Any) -> Any:
            seen.append(("tool", call.run.agent, call.run.session_id))
            return await call_next(call)

        hooks = prepare_turn, wrap_model_call, wrap_tool_call
        async with rig.host(call("add", a=1), "ok", tools=[Work().add], hooks=hooks) as host:
            with refused("nope", "a turn that a hook refuses"):
                await host.agents.invoke("a", "bad", session_id="s")
            await host.agents.invoke("a", "go", session_id="s")
        same(seen, [(kind, "a", "s") for kind in ("model", "tool", "model")], "what the hooks saw")
        same(said(rig.model.requests[0]), [("user", "go")], "the request after a refused turn")

    @promises(ERRORS)
    async def test_a_failed_model_call_keeps_the_input_and_the_session(self, rig: Rig) -> None:
        async with rig.host(RuntimeError("boom"), "fine") as host:
            with refused("provider_failed", "a turn whose model fails"):
                await host.agents.invoke("a", "one", session_id="s")
            await host.agents.invoke("a", "two", session_id="s")
            same([end["status"] for end in await logged(host, "s", "turn/end")], ["failed", "completed"], "the ends")
        same(said(rig.model.requests[1]), [("user", "one"), ("user", "two")], "the next request")
