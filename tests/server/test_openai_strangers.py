"""Two people behind one token, who say the same and are told the same."""

import asyncio
from contextlib import asynccontextmanager
from itertools import count

import pytest

from par_host import ParError, TextDelta
from par_host.testing import ScriptedModel
from par_plugins.server.openai import conversations
from support.serving import TOKENS, served

pytestmark = [pytest.mark.real, pytest.mark.usefixtures("empty_directory")]
BOOK = ScriptedModel.call("book")
OPENING = ("Book a seat", "Done.")
RETRY = {"x-stainless-retry-count": "1"}


def outage():
    return ParError("It is down.", category="external_failure")


def echo(request):
    return ",".join(message.text for message in request.messages if message.role == "tool") or "No seat."


@pytest.fixture
def model():
    return ScriptedModel()


@pytest.fixture
def later(monkeypatch):
    """Each retry comes longer after an answer than an SDK pauses."""
    monkeypatch.setattr(conversations, "LOST_ANSWER_WINDOW", 0)


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(conversations, "LOST_ANSWER_WINDOW", 600)


@pytest.fixture
def server(model):
    """Each is a process of its own on one store. It gives a function that takes both sides' texts in turn."""
    seats = count(1)

    async def book() -> str:
        return f"seat {next(seats)}"

    @asynccontextmanager
    async def start():
        overrides = {
            "agents.assistant.model": "mock/m",
            "agents.assistant.tools": ["book"],
            "services.session_storage.use": "sqlite",
        }
        async with served(instances={"providers.mock": model}, overrides=overrides, tokens=TOKENS) as (host, http):
            host.tools.register(book)

            async def say(*texts, headers=(), **fields):
                messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
                body = {"model": "assistant", "messages": messages, **fields}
                headers = {"authorization": "Bearer clerk", **dict(headers)}
                return await http.post("/v1/chat/completions", json=body, headers=headers)

            say.host = host
            yield say

    return start


def text(response):
    return response.json()["choices"][0]["message"]["content"]


def session(response):
    return response.headers["x-session-id"]


@pytest.mark.parametrize("first", [(BOOK, "Done."), ("Done.",)])
async def test_a_history_that_two_have_continues_the_session_of_neither(server, model, first):
    model.script(*first, *first, echo, *first, echo)
    async with server() as say:
        theirs = {session(await say(OPENING[0])) for _ in "12"}
        ana = await say(*OPENING, "Which?")
        theirs.add(session(await say(OPENING[0])))
        ben = await say(*OPENING, "Which?")
    assert (text(ana), text(ben)) == ("No seat.", "No seat.")
    assert len({*theirs, session(ana), session(ben)}) == 5


async def test_an_edit_does_not_go_to_one_who_came_later(server, model):
    model.script(BOOK, "Done.", echo, BOOK, "Done.", echo)
    async with server() as say:
        ana = await say(OPENING[0])
        assert text(await say(*OPENING, "Which?")) == "seat 1"
        await say.host.sessions.delete(session(ana), scope="a")
        await say(OPENING[0])
        assert text(await say(*OPENING, "Which seat?")) == "No seat."


@pytest.mark.parametrize(
    ("hers", "his", "told"),
    [("Done.", {}, "No seat."), ("Booked.", {}, "seat 2"), ("Done.", {"user": "ben"}, "seat 2")],
)
async def test_the_same_history_from_another_process_counts(server, model, hers, his, told):
    model.script(BOOK, hers, BOOK, "Done.", echo)
    async with server() as say:
        await say(OPENING[0])
    async with server() as say:
        await say(OPENING[0], **his)
        assert text(await say(*OPENING, "Which?", **his)) == told


@pytest.mark.parametrize(
    "opening", ["Book " + "a nice seat, " * 200, "请帮我订一个座位" * 50], ids=["long", "unspaced"]
)
async def test_a_history_of_ones_own_keeps_its_tool_results(server, model, opening):
    model.script(BOOK, "Done.", BOOK, "Done.", echo)
    async with server() as say:
        await say(opening)
        await say(f"{opening} Now.")
        assert text(await say(opening, "Done.", "Which?")) == "seat 1"


async def test_no_history_leads_into_a_named_session(server, model):
    model.script(BOOK, "Done.", "Welcome.", echo)
    async with server() as say:
        for words in OPENING[0], "Thanks":
            await say(words, headers={"x-session-id": "hers"})
        assert text(await say("Thanks", "Welcome.", "Which?")) == "No seat."


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_retry_gets_no_answer_that_was_given_to_another(server, model, restarts, later):
    model.script(BOOK, echo)
    async with server() as say:
        assert text(await say(OPENING[0])) == "seat 1"
        refusal = None if restarts else await say(OPENING[0], headers=RETRY)
    if restarts:
        async with server() as say:
            refusal = await say(OPENING[0], headers=RETRY)
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (409, "request_conflict")
    assert refusal.headers["x-should-retry"] == "false"


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_retry_gets_the_answer_that_was_lost_just_now(server, model, restarts, at_once):
    model.script(BOOK, echo)
    async with server() as say:
        await say(OPENING[0])
        again = None if restarts else await say(OPENING[0], headers=RETRY)
    if restarts:
        async with server() as say:
            again = await say(OPENING[0], headers=RETRY)
    assert text(again) == "seat 1"


async def test_a_retry_does_not_choose_between_two_answers(server, model, at_once):
    model.script(BOOK, echo, BOOK, echo)
    async with server() as say:
        assert [text(await say(OPENING[0])) for _ in "12"] == ["seat 1", "seat 2"]
        assert (await say(OPENING[0], headers=RETRY)).status_code == 409


async def test_a_retry_shares_no_approval(server, model, later):
    model.script(ScriptedModel.call("charge"))
    async with server() as say:
        say.host.tools.register(lambda: "Charged.", name="charge", description="Charge.", approval=True)
        say.host.agents.register(say.host.agents.get("assistant").model_copy(update={"name": "till", "tools": ["*"]}))
        assert (await say("Pay", model="till")).json()["approvals"]
        assert (await say("Pay", model="till", headers=RETRY)).status_code == 409


async def test_a_retry_takes_no_turn_of_which_a_part_was_streamed(server, model):
    def broken(request):
        request.emit(TextDelta("Yours is "))
        raise outage()

    model.script(BOOK, broken, "seat 1")
    async with server() as say:
        assert "Yours is" in (await say(OPENING[0], stream=True)).text
        assert (await say(OPENING[0], stream=True, headers=RETRY)).status_code == 409


async def test_a_retry_is_a_new_turn_if_no_tool_has_run(server, model, later):
    model.script("Hers.", "His.")
    async with server() as say:
        await say("Hi")
        assert text(await say("Hi", headers=RETRY)) == "His."


async def test_two_retries_get_a_turn_each(server, model):
    model.script(BOOK, outage(), BOOK, outage(), echo, echo)
    async with server() as say:
        assert [(await say(OPENING[0])).status_code for _ in "12"] == [502, 502]
        answers = await asyncio.gather(*[say(OPENING[0], headers=RETRY) for _ in "12"])
    assert sorted(map(text, answers)) == ["seat 1", "seat 2"]


async def test_a_retry_waits_for_a_turn_that_still_runs(server, model, monkeypatch):
    asked, waits = asyncio.Event(), asyncio.Event()

    async def fails_late(request):
        asked.set()
        await waits.wait()
        raise outage()

    model.script(BOOK, fails_late, echo)
    async with server() as say:
        first, exclusive = asyncio.create_task(say(OPENING[0])), say.host.sessions.exclusive
        await asked.wait()
        monkeypatch.setattr(say.host.sessions, "exclusive", lambda *a, **k: waits.set() or exclusive(*a, **k))
        assert text(await say(OPENING[0], headers=RETRY)) == "seat 1"
        assert (await first).status_code == 502


async def test_a_retry_finds_its_turn_behind_a_strangers(server, model):
    model.script(BOOK, outage(), BOOK, echo, echo)
    async with server() as say:
        await say(OPENING[0])
        assert text(await say(OPENING[0])) == "seat 2"
        assert text(await say(OPENING[0], headers=RETRY)) == "seat 1"


@pytest.mark.parametrize("known_by", ["user", "session", "history"])
async def test_a_retry_that_can_be_nobody_elses_gets_its_answer_again(server, model, known_by, later):
    model.script("Hello.", BOOK, echo)
    fields = {"user": "ana"} if known_by == "user" else {}
    headers = {"x-session-id": "hers"} if known_by == "session" else {}
    async with server() as say:
        await say("Hi")
        for again in {}, RETRY:
            assert text(await say("Hi", "Hello.", OPENING[0], headers=headers | again, **fields)) == "seat 1"
