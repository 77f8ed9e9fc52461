import asyncio

import pytest

from par_host import HandedOff, TextDelta
from par_host.toolkit import rebuild_request
from support.agents import call, failing, logged, running, said


async def events_of(host, kind, **more):
    async with host.agents.stream("a", "Hi", session_id="s", **more) as run:
        return [event async for event in run if isinstance(event, kind)]


async def talk_for_ever(request):
    request.emit(TextDelta("Once upon "))
    request.emit(TextDelta("a"))
    await asyncio.Future()


@pytest.mark.parametrize("from_afar", [False, True])
async def test_a_stopped_turn_keeps_its_text_and_a_resume_goes_on_from_it(from_afar):
    async with running(talk_for_ever, " time.") as (host, model), running() as (other, _):
        async with host.agents.stream("a", "Tell.", session_id="s") as run:
            async for event in run:
                if event == TextDelta("a"):
                    await host.sessions.flush(host.sessions.get("s"))  # The first write overlaps with the model call.
                    assert await other.agents.cancel("s") if from_afar else run.cancel() is None
                    break
        [cut] = await logged(host, "s", "assistant/message")
        assert (cut.data["content"], cut.data["finish"]) == ("Once upon a", "cancelled")
        with failing("cancelled"):
            await (await other.agents.attach("s")).result()
        assert (await host.agents.resume("s")).text == (await other.agents.resume("s")).text == "Once upon a time."
        assert [role for role, _ in said(model.requests[-1])] == ["user", "assistant", "user"]


async def test_a_handoff_without_context_hides_the_history_from_that_agent_alone():
    agents = {
        "a": {"model": "mock/m", "handoffs": [{"agent": "b", "context": False}]},
        "b": {"model": "mock/m", "tools": ["ask_user"]},
    }
    async with running(call("transfer_to_b", task="Bill."), call("ask_user", question="Sure?"), agents=agents) as (
        host,
        _,
    ):
        assert await events_of(host, HandedOff) == [HandedOff("a", "b")]
        async with host.sessions.exclusive("s") as session:
            [asked] = session.surface.pending
    async with running(call("ask_user", question="Really?"), agents=agents) as (host, _):
        await host.agents.resume("s", tool_results={asked.id: "Yes."})
    async with running("Billed.", "Hello again.", agents=agents) as (host, model):
        [asked] = (await host.agents.resume("s")).client_calls
        await host.agents.resume("s", tool_results={asked.id: "Yes."})
        await host.agents.invoke("a", "Thanks.", session_id="s")
        hidden, whole = model.requests
        assert said(hidden)[0] == ("user", "Bill.") and said(whole)[0] == ("user", "Hi")
        assert said(whole)[-len(hidden.messages) - 2 : -2] == said(hidden)
        answers = (await logged(host, "s", "assistant/message"))[-2:]
        rebuilt = [await rebuild_request(host.session_query, "s", each.seq, scope="default") for each in answers]
        assert [each.messages for each in rebuilt] == [hidden.messages, whole.messages]


async def test_the_hidden_history_survives_a_checkpoint():
    async with running() as (host, _), host.sessions.exclusive("s", create=True) as session:
        session.append("turn/start", {"agent": "a"})
        session.append("user/message", {"content": "Private."}, "append")
        session.append("turn/handoff", {"agent": "b", "context": False})
        session.append("user/message", {"content": "Task."}, "append")
        for _ in range(300):
            session.append("test/note", {})
    async with running() as (host, _), host.sessions.exclusive("s") as session:
        assert said(session.surface) == [("user", "Task.")] and not await host.sessions.verify("s")
        session.append("turn/end", {"status": "completed"})
        assert len(session.surface.messages) == 2
