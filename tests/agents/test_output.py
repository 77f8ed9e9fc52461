import json
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import BaseModel

from par_host import Agent, Host, ParError
from support import model_server as wire
from support.agents import call, failing, running


class City(BaseModel):
    name: str
    people: int


class Score(BaseModel):
    value: int | None
    by: str = ""


OSLO, TEXT = City(name="Oslo", people=7), '{"name": "Oslo", "people": 7}'
WRONG = '{"name": "Oslo", "people": "many"}'


async def census() -> int:
    return 7


async def test_toml_names_a_type_beside_it_and_a_call_overrides_it(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("shapes_app.py").write_text("from pydantic import BaseModel\nclass Reply(BaseModel):\n    n: int\n")
    Path("compose.toml").write_text(
        """providers.mock = { replies = ['{"n": 1}'], repeat = true }
        agents.a = { model = "mock/m", output_type = "shapes_app:Reply" }"""
    )
    async with Host.from_file("compose.toml") as host:
        assert repr((await host.agents.invoke("a", "Go")).output) == "Reply(n=1)"
        assert (await host.agents.invoke("a", "Go", output_type=dict[str, int])).output == {"n": 1}


@pytest.mark.parametrize("kind", ["json:Absent", {"type": "nonsense"}, {"$ref": "#/$defs/absent"}, 7, Host])
async def test_an_unusable_type_is_refused_before_the_model_is_asked(kind):
    async with running(agent={"output_type": kind}) as (host, model):
        assert [fault.code for fault in await host.agents.check("a")] == ["invalid_output_type"]
        with failing("invalid_output_type"):
            await host.agents.invoke("a", "Go")
    assert not model.requests


@pytest.mark.parametrize(
    ("answer", "given"), [('So: {"value": {"value": "3"}}', '{"value":3,"by":""}'), ("null", "null")]
)
async def test_a_sub_agent_gives_its_output_also_after_a_handoff(answer, given):
    async with running(call("b", input="Go"), call("transfer_to_c"), answer, "Done.") as (host, model):
        host.agents.register(Agent(name="b", model="mock/m", as_tool=True, handoffs=["c"]))
        host.agents.register(Agent(name="c", model="mock/m", output_type=Score | None))
        await host.agents.invoke("a", "Go")
    assert model.requests[-1].messages[-1].text == given


@pytest.mark.parametrize("wrong", ['{"error": "none", "tried": []}', "", "[NaN]", "[" * 5000, '{"value": ["x"]}'])
async def test_a_wrong_answer_is_sent_back(wrong):
    async with running(wrong, "[1]") as (host, model):
        assert (await host.agents.invoke("a", "Go", output_type=list[float])).output == [1]
    assert "not a valid answer" in model.requests[1].messages[-1].text


@pytest.mark.parametrize(
    ("agent", "asked"), [({}, 3), ({"output_retries": 0}, 1), ({"output_retries": 9, "max_iterations": 2}, 2)]
)
async def test_correction_is_bounded_and_a_resume_tries_again(agent, asked):
    async with running(*["Hm."] * (asked - 1), WRONG, TEXT, agent={"output_type": City, **agent}) as (host, model):
        with failing("invalid_output") as caught:
            await host.agents.invoke("a", "Go", session_id="s")
        assert (len(model.requests), caught.value.details["text"]) == (asked, WRONG)
        assert "people: Input should be a valid integer" in caught.value.details["error"]
        assert (await host.agents.resume("s")).output == OSLO
    assert "people: Input should be" in model.requests[-1].messages[-1].text


async def test_a_repeat_and_another_host_give_the_same_output():
    async with running(WRONG, TEXT, ParError("Down.")) as (host, _):
        first = await host.agents.invoke("a", "Go", request_id="r", output_type=City)
        with pytest.raises(ParError, match="Down"):
            await host.agents.invoke("a", "Go", session_id="s", output_type=City)
    async with running(WRONG, TEXT) as (host, model):
        assert await host.agents.invoke("a", "Go", request_id="r", output_type=City) == first
        assert (await host.agents.resume("s")).output == OSLO.model_dump()
        assert (await host.agents.resume("s", output_type=City)).output == first.output == OSLO
    model.assert_done()


def anthropic(block, stop):
    usage = {"input_tokens": 1, "output_tokens": 1}
    return wire.plain({"type": "message", "role": "assistant", "content": [block], "stop_reason": stop, "usage": usage})


def responses(item):
    return wire.plain({"status": "completed", "output": [item]})


WIRES = {
    "openai": (wire.completion(tool_calls=[wire.call("census")]), wire.completion(TEXT), "response_format"),
    "anthropic": (
        anthropic({"type": "tool_use", "id": "t1", "name": "census", "input": {}}, "tool_use"),
        anthropic({"type": "text", "text": TEXT}, "end_turn"),
        "output_config",
    ),
    "openai_responses": (
        responses({"type": "function_call", "call_id": "c1", "name": "census", "arguments": "{}"}),
        responses({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": TEXT}]}),
        "text",
    ),
}


@pytest.mark.parametrize("provider", WIRES)
async def test_each_wire_carries_the_schema_and_the_tools(provider):
    *replies, key = WIRES[provider]
    async with wire.ModelServer(*replies) as server:
        providers = {"p": {"use": provider, "base_url": server.url, "api_key": "test-key"}}
        async with running(tools=[census], agent={"model": "p/m"}, providers=providers) as (host, _):
            assert (await host.agents.invoke("a", "Go", output_type=City)).output == OSLO
    assert len(server.requests) == 2
    for request in server.requests:
        assert "people" in json.dumps(request.json[key])
        assert "census" in json.dumps(request.json["tools"])


@pytest.mark.real
def test_a_type_checker_knows_the_output(tmp_path):
    Path("app.py").write_text(
        "from typing import assert_type\nfrom par_host import Host, RunResult\n"
        "async def main(host: Host) -> None:\n"
        "    result = await host.agents.invoke('a', 'Go', output_type=list[int], scope='x')\n"
        "    assert_type(result, RunResult[list[int]])\n"
        "    assert_type(result.output, list[int] | None)\n"
    )
    command = [sys.executable, "-m", "mypy", str(tmp_path / "app.py")]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
