"""Input that `steer` or `follow_up` has accepted reaches the model, or its sender can tell that it did not."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from par_host import File, GuardrailError, Message, ModelResponse, ParError, ToolCall
from support.agents import Gate, call, failing, said
from support.local_model import until
from support.runs import Bank, events, quick

AT_ONCE = {"drain_timeout": 0}
GUARDED = {"input_guardrails": [lambda text: "secret" not in text]}


def untaken(run):
    return [(message.kind, *message.input) for message in run.untaken_input()]


async def inputs(host):
    return [event.data["content"] for event in await events(host, "s", "user/message")]


@asynccontextmanager
async def joining(*steps, elsewhere, input="Second", **more):
    """Gives a host, a stream that is about to join the turn "First", and a function that waits for so many messages."""
    gate, held = Gate(), []
    async with quick(call("wait"), *steps, **more) as (holder, _), quick(*steps, **more) as (other, _):

        async def wait() -> str:
            held.append(holder.runs.current())
            return await gate.wait()

        async def arrived(count, *, then_go_on=True):
            await until(lambda: len(held[0].messages) == count, 10)
            if then_go_on:
                gate.opened.set()

        holder.tools.register(wait)
        await holder.agents.start("a", "First", session_id="s")
        await gate.entered.wait()
        host = other if elsewhere else holder
        try:
            async with host.agents.stream("a", input, session_id="s", on_busy="steer") as run:
                yield host, run, arrived
        finally:
            gate.opened.set()


async def test_input_for_a_stream_that_joins_another_hosts_turn_follows_it_in_order():
    async with joining("One.", "Two.", elsewhere=True) as (host, run, arrived):
        run.follow_up("Last")
        run.steer("Third")
        await arrived(3, then_go_on=False)
        run.steer("Fourth")
        await arrived(4)
        assert (await run.result()).text == "Two." and untaken(run) == []
        assert await inputs(host) == ["First", "Second", "Third", "Fourth", "Last"]
        with failing("run_ended"):
            run.steer("Late")


async def test_a_stream_that_has_joined_a_turn_still_takes_input():
    gate = Gate()

    async def think(request):
        return await gate.wait()

    async with joining(think, "Two.", elsewhere=False) as (_, run, arrived):
        await arrived(1)
        await anext(aiter(run))
        run.follow_up("Third")
        gate.opened.set()
        assert (await run.result()).text == "Two."


async def test_input_goes_with_a_stream_that_begins_its_own_turn_after_all():
    async with joining("One.", "Two.", elsewhere=True) as (host, run, arrived):
        run.follow_up("Last")
        run.steer("Third")
        await arrived(3, then_go_on=False)
        await host.agents.cancel("s")
        assert (await run.result()).text == "Two."
        assert await inputs(host) == ["First", "Second", "Third", "Last"]
        assert not await events(host, "s", "input/refused")


@pytest.mark.parametrize(("first", "then"), [("A secret", "Fine"), ("Fine", "A secret")])
async def test_refused_input_of_a_stream_that_joins_fails_only_that_stream(first, then):
    async with joining("One.", elsewhere=False, input=first, agent=GUARDED) as (host, run, arrived):
        run.steer(then)
        await arrived(2)
        with pytest.raises(GuardrailError):
            await run.result()
        assert untaken(run) == ([("steer", then)] if "secret" in then else [])
        assert (await (await host.agents.attach("s")).result()).text == "One."
        assert await inputs(host) == ["First", "Fine"]


@pytest.mark.parametrize("end", ["cancelled", "failed", "iteration_limit"])
async def test_each_handle_gives_back_its_own_input_that_was_not_taken(end):
    gate, last = Gate(), Gate()

    async def think(request):
        await last.wait()
        if end == "failed":
            raise ParError("No.", code="failed")
        return call("wait")

    steps = call("wait"), think, call("wait"), "Done."
    async with quick(*steps, tools=[gate.wait], agent={"max_iterations": 2}) as (host, _), quick() as (other, _):
        run = await host.agents.start("a", "Go", session_id="s")
        await gate.entered.wait()
        view = await other.agents.attach("s")
        for handle, name in (run, "mine"), (view, "theirs"):
            await handle.steer(f"Now {name}")
            await handle.follow_up(f"Then {name}")
        gate.opened.set()
        await last.entered.wait()
        await run.cancel() if end == "cancelled" else last.opened.set()
        for handle, name in (run, "mine"), (view, "theirs"):
            with failing(end):
                await handle.result()
            assert untaken(handle) == [("follow_up", f"Then {name}")]


async def test_a_file_that_is_slow_to_read_is_not_overtaken_on_its_way_to_another_host():
    gate, file = Gate(), File.from_bytes(b"Sleet.", "text/plain", name="a.txt")

    async def read(digest):
        await asyncio.sleep(0)
        return file.data

    async with quick(call("wait"), "Done.", tools=[gate.wait]) as (host, _), quick() as (other, _):
        await host.agents.start("a", "Go", session_id="s")
        await gate.entered.wait()
        view = await other.agents.attach("s")
        await asyncio.gather(view.steer([File.from_part(file.to_part(), read)]), view.steer("Read it"))
        gate.opened.set()
        await view.result()
        assert (await inputs(host))[-1] == "Read it"


async def test_a_handle_sees_its_input_taken_by_a_later_resume():
    gate, bank = Gate(), Bank()
    async with quick(call("pay", amount=5), call("wait"), "Done.", tools=[gate.wait]) as (host, _):
        bank.open_in(host)
        run = await host.agents.start("a", "Go", session_id="s")
        await host.approvals.decide((await run.result()).approvals[0].id, approve=True, by="ben")
        await host.agents.start_resume("s")
        await gate.entered.wait()
        await run.steer("Left")
        assert untaken(run) == [("steer", "Left")]
        gate.opened.set()
        assert (await run.result()).text == "Done." and untaken(run) == []


@pytest.mark.parametrize("during", ["model", "tool"])
async def test_a_shutdown_leaves_the_input_masked_for_whoever_takes_over(during):
    gate, masked = Gate(), {"plugins": {"pii_mask": {}}}

    async def think(request):
        return await gate.wait()

    async with quick("Done.", tools=[gate.wait], **masked) as (other, model):
        first = think if during == "model" else call("wait")
        async with quick(first, tools=[gate.wait], config=AT_ONCE, **masked) as (host, _):
            run = await host.agents.start("a", "Go", session_id="s")
            await gate.entered.wait()
            view = await other.agents.attach("s")
            await view.follow_up("Then")
            await run.steer("To ana@example.com")
        assert (await other.agents.resume("s")).text == (await view.result()).text == "Done."
        (_, steer), last = said(model.requests[0])[-2:]
        assert steer.startswith("To ") and last == ("user", "Then")
        assert "ana@" not in str(await events(other, "s")) and untaken(run) == untaken(view) == []


async def test_input_that_is_refused_at_shutdown_is_given_back_though_the_turn_completes():
    gate = Gate()
    async with quick("Done.", tools=[gate.wait], agent=GUARDED) as (other, _):
        async with quick(call("wait"), tools=[gate.wait], config=AT_ONCE, agent=GUARDED) as (host, _):
            await host.agents.start("a", "Go", session_id="s")
            await gate.entered.wait()
            await (view := await other.agents.attach("s")).steer("A secret")
        await other.agents.resume("s")
        assert (await view.result()).text == "Done." and untaken(view) == [("steer", "A secret")]
        assert "secret" not in str(await events(other, "s"))


async def test_input_after_an_answer_whose_calls_were_cut_short_is_answered_on_resume():
    gate, bank = Gate(), Bank()

    async def cut(request):
        (await host.agents.attach("s")).follow_up("More")
        return ModelResponse(Message("assistant", "Half", tool_calls=(ToolCall("c", "bump", "{}"),)), finish="length")

    async def prepare_turn(turn):
        if turn.input == ["More"] and not gate.runs:
            await gate.wait()

    async with quick(cut, tools=[bank.bump], config=AT_ONCE) as (host, _):
        host.hooks.add(prepare_turn)
        await host.agents.start("a", "Go", session_id="s")
        await gate.entered.wait()
    async with quick("Done.", tools=[bank.bump]) as (host, model):
        host.hooks.add(prepare_turn)
        assert (await host.agents.resume("s")).text == "Done."
    assert said(model.requests[0])[-1] == ("user", "More") and not bank.bumps
