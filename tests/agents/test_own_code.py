"""An agent's own functions, and the application's hooks."""

import asyncio
from pathlib import Path

import pytest
from pydantic import BaseModel

from par_host import AttemptReset, GuardrailError, Host, Message, ModelResponse, TextDelta, ToolError
from par_host.testing import ScriptedModel
from support.agents import call, failing, running, said


class City(BaseModel):
    name: str


def no_secret(text):
    if "secret" in text:
        raise GuardrailError("That is confidential.")


async def shown_until_the_end(host, seen, **more):
    """`seen` gets what a reader has before them after each event."""
    text = ""
    async with host.agents.stream("a", "Hi", session_id="s", **more) as run:
        async for event in run:
            if isinstance(event, TextDelta | AttemptReset):
                seen.append(text := text + event.text if isinstance(event, TextDelta) else "")
        return await run.result()


async def test_instructions_may_be_a_function_whose_text_is_no_template():
    async def instructions(run):
        return f"Serve {run.deps} in {run.scope}."

    async with running("Hi.", agent={"instructions": instructions}) as (host, model):
        await host.agents.invoke("a", "Hi", deps="{{ana}}", scope="shop")
    assert model.requests[0].instructions == "Serve {{ana}} in shop."


async def test_a_composition_names_functions_and_the_check_finds_a_missing_one(monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("own_checks.py").write_text("def prompt(): return 'Be brief.'\ndef shout(text): return text.upper()\n")
    agent = {
        "instructions": {"function": "own_checks:prompt"},
        "output_guardrails": [{"check": "own_checks:shout", "piecewise": True}],
    }
    agents = {"a": {"model": "mock/m", **agent}, "b": {"model": "mock/m", "output_validator": "own_checks:gone"}}
    async with running("Hi.", agents=agents) as (host, model):
        assert ((await host.agents.invoke("a", "Hi")).text, model.requests[0].instructions) == ("HI.", "Be brief.")
        assert [fault.code for fault in await host.agents.check("b")] == ["unknown_function"]
        with failing("unknown_function"):
            await host.agents.invoke("b", "Hi")
        assert len(model.requests) == 1


@pytest.mark.parametrize(
    ("check", "code"),
    [(no_secret, "guardrail_tripped"), (lambda text: False, "guardrail_tripped"), (lambda text: {}, "hook_failed")],
)
async def test_refused_input_is_neither_sent_nor_logged(check, code):
    async with running(agent={"input_guardrails": [check]}) as (host, _):
        with failing(code):
            await host.agents.invoke("a", ["The", "secret"], session_id="s")
        assert [id async for id in host.sessions.ids()] == []


async def test_an_input_guardrail_may_rewrite_and_sees_steering_too():
    async with (
        running("One.", "Two.", agent={"input_guardrails": [lambda text, run: f"{run.agent}: {text}"]}) as (
            host,
            model,
        ),
        host.agents.stream("a", "Hi") as run,
    ):
        run.follow_up("More")
        await run.result()
    assert said(model.requests[-1]) == [("user", "a: Hi"), ("assistant", "One."), ("user", "a: More")]


async def test_a_whole_answer_is_shown_only_once_it_has_passed():
    guardrails = [no_secret, lambda text: text.replace("cheap", "affordable")]
    async with running("It is cheap. Buy it.", "Well. The secret is 7.", agent={"output_guardrails": guardrails}) as (
        host,
        _,
    ):
        seen = []
        assert (await shown_until_the_end(host, seen)).text == "It is affordable. Buy it."
        with failing("guardrail_tripped"):
            await shown_until_the_end(host, seen)
        assert seen == ["It is affordable. Buy it."]
        assert not {"cheap.", "secret"} & {*str(await host.sessions.read("s")).split()}


async def test_a_piecewise_guardrail_streams_and_stops_the_model_at_a_refused_piece():
    ended = asyncio.Event()

    async def talk(request):
        try:
            for piece in "One. T", "wo.\nThe sec", "ret is 7. And", " more.":
                request.emit(TextDelta(piece))
                await asyncio.sleep(0.02)
            await asyncio.Future()
        finally:
            ended.set()

    agent = {"output_guardrails": [{"check": no_secret, "piecewise": True}]}
    async with running(talk, "Fine. All is well", agent=agent) as (host, _):
        with failing("guardrail_tripped"):
            await shown_until_the_end(host, seen := [])
        assert seen == ["One. ", "One. Two.\n", ""] and ended.is_set()
        await shown_until_the_end(host, seen := [])
        assert seen == ["Fine. ", "Fine. All is well"]


async def test_a_tools_result_ends_the_turn_unless_it_is_an_error():
    def find(name: str) -> City:
        if name == "Mu":
            raise ToolError("There is no such city.")
        return City(name=name)

    agent = {"stop_at_tools": ["find"], "output_type": City}
    async with running(
        call("find", name="Mu"), call("find", name="Oslo"), '{"name": "Rome"}', tools=[find], agent=agent
    ) as (host, model):
        result = await shown_until_the_end(host, seen := [])
        assert (result.output, seen, len(model.requests)) == (City(name="Oslo"), [result.text], 2)
        assert (await host.agents.invoke("a", "Next", session_id="s")).output == City(name="Rome")
    async with running(agent=agent) as (host, _):
        assert [fault.code for fault in await host.agents.check("a")] == ["unknown_tool"]


async def test_a_resume_has_the_same_guardrails_or_fails():
    async with running(call("pay"), agent=(agent := {"output_guardrails": [no_secret]})) as (host, _):
        host.tools.register(lambda: "Paid.", name="pay", approval=True)
        [approval] = (await host.agents.invoke("a", "Pay.", session_id="s")).approvals
        await host.approvals.decide(approval.id, approve=True, by="bo")
    async with running() as (host, _):
        with failing("unknown_guardrail"):
            await host.agents.resume("s")
    async with running("The secret.", agent=agent, worker=True) as (worker, _):
        worker.tools.register(lambda: "Paid.", name="pay", approval=True)
        await worker.runs.wake("s", scope="default")
        with failing("guardrail_tripped"):
            await (await worker.agents.attach("s")).result()


async def test_the_applications_hooks_run_whatever_the_options_and_a_resume_needs_them():
    def host_with(*steps):
        tree = {"agents": {"a": {"model": "mock/m", "tools": ["ask_user"]}}}
        return Host.from_dict(tree, instances={"providers.mock": ScriptedModel(*steps)})

    def prepare_step(step):
        steps.append(step.number)

    steps = []
    async with host_with(call("ask_user", question="Sure?")) as host:
        host.hooks.add(prepare_step)
        with failing("unknown_hook"):
            host.hooks.add(no_secret)
        [asked] = (await host.agents.invoke("a", "Hi", session_id="s", options={"host": False})).client_calls
    async with host_with() as host:
        with failing("unknown_hook"):
            await host.agents.resume("s", tool_results={asked.id: "Yes."})
    (host := host_with("Done.")).hooks.add(prepare_step)
    async with host:
        await host.agents.resume("s", tool_results={asked.id: "Yes."})
    assert steps == [1, 2]


@pytest.mark.parametrize("piecewise", [False, True])
async def test_a_continuation_is_checked_with_the_text_before_the_cut(piecewise):
    def agent(check):
        return {"max_continuations": 1, "output_guardrails": [{"check": check, "piecewise": piecewise}]}

    cut, seen = ModelResponse(Message("assistant", ("A & the sec",)), "length"), []
    async with running(cut, "ret is 7. Bye.", agent=agent(no_secret)) as (host, _):
        with failing("guardrail_tripped"):
            await shown_until_the_end(host, seen)
        assert "7" not in str(seen)
    escaped = agent(lambda text: text.replace("&", "&amp;").replace("secret is 7", "[hidden]"))
    async with running(cut, "ret is 7. Bye.", agent=escaped) as (host, _):
        assert (await shown_until_the_end(host, seen)).text == seen[-1] == "A &amp; the sec[hidden]. Bye."
