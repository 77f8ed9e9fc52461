"""Durability, repeated requests, and turns that were cut off."""

import asyncio
from contextlib import suppress

from par_host import ModelRequest, ParError, ToolContext
from par_host.testing.agents.rig import Rig, ServiceContract, Work, promises, refused, said, same, until
from par_host.testing.scripted import ScriptedModel
from par_host.testing.sessions.logs import is_valid_request
from par_host.testing.sessions.rig import ON_DISK, RECORDED, SCOPED, VALID, started

REPEATS = "The promise of request ids (a repeat joins, continues or reports its turn, and never runs it twice)"
RESUMES = "The promise of `resume` (it continues the latest turn with no new input, or gives its result again)"

call = ScriptedModel.call


async def crash_in_a_tool(rig: Rig) -> str:
    """Leave "s" as a host would that died in the first of two calls to `charge`. Gives that call's id."""
    ids = []

    async def charge(tool: ToolContext[None]) -> None:
        ids.append(tool.call_id)
        rig.store.failing["s"] = "before commit"

    async with rig.host([call("charge")] * 2, "lost", tools=[charge], agent={"parallel_tools": False}) as host:
        with suppress(ParError):
            await host.agents.invoke("a", "go", session_id="s")
    same(len(ids), 1, "the calls that ran, of which only the first could be recorded")
    return ids[0]


class RecoveryTests(ServiceContract):
    @promises(ON_DISK)
    async def test_a_result_waits_for_its_flush(self, rig: Rig) -> None:
        def answer(request: ModelRequest) -> str:
            rig.store.writable.clear()
            return "done"

        async def streamed() -> None:
            async with host.agents.stream("a", "go") as run:
                results.append(await run.result())

        async def invoked() -> None:
            results.append(await host.agents.invoke("a", "go"))

        async with rig.host(answer, answer) as host:
            for way in (invoked, streamed):
                results = list[object]()
                turn = asyncio.create_task(way())
                await until(lambda: not rig.store.writable.is_set(), turn)
                await asyncio.wait([turn], timeout=0.02)
                same(results, [], f"{way.__name__}, what was returned while the store held the answer up")
                rig.store.writable.set()
                await turn

    @promises(ON_DISK)
    async def test_an_answer_that_cannot_be_stored_is_not_returned(self, rig: Rig) -> None:
        def answer(request: ModelRequest) -> str:
            rig.store.failing["s"] = "before commit"
            return "lost"

        result = None
        async with rig.host(answer) as host:
            with suppress(ParError):
                result = await host.agents.invoke("a", "go", session_id="s")
        same((result, len(rig.model.requests)), (None, 1), "the result and the model calls")

    @promises(REPEATS)
    async def test_a_repeated_request_returns_its_result_even_after_later_turns_and_a_restart(self, rig: Rig) -> None:
        async with rig.host("one", "two") as host:
            first = await host.agents.invoke("a", "go", session_id="s", request_id="r")
            await host.agents.invoke("a", "more", session_id="s")
        async with rig.host("again") as host:
            same(await host.agents.invoke("a", "go", session_id="s", request_id="r"), first, "the repeat's result")
            async with host.agents.stream("a", "go", session_id="s", request_id="r") as run:
                same("".join([getattr(event, "text", "") async for event in run]), "one", "a streamed repeat")
            with refused("request_conflict", "other input under the same id"):
                await host.agents.invoke("a", "other", session_id="s", request_id="r")

    @promises(SCOPED)
    async def test_a_repeat_without_a_session_id_finds_the_session_within_its_scope(self, rig: Rig) -> None:
        async with rig.host("Ana's", "Ben's") as host:
            results = [await host.agents.invoke("a", "go", request_id="r", scope=s) for s in ("ana", "ben", "ana")]
        same([result.text for result in results], ["Ana's", "Ben's", "Ana's"], "the answers under one request id")

    @promises(REPEATS)
    async def test_a_repeat_joins_the_running_turn(self, rig: Rig) -> None:
        work = Work()
        async with rig.host(call("wait"), "once", "twice", tools=[work.wait]) as host:
            first = asyncio.create_task(host.agents.invoke("a", "go", session_id="s", request_id="r"))
            await until(lambda: work.waits, first)
            second = await started(host.agents.invoke("a", "go", session_id="s", request_id="r"))
            work.opened.set()
            same([result.text for result in await asyncio.gather(first, second)], ["once", "once"], "the answers")

    @promises(REPEATS)
    async def test_a_repeat_continues_a_failed_turn_unless_the_conversation_has_moved_on(self, rig: Rig) -> None:
        down = ParError("Down.", code="down")
        async with rig.host(call("add", a=1), down, "done", down, "next", tools=[Work().add]) as host:
            with refused("down", "a turn whose model fails"):
                await host.agents.invoke("a", "go", session_id="s", request_id="r")
            await host.agents.invoke("a", "go", session_id="s", request_id="r")
            same(said(rig.model.requests[2]), [("user", "go"), ("assistant", ""), ("tool", "1")], "the repeat asked")
            with refused("down", "a turn whose model fails"):
                await host.agents.invoke("a", "go", session_id="s", request_id="r2")
            await host.agents.invoke("a", "other", session_id="s")
            with refused("request_superseded", "the repeat of an overtaken request"):
                await host.agents.invoke("a", "go", session_id="s", request_id="r2")

    @promises(RESUMES)
    async def test_resume_continues_a_turn_and_then_reports_it(self, rig: Rig) -> None:
        async with rig.host(ParError("Down.", code="down")) as host:
            with refused("down", "a turn whose model fails"):
                await host.agents.invoke("a", "go", session_id="s")
        async with rig.host("done", "again") as host:
            same([(await host.agents.resume("s")).text for _ in range(2)], ["done", "done"], "the answers")
            same([said(request) for request in rig.model.requests], [[("user", "go")]], "the requests")
            await host.sessions.close(await host.sessions.create("empty"))
            for id, code in ("empty", "nothing_to_resume"), ("missing", "session_not_found"):
                with refused(code, f"resuming the {id} session"):
                    await host.agents.resume(id)

    @promises(VALID)
    async def test_new_input_after_a_crash_tells_the_model_how_each_call_was_left(self, rig: Rig) -> None:
        await crash_in_a_tool(rig)
        async with rig.host("ok") as host:
            await host.agents.invoke("a", "hello", session_id="s")
        messages = rig.model.requests[0].messages
        assert is_valid_request(messages), f"the model was sent {messages}"
        told = [message.text.lower() for message in messages if message.role == "tool"]
        assert "outcome unknown" in told[0] and "not started" in told[1], f"the model was told {told}"

    @promises(RECORDED)
    async def test_resume_does_not_run_a_started_tool_again(self, rig: Rig) -> None:
        first, ran = await crash_in_a_tool(rig), await resumed(rig, idempotent=False)
        assert first not in ran, "a tool that is not idempotent ran twice"

    @promises(RESUMES)
    async def test_resume_runs_an_idempotent_tool_again_under_its_id(self, rig: Rig) -> None:
        first, ran = await crash_in_a_tool(rig), await resumed(rig, idempotent=True)
        same(sorted(id == first for id in ran), [False, True], "of the calls that ran, which had begun before")


async def resumed(rig: Rig, *, idempotent: bool) -> list[str]:
    """The ids of the calls that resuming "s" runs."""
    ids = []

    async def charge(tool: ToolContext[None]) -> None:
        ids.append(tool.call_id)

    async with rig.host("done") as host:
        host.tools.register(charge, idempotent=idempotent)
        same((await host.agents.resume("s")).text, "done", "the resumed answer")
    return ids
