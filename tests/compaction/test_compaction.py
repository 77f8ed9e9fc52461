import re

import pytest

from par_host import Host, ListSessions, Message, ModelResponse, ParError, SessionCompacted, TextDelta, Usage
from par_host.testing import ScriptedModel

call = ScriptedModel.call
BIG = "".join(f"line {n} é\n" for n in range(1000))


def overflow():
    return ParError("Too long.", code="context_overflow")


def said(text, tokens, finish="stop"):
    return ModelResponse(Message("assistant", (text,)), finish, Usage(tokens, 5))


def size(request):
    return sum(len(message.text) for message in request.messages) // 4


def texts(request):
    return [message.text for message in request.messages]


class Chat:
    def __init__(self, *steps, summaries=(), plugins=None, agent=None, **config):
        self.model, self.writer, self.events = ScriptedModel(*steps), ScriptedModel(*summaries), []
        config = {"summary_model": "writer/w", **config} if summaries else config
        tree = {
            "services": {"session_storage": {"use": "memory"}},
            "plugins": {"compaction": config, **(plugins or {})},
            "agents": {"a": {"model": "mock/m", "instructions": "Be kind.", "tools": ["fetch"], **(agent or {})}},
        }
        self.host = Host.from_dict(tree, instances={"providers.mock": self.model, "providers.writer": self.writer})

    async def __aenter__(self):
        async def fetch(chars: int = 400) -> str:
            """Fetch."""
            return BIG[:chars]

        await self.host.start()
        self.host.tools.register(fetch)
        self.host.events.subscribe(SessionCompacted, self.events.append)
        return self

    async def __aexit__(self, *exception):
        await self.host.close()

    async def ask(self, text="Go", session_id="s", **options):
        return await self.host.agents.invoke("a", text, session_id=session_id, options={"compaction": options})

    async def fill(self, turns=10):
        """About 110 tokens to a turn."""
        async with self.host.sessions.exclusive("s", create=True) as session:
            for n in range(turns):
                session.append("user/message", {"content": f"old {n} " + "x" * 400}, "append")
                session.append("assistant/message", {"content": "ok"}, "append")

    @property
    def last(self):
        return self.model.requests[-1]


@pytest.mark.parametrize("target", [0.3, 0.8])
async def test_truncating_goes_down_to_the_target_and_the_log_keeps_all(target):
    async with Chat("one", "two", strategy="truncate", threshold=1000, target=target) as chat:
        await chat.fill()
        await chat.ask(threshold=2000)
        assert len(chat.last.messages) == 21
        await chat.ask("Now?")
        assert 1000 * target - 220 < size(chat.last) <= 1000 * target
        assert (chat.last.instructions, texts(chat.last)[-1]) == ("Be kind.", "Now?")
        assert chat.last.messages[0].source == "compaction"
        assert "old 0" in (await chat.host.sessions.read("s", 0, 1))[0].data["content"]
    assert [(event.reason, event.summarized) for event in chat.events] == [("threshold", False)]


async def test_an_agents_options_hold_and_a_call_can_switch_it_off():
    agent = {"options": {"compaction": {"strategy": "sliding_window", "window": 3}}}
    async with Chat("one", "two", agent=agent) as chat:
        await chat.fill()
        await chat.host.agents.invoke("a", "Go", session_id="s", options={"compaction": False})
        await chat.ask()
    assert [len(request.messages) for request in chat.model.requests] == [21, 4]


async def test_reported_usage_beats_the_estimate_until_it_is_out_of_date():
    async with Chat(said("one", 3000), ParError("Down."), "two", strategy="truncate", threshold=3000) as chat:
        await chat.fill()
        await chat.ask()
        with pytest.raises(ParError):
            await chat.ask()
        await chat.ask()
    first, second, third = map(size, chat.model.requests)
    assert first / 3 < second == pytest.approx(third, abs=2) and second < first * 0.6
    assert len(chat.events) == 1


@pytest.mark.parametrize("window", range(1, 18))
async def test_no_window_parts_a_call_from_its_result(window):
    turn = [[call("fetch")] * 3, call("fetch"), [call("fetch")] * 2, "done"]
    async with Chat(*turn, *turn, strategy="sliding_window", window=window) as chat:
        await chat.ask("First")
        await chat.ask("Second")
    for number, request in enumerate(chat.model.requests):
        calls = [made.id for message in request.messages for made in message.tool_calls]
        assert calls == [message.call_id for message in request.messages if message.role == "tool"]
        assert ("First", "Second")[number // 4] in texts(request)
        assert sum(message.role != "user" for message in request.messages) <= max(window, 4)
        assert request.messages[-1].role == ("tool" if number % 4 else "user")
    assert chat.events


async def test_one_long_turn_is_summarized_around_its_question():
    steps, summaries = [call("fetch")] * 24, [f"Notes {n}." for n in range(9)]
    async with Chat(*steps, "done", summaries=summaries, threshold=800) as chat:
        await chat.ask("The question")
    assert all(texts(request)[0] == "The question" and size(request) < 800 for request in chat.model.requests)
    assert 2 <= len(chat.writer.requests) <= 7
    assert "Notes 0." in texts(chat.writer.requests[1])[0]


async def test_a_summary_is_bounded_unseen_and_paid_for():
    config = {"summary_instructions": "Sum up.", "summary_tokens": 77, "summary_input_tokens": 200}
    prices = {"mock/m": {"input": 0, "output": 0}, "writer/w": {"input": 1e6, "output": 0}}
    plugins = {"budget": {"prices": prices, "session_money": 50}}
    async with Chat(said("Hi", 10), summaries=[said("Gist", 40)], plugins=plugins, threshold=1000, **config) as chat:
        await chat.fill()
        async with chat.host.agents.stream("a", "Go", session_id="s") as run:
            seen = [event async for event in run]
            assert (await run.result()).usage == Usage(50, 10)
        assert [event.text for event in seen if isinstance(event, TextDelta)] == ["Hi"]
        with pytest.raises(ParError) as refused:
            await chat.host.agents.invoke("a", "Go", session_id="s", options={"budget": {"session_money": 40}})
        assert refused.value.details == {"key": "session_money", "spent": 40, "limit": 40}
    (asked,) = chat.writer.requests
    assert (asked.instructions, asked.settings, asked.tools) == ("Sum up.", {"max_tokens": 77}, ())
    assert 100 < size(asked) <= 200
    assert texts(chat.last)[0].endswith("Gist")


async def test_queries_count_a_plugins_usage_and_not_a_sub_agents():
    async with Chat() as chat:
        async with chat.host.sessions.exclusive("s", create=True) as session:
            session.append("turn/start", {"agent": "a"})
            session.append("turn/usage", {"usage": {"input_tokens": 7}})
            session.append("tool/result", {"call_id": "c", "content": "", "usage": {"input_tokens": 100}})
        (info,) = (await chat.host.session_query.query(ListSessions())).items
        assert (info.stats.usage, info.stats.steps) == (Usage(7), 0)


@pytest.mark.parametrize("bad", [overflow(), OSError(), " ", "long " * 2000, said("No.", 1, "refusal")], ids=range(5))
async def test_a_bad_summary_truncates_and_keeps_the_earlier_one(bad):
    async with Chat("one", "two", summaries=["Gist", bad], threshold=1000) as chat:
        for _ in range(2):
            await chat.fill()
            await chat.ask()
    chat.writer.assert_done()
    assert [event.summarized for event in chat.events] == [True, False]
    assert texts(chat.last)[0].endswith("Gist\n[Earlier messages were dropped.]")
    assert size(chat.last) < 520


OUTAGES = [ParError("Down.", code="server_error", retryable=True), ParError("No credit.", code="quota_exceeded")]
ONE_ATTEMPT = {"retry": {"max_attempts": 1}}


@pytest.mark.parametrize("outage", OUTAGES, ids=lambda error: error.code)
async def test_an_outage_puts_a_summary_off_and_drops_nothing(outage):
    async with Chat("one", "two", summaries=[outage, "Gist"], plugins=ONE_ATTEMPT, threshold=1000) as chat:
        await chat.fill()
        assert ((await chat.ask()).text, chat.events) == ("one", [])
        assert size(chat.last) > 1000
        await chat.ask()
    assert [event.summarized for event in chat.events] == [True]


@pytest.mark.parametrize("outage", OUTAGES, ids=lambda error: error.code)
async def test_an_outage_after_an_overflow_fails_the_turn_and_drops_nothing(outage):
    async with Chat(overflow(), outage, "done", plugins=ONE_ATTEMPT) as chat:
        await chat.fill()
        with pytest.raises(ParError) as failure:
            await chat.ask()
        assert failure.value.code == outage.code
        await chat.ask()
    whole = texts(chat.model.requests[0])
    assert (texts(chat.last)[: len(whole)], chat.events) == (whole, [])


async def test_nothing_is_done_while_little_can_be_gained():
    async with Chat(*["ok"] * 8, threshold=2000, agent={"instructions": "Rule. " * 2000}) as chat:
        for _ in range(8):
            await chat.ask()
    assert (len(chat.last.messages), chat.events) == (15, [])


async def test_an_overflow_is_summarized_by_the_agents_model_and_sent_again():
    async with Chat(overflow(), "Gist", "done") as chat:
        await chat.fill()
        assert (await chat.ask()).text == "done"
    whole, summarized, again = map(size, chat.model.requests)
    assert max(summarized, again) < whole * 0.56
    assert [(event.reason, event.summarized) for event in chat.events] == [("overflow", True)]


@pytest.mark.parametrize(("turns", "retries", "calls"), [(10, 0, 1), (10, 2, 3), (0, 5, 1)])
async def test_overflows_are_retried_only_so_often_and_only_if_smaller(turns, retries, calls):
    async with Chat(*[overflow() for _ in range(9)], strategy="truncate", overflow_retries=retries) as chat:
        await chat.fill(turns)
        with pytest.raises(ParError, match="Too long"):
            await chat.ask()
    assert len(chat.model.requests) == calls


def ref_in(request):
    return int(re.search(r"ref=(\d+)", "".join(texts(request)))[1])


async def test_a_cut_result_can_be_paged_whole_and_searched_in_its_own_session_alone():
    pages = []

    def page(request):
        text, _, footer = texts(request)[-1].rpartition("\n")
        pages.append(text)
        if more := re.search(r"offset=(\d+)", footer):
            chat.model.script(page)
            return call("read_result", ref=ref_in(request), offset=int(more[1]))
        chat.model.script("done")
        return call("read_result", ref=ref_in(request), search="LINE 500 ")

    steps = call("fetch", chars=len(BIG)), lambda request: call("read_result", ref=ref_in(request)), page
    async with Chat(*steps, max_result_chars=3000) as chat:
        await chat.ask()
        first, second = chat.model.requests[:2]
        assert [[tool.name for tool in r.tools] for r in (first, second)] == [["fetch"], ["fetch", "read_result"]]
        short = texts(second)[-1]
        assert len(short) <= 3000 and short.startswith(BIG[:500]) and short.endswith(BIG[-500:])
        assert "".join(pages) == BIG
        assert texts(chat.last)[-1].startswith(f"[At {BIG.index('line 500 ')}]")

        chat.model.script("ok")
        await chat.ask(max_result_chars=1000)
        assert f"of {len(BIG)} were cut" in texts(chat.last)[2] and len(texts(chat.last)[2]) <= 1000

        reads = [call("read_result", ref=ref) for ref in (-1, 0, 1, ref_in(chat.last), 10**30)]
        chat.model.script(call("fetch", chars=5000), reads, "ok")
        await chat.ask(session_id="other")
        assert all(text.startswith("No result") for text in texts(chat.last)[-5:])
