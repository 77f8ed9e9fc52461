"""A second message while a turn runs. Two hosts share only the store, as two processes do."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from par_host import GuardrailError, TextDelta
from par_host.testing.agents.rig import steering
from support.agents import Gate, call, failing, logged, running, said

WHERE = pytest.mark.parametrize("elsewhere", [False, True])


@asynccontextmanager
async def busy(*steps, elsewhere, first=None, **more):
    """Gives the host for the second message, the running turn, its gate, and all requests so far."""
    gate = Gate()
    async with (
        running(first or call("wait"), *steps, tools=[gate.wait], **more) as (holder, model),
        running(*steps, tools=[gate.wait], **more) as (other, second),
    ):
        turn = asyncio.create_task(holder.agents.invoke("a", "First", session_id="s", request_id="first"))
        await gate.entered.wait()
        yield other if elsewhere else holder, turn, gate, lambda: model.requests + second.requests
        gate.opened.set()
        await asyncio.wait([turn])


@WHERE
async def test_reject_refuses_at_once_but_not_a_repeat(elsewhere):
    async with busy("One.", elsewhere=elsewhere) as (host, turn, gate, _):
        with failing("session_busy"):
            await host.agents.invoke("a", "Second", session_id="s", on_busy="reject")
        again = asyncio.create_task(
            host.agents.invoke("a", "First", session_id="s", request_id="first", on_busy="reject")
        )
        await asyncio.sleep(0.15)
        gate.opened.set()
        assert (await turn).text == (await again).text == "One."


async def test_reject_waits_for_a_holder_that_is_no_turn():
    async with running("Hi.") as (host, _):

        async def hold():
            async with host.sessions.exclusive("s", create=True):
                await asyncio.sleep(0.15)

        await asyncio.wait([holding := asyncio.create_task(hold())], timeout=0.01)
        assert (await host.agents.invoke("a", "Hi", session_id="s", on_busy="reject")).text == "Hi."
        await holding


@WHERE
async def test_interrupt_ends_the_turn_and_begins_the_next(elsewhere):
    async with busy("Two.", elsewhere=elsewhere) as (host, turn, gate, _):
        assert (await host.agents.invoke("a", "Second", session_id="s", on_busy="interrupt")).text == "Two."
        with failing("cancelled"):
            await turn
        assert gate.cancelled


async def test_interrupt_withdraws_what_a_waiting_turn_asked():
    async with running(call("pay"), "Never mind.") as (host, _):
        host.tools.register(lambda: "Paid.", name="pay", approval=True)
        await host.agents.invoke("a", "Pay.", session_id="s")
        with failing("session_waiting"):
            await host.agents.invoke("a", "No.", session_id="s", on_busy="steer")
        assert (await host.agents.invoke("a", "No.", session_id="s", on_busy="interrupt")).text == "Never mind."
        assert await host.approvals.list() == []


@WHERE
async def test_steer_joins_the_turn_once_and_gives_its_result(elsewhere):
    async with busy("Both.", elsewhere=elsewhere) as (host, turn, gate, requests):
        second = {"session_id": "s", "request_id": "second", "on_busy": "steer"}
        async with host.agents.stream("a", "Second", **second) as run:
            async with steering(host):
                pass  # The stream's task has yet to begin.
            gate.opened.set()
            assert "".join([event.text async for event in run if isinstance(event, TextDelta)]) == "Both."
            assert (await run.result()).text == (await turn).text == "Both."
        assert (await host.agents.invoke("a", "Second", **second)).text == "Both."
        with failing("request_conflict"):
            await host.agents.invoke("a", "Third", **second)
        assert len(requests()) == 2 and said(requests()[1])[-2:] == [("tool", "through"), ("user", "Second")]


@WHERE
async def test_a_steer_that_its_turn_never_took_becomes_a_turn(elsewhere):
    async with busy("Alone.", elsewhere=elsewhere) as (host, _, _, _):
        async with steering(host):
            starting = asyncio.create_task(host.agents.start("a", "Second", session_id="s", on_busy="steer"))
        await host.agents.cancel("s")
        assert (await (await starting).result()).text == "Alone."


GUARDED = {"input_guardrails": [lambda text: "secret" not in text and "@" not in text]}


@WHERE
async def test_a_refused_steer_fails_only_its_sender(elsewhere):
    async with busy("One.", elsewhere=elsewhere, agent=GUARDED) as (host, turn, gate, requests):
        async with steering(host):
            second = asyncio.create_task(host.agents.invoke("a", "A secret", session_id="s", on_busy="steer"))
        gate.opened.set()
        with pytest.raises(GuardrailError):
            await second
        assert (await turn).text == "One." and len(requests()) == 2
        assert await logged(host, "s", "input/refused") and "secret" not in str(await logged(host, "s"))


async def test_a_steer_that_a_hook_refuses_after_the_answer_asks_the_model_no_more():
    gate = Gate()

    async def answer(request):
        return await gate.wait()

    async with running(answer) as (host, model):

        @host.hooks.add
        def prepare_turn(turn):
            if turn.input == ["Second"]:
                raise GuardrailError("Not now.", code="not_now")

        first = await host.agents.start("a", "First", session_id="s")
        await gate.entered.wait()
        async with steering(host):
            second = asyncio.create_task(host.agents.start("a", "Second", session_id="s", on_busy="steer"))
        gate.opened.set()
        with failing("not_now"):
            await second
        assert (await first.result()).text == "through" and len(model.requests) == 1


async def test_a_refused_interruption_cancels_nothing():
    async with busy("Two.", elsewhere=True, agent=GUARDED, plugins={"pii_mask": {}}) as (host, turn, gate, _):
        for code, text, more in [
            ("guardrail_tripped", "A secret", {}),
            ("client_tool_conflict", "Hi", {"client_tools": [{"name": "wait"}]}),
        ]:
            with failing(code):
                await host.agents.invoke("a", text, session_id="s", on_busy="interrupt", **more)
        assert not (gate.cancelled or turn.done())

        @host.hooks.add
        def prepare_turn(turn):
            assert turn.run.session.id == "s"

        # Neither a hook that needs the session nor text that the mask hides from the guardrail is a refusal.
        assert (await host.agents.invoke("a", "To ana@example.com", session_id="s", on_busy="interrupt")).text == "Two."
        with failing("cancelled"):
            await turn
