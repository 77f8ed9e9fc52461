"""Input for a running turn reaches the model, or its sender can tell that it did not."""

import asyncio
from functools import partial
from typing import Any

from par_host import ParError, TextDelta
from par_host.testing.agents.rig import Rig, ServiceContract, Work, promises, refused, said, same, steering, until
from par_host.testing.scripted import ScriptedModel

STEERED = "The promise of steering (input reaches the model in order, or is given back and never logged)"
GUARDED = {"input_guardrails": [lambda text: "secret" not in text]}
call = ScriptedModel.call


def gives_back(run: Any, *expected: tuple[str, str]) -> None:
    if hasattr(run, "untaken_input"):
        same([(it.kind, *it.input) for it in run.untaken_input()], [*expected], "the untaken input")


class SteeringTests(ServiceContract):
    @promises(STEERED)
    async def test_input_that_a_turn_never_took_is_reported_without_its_content(self, rig: Rig) -> None:
        async def fail(request: object) -> ParError:
            await last.wait()
            return ParError("No.", category="timeout", code="down")

        for code, category in ("cancelled", "cancelled"), ("down", "timeout"):
            work, last = Work(), Work()
            async with rig.hasty(call("wait"), fail, "Done.", tools=[work.wait]) as host:
                run = await host.agents.start("a", "Go.", session_id=code, scope="ana")
                await until(lambda: work.waits)  # noqa: B023
                await (view := await host.agents.attach(code, scope="ana")).steer("Now.")
                await view.follow_up("Secret one.")
                work.opened.set()
                await until(lambda: rig.model.requests[1:])
                await run.steer("Secret two.")
                last.opened.set() if code == "down" else await host.agents.cancel(code, scope="ana")
                for handle, untaken in (view, ("follow_up", "Secret one.")), (run, ("steer", "Secret two.")):
                    with refused(code, "the result") as caught:
                        await handle.result()
                    found = caught[0].category, sorted(caught[0].details["dropped_input"])
                    same(found, (category, ["follow_up", "steer"]), "the error")
                    gives_back(handle, untaken)
                for late in run, view, await host.agents.attach(code, scope="ana"):
                    with refused("run_ended", "input after the end"):
                        late.follow_up("Late.")
                await host.agents.resume(code, scope="ana")
                log = await host.sessions.read(code, scope="ana")
            same(
                [it.data["error"]["code"] for it in log if it.type == "input/refused"], ["input_dropped"] * 2, "logged"
            )
            assert "Secret" not in repr((log, rig.model.requests)), "dropped input was logged or sent"

    @promises(STEERED)
    async def test_a_stream_gives_no_result_that_passes_over_its_input_unless_it_is_a_repeat(self, rig: Rig) -> None:
        async with rig.host("One.", agent=GUARDED) as host:
            same((await host.agents.invoke("a", "Hi.", session_id="s", request_id="r")).text, "One.", "the answer")
            async with host.agents.stream("a", "Hi.", session_id="s", request_id="r") as run:
                run.steer("More.")
                same((await run.result()).text, "One.", "the repeat's answer")
                gives_back(run, ("steer", "More."))
            streams = {"guardrail_tripped": host.agents.stream("a", "A secret.")}
            if hasattr(host.agents, "stream_resume"):
                streams["input_dropped"] = host.agents.stream_resume("s")
            for code, stream in streams.items():
                async with stream as run:
                    run.follow_up("More.")
                    with refused(code, "the result") as caught:
                        await run.result()
                    same(caught[0].details["dropped_input"], ["follow_up"], "what was dropped")
                    gives_back(run, ("follow_up", "More."))

    @promises(STEERED)
    async def test_input_follows_a_stream_that_joins_a_turn_or_begins_its_own_after_all(self, rig: Rig) -> None:
        for id in "joined", "cancelled":
            work = Work()
            async with rig.host(call("wait"), "One.", "Two.", tools=[work.wait]) as host:
                await host.agents.start("a", "First", session_id=id, scope="ana")
                await until(lambda: work.waits)  # noqa: B023
                if not hasattr(host.agents, "stream_resume"):
                    return
                async with host.agents.stream("a", "Second", session_id=id, scope="ana", on_busy="steer") as run:
                    async with steering(host, 3):
                        run.follow_up("Last")
                        run.steer("Third")
                    async with steering(host):
                        run.steer("Fourth")
                    work.opened.set() if id == "joined" else await host.agents.cancel(id, scope="ana")
                    same([it.text async for it in run if isinstance(it, TextDelta)], ["One.", "Two."], "the deltas")
                    same((await run.result()).text, "Two.", "the answer")
                    gives_back(run)
                    with refused("run_ended", "input after the end"):
                        run.steer("Late")
            heard = [text for role, text in said(rig.model.requests[-1]) if role != "tool" and text]
            same(heard, ["First", "Second", "Third", "Fourth", "One.", "Last"], "the last request")

    @promises(STEERED)
    async def test_input_outlasts_a_wait_and_a_shutdown(self, rig: Rig) -> None:
        work = Work()
        async with rig.hasty([call("wait"), call("pick")], lambda _: asyncio.Future(), tools=[work.wait]) as host:
            run = await host.agents.start("a", "Go.", session_id="s", client_tools=[{"name": "pick"}])
            await until(lambda: work.waits)
            await run.follow_up("One.")
            work.opened.set()
            [asked] = (await run.result()).client_calls
            if not hasattr(host.agents, "start_resume"):
                return
            resumed = await host.agents.start_resume("s", tool_results={asked.id: "May."})
            same((await anext(aiter(resumed))).type, "turn/resume", "the first event of a resume")
            await until(lambda: rig.model.requests[1:])
            await run.follow_up("Two.")
        async with rig.hasty("Done.", worker=True) as host:
            same((await (await host.agents.attach("s")).result()).text, "Done.", "the worker's answer")
        same([text for _, text in said(rig.model.requests[0])[3:]], ["May.", "One.", "Two."], "the worker's request")

    @promises(STEERED)
    async def test_a_refused_interruption_cancels_nothing_and_a_repeat_is_no_second_message(self, rig: Rig) -> None:
        def prepare_turn(turn: Any) -> None:
            run = turn.run
            seen.append((run.scope, run.deps, run.options, turn.instructions, turn.variables, len(turn.tools)))
            assert run.session, "a hook that needs the session refuses nothing"

        work, seen, agent = Work(), list[Any](), {"instructions": "{{n}} {{tools}}", "options": {"retry": False}}
        async with rig.host(call("wait"), "One.", tools=[work.wait], hooks=[prepare_turn], agent=agent) as host:
            host.agents.register_deps("a", lambda run: asyncio.sleep(0, run.scope))
            given: Any = {"session_id": "s", "scope": "ana", "variables": {"n": 1}, "client_tools": [{"name": "pick"}]}
            send = partial(host.agents.invoke, "a", "Go.", **given)
            first = asyncio.create_task(send(request_id="r"))
            await until(lambda: work.waits, first)
            if not hasattr(host.agents, "check_input"):
                return
            again = asyncio.create_task(host.agents.invoke("a", "Other.", request_id="r", on_busy="reject", **given))
            wrong: dict[str, Any] = {
                "client_tool_conflict": {"client_tools": [{"name": "wait"}]},
                "invalid_output_type": {"output_type": 7},
                "unknown_variable": {"variables": {}},
                "invalid_options": {"options": {"retry": {"absent": 1}}},
            }
            for code, more in wrong.items():
                with refused(code, "an interruption"):
                    await send(on_busy="interrupt", **more)
            await host.agents.check_input("a", "Go.", **given)
            same(seen, [("ana", "ana", {"retry": False}, "1 wait, pick", {"n": 1}, 2)] * 2, "what the hook saw")
            work.opened.set()
            same((await first).text, "One.", "the answer")
            with refused("request_conflict", "other input under the running turn's request id"):
                await again
