"""A scope's cap, and what enters the ledger."""

import asyncio
import time
from dataclasses import replace
from datetime import UTC, date, datetime
from pathlib import Path

import pytest

from par_host import Message, ModelRequest, ParError, RunContext, TextDelta, Usage
from par_providers.storage.sqlite import SqliteStorage
from support.agents import call, cancelled, failing
from support.spending import Paid, outcome, paying, total


@pytest.fixture(autouse=True)
def move_to(monkeypatch):
    """Every test begins at noon, so that no period ends within it."""
    real = time.time_ns

    def move(day):
        shift = int(datetime.fromisoformat(day).replace(hour=12, tzinfo=UTC).timestamp() * 1e9) - real()
        monkeypatch.setattr(time, "time_ns", lambda: real() + shift)

    move("2027-01-15")
    return move


def chat(host, scope="ana", **more):
    return outcome(host.agents.invoke("a", "Hi", scope=scope, **more))


@pytest.mark.parametrize(("key", "limit"), [("scope_money", 2), ("scope_tokens", 2000)])
async def test_the_refusal_says_what_was_spent_and_a_resume_goes_on_under_a_higher_cap(key, limit):
    async with paying(**{key: limit}) as host:
        assert [await chat(host), await chat(host)] == ["completed"] * 2
        with failing("budget_exceeded") as caught:
            await host.agents.invoke("a", "Hi", scope="ana", session_id="s", options={"budget": False})
        assert caught.value.details == {"key": key, "spent": limit, "limit": limit}
    async with paying(**{key: 2 * limit}) as host:
        assert (await host.agents.resume("s", scope="ana")).status == "completed"


@pytest.mark.parametrize(("period", "next_day"), [("day", "completed"), ("month", "budget_exceeded")])
async def test_a_cap_begins_afresh_with_its_period(move_to, period, next_day):
    async with paying(scope_money=1, scope_period=period) as host:
        move_to("2027-01-30")
        assert [await chat(host), await chat(host)] == ["completed", "budget_exceeded"]
        move_to("2027-01-31")
        assert await chat(host) == next_day
        move_to("2027-02-01")
        assert [await chat(host), await chat(host)] == ["completed", "budget_exceeded"]


async def test_a_scope_may_have_a_cap_of_its_own():
    async with paying(scope_money=1, scopes={"pro": {"scope_money": 2}, "daily": {"scope_period": "day"}}) as host:
        for scope, allowed in ("ana", 1), ("pro", 2), ("daily", 1):
            assert [await chat(host, scope) for _ in range(3)].count("completed") == allowed


async def test_calls_far_from_the_cap_run_at_once():
    class Meeting(Paid):
        async def complete(self, request):
            if self.calls:
                await everyone.wait()
            return await super().complete(request)

    everyone = asyncio.Barrier(30)
    async with paying(Meeting(), scope_money=10_000) as host, asyncio.timeout(20):
        await chat(host)
        assert await asyncio.gather(*[chat(host) for _ in range(30)]) == ["completed"] * 30


async def test_a_call_that_waited_for_a_cheap_one_is_not_refused():
    async with paying(model := Paid(usage=Usage(1), seconds=0.01), scope_tokens=100) as host:
        assert await asyncio.gather(*[chat(host) for _ in range(10)]) == ["completed"] * 10
        assert model.most_at_once == 1


async def test_a_model_with_no_price_is_refused_before_it_is_called_and_by_the_check():
    async with paying(model := Paid(), agents={"b": {"model": "mock/new"}}, scope_money=5) as host:
        assert await chat(host, model="mock/new") == "missing_price"
        with failing("missing_price"):
            await host.providers.embed("mock/new", ["Hi"])
        [fault] = await host.check()
    assert not model.calls and "mock/new" in str(fault)


async def test_embeddings_count_against_the_cap_unless_they_are_free():
    prices = {"mock/m": {"input": 1000, "output": 0}, "mock/free": {"input": 0, "output": 0}}
    async with paying(scope_money=1, prices=prices) as host:
        await host.providers.embed("mock/m", ["abc" * 999], run=(run := RunContext(scope="ana")))
        with failing("budget_exceeded"):
            await host.providers.embed("mock/m", ["Hi"], run=run)
        await host.providers.embed("mock/free", ["Hi"], run=run)
        assert await chat(host) == "budget_exceeded"
        assert await total(host) == (2, 1)


async def test_a_call_that_names_no_run_is_charged_to_the_tenant_whose_tool_made_it():
    async def ask() -> str:
        return (await host.providers.complete(ModelRequest("mock/dear", [Message("user", ("Hi",))]))).message.text

    def answer(request):
        return [call("ask")] if request.tools and request.messages[-1].role == "user" else "Done."

    async with paying(Paid(answer)) as host:
        host.tools.register(ask)
        await chat(host)
        assert [await total(host), await total(host, "default")] == [(3, 7), (0, 0)]


async def test_a_call_that_is_cut_off_is_estimated_and_one_that_is_refused_costs_nothing():
    class Unreliable:
        began = asyncio.Event()

        async def complete(self, request):
            if request.messages[-1].text == "Refuse.":
                raise ParError("No.")
            request.emit(TextDelta("abc" * 99))
            if request.messages[-1].text == "Break.":
                raise ParError("The stream broke off.")
            self.began.set()
            await asyncio.Future()

    async with paying(model := Unreliable(), scope_money=100) as host:
        for text in "Refuse.", "Break.":
            await outcome(host.agents.invoke("a", text, scope="ana"))
        turn = asyncio.create_task(host.agents.invoke("a", "Go on.", scope="ana"))
        await model.began.wait()
        await cancelled(turn)
    async with paying() as host:
        [row] = await host.usage.report(scope="ana")
    assert (row.calls, row.estimated_calls, row.output_tokens) == (2, 2, 200)


async def test_retention_spares_the_ledger(move_to):
    async with paying() as host:
        await chat(host, session_id="old")
    move_to("2031-01-01")
    async with paying(services={"sessions": {"retention_days": 1}}) as host:
        while "old" in [id async for id in host.sessions.ids(scope="ana")]:
            await asyncio.sleep(0.01)
        assert await total(host) == (1, 1)


async def test_a_report_is_bounded_by_days(move_to):
    async with paying() as host:
        for day in range(1, 10):
            move_to(f"2027-03-0{day}")
            await chat(host)
        rows = await host.usage.report(scope="ana", by=["day"], since=date(2027, 3, 5), until=date(2027, 3, 6))
        assert [(row.day, row.calls, row.model) for row in rows] == [("2027-03-05", 1, None), ("2027-03-06", 1, None)]
        for bad in {"by": ["colour"]}, {"since": "2027-03-05"}, {"since": date(2027, 3, 6), "until": date(2027, 3, 5)}:
            with pytest.raises(ParError):
                await host.usage.report(**bad)


async def test_the_stored_form_of_version_1_is_read(move_to):
    async with paying(scope_money=2) as host:
        for file in (Path(__file__).parent.parent / "formats" / "usage_v1").glob("*.jsonl"):
            await host.sessions.import_(file.read_text().splitlines())
        move_to("2026-12-31")
        assert (await host.agents.resume("chat", scope="ana")).usage.cost == 1
        assert [await total(host), await chat(host), await chat(host)] == [(1, 1), "completed", "budget_exceeded"]


@pytest.mark.parametrize("cap", [{}, {"scope_money": 100}])
async def test_a_ledger_that_cannot_be_written_fails_the_turn_after_at_most_one_call(monkeypatch, cap):
    append = SqliteStorage.append

    async def failing_append(self, lease, batch):
        if batch.header.kind == "usage":
            raise ParError("The disk is full.", category="external_failure", code="storage_failure", retryable=True)
        return await append(self, lease, batch)

    plugins = {"retry": {"initial_delay": 0}, "fallback": {"models": ["mock/dear"]}}
    async with paying(model := Paid(), plugins=plugins, **cap) as host:
        with monkeypatch.context() as patch:
            patch.setattr(SqliteStorage, "append", failing_append)
            assert (await chat(host, session_id="s"), model.calls) == ("storage_failure", 0 if cap else 1)
        assert "assistant/message" not in [event.type for event in await host.sessions.read("s", scope="ana")]
        assert (await host.agents.resume("s", scope="ana")).status == "completed"


@pytest.mark.parametrize(
    ("settings", "dear"), [({}, Usage(1, 30_000)), ({"tools": ["web_search"], "max_tokens": 10}, Usage(30_000, 1))]
)
async def test_calls_that_turn_out_far_dearer_than_the_ones_before_stop_at_the_cap(settings, dear):
    async with paying(model := Paid(usage=Usage(1, 1)), scope_tokens=90_000) as host:
        await chat(host, settings=settings)
        model.usage, model.seconds = dear, 0.02
        ends = await asyncio.gather(*[chat(host, settings=settings) for _ in range(30)])
        assert ends.count("completed") == 3


async def test_a_call_within_a_call_does_not_wait_for_it():
    class Router(Paid):
        async def complete(self, request):
            if request.model_name == "dear":
                return await super().complete(request)
            return replace(await host.providers.complete(replace(request, model="mock/dear")), usage=Usage(1))

    async with paying(Router(), scope_money=1, turn_money=1) as host:
        assert [await chat(host), await chat(host)] == ["completed", "budget_exceeded"]


@pytest.mark.parametrize(("own", "entered"), [(None, [("mock/dear", 30)]), (7, [("mock/dear", 30), ("mock/m", 7)])])
async def test_a_call_that_a_provider_passes_on_is_entered_once(own, entered):
    class Router(Paid):
        async def complete(self, request):
            if request.model_name == "dear":
                return await super().complete(request)
            response = await host.providers.complete(replace(request, model="mock/dear"))
            return replace(response, usage=Usage(own)) if own else response

    async with paying(Router(usage=Usage(10, 20))) as host:
        assert await chat(host) == "completed"
        rows = await host.usage.report(scope="ana", by=["model"])
    assert sorted((row.model, row.input_tokens + row.output_tokens) for row in rows) == entered
