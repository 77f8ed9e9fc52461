"""What a chat front end needs of /api, on two servers that share a store."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from par_host import Agent, GuardrailError, Message, ModelResponse, TextDelta, ToolContext
from par_host.testing import ScriptedModel
from par_host.testing.agents.rig import steering, until
from support.serving import TOKENS, bearer, frames, refusal, served
from support.teller import ledger

pytestmark = pytest.mark.usefixtures("empty_directory")
PICK = {"name": "pick"}


class Halting(ScriptedModel):
    """It stops in the middle of an answer, where it logs something, until `go` is set."""

    def __init__(self, *replies):
        super().__init__(*replies)
        self.halted, self.go = asyncio.Event(), asyncio.Event()

    async def complete(self, request):
        if (response := await super().complete(request)).message.text or response.message.tool_calls:
            return response
        request.emit(TextDelta("One "))
        request.run.session.append("session/title", {"title": "Counting"})
        request.emit(TextDelta("two "))
        self.halted.set()
        await self.go.wait()
        request.emit(TextDelta("three"))
        return ModelResponse(Message("assistant", ("One two three",)), "stop")


@asynccontextmanager
async def server(model, more=(), **config):
    overrides = {"agents.assistant.model": "mock/m", "services.session_storage.use": "sqlite", **dict(more)}
    overrides |= {"services.agents.drain_timeout": 0.01, "services.agents.poll_interval": 0.02}
    async with served(instances={"providers.mock": model}, overrides=overrides, tokens=TOKENS, **config) as both:
        yield both


def run(client, input="Go", **more):
    return client.post("/api/runs", json={"agent": "assistant", "input": input, "session_id": "s", **more})


def resume(client, **body):
    return client.post("/api/sessions/s/resume", json=body)


async def read(client, when="", then=None, **options):
    """The stream's frames. Once it has shown `when`, `then` is called, or without that the client leaves."""
    text = ""
    async with client.stream("GET", "/api/sessions/s/stream", **options) as reply:
        async for chunk in reply.aiter_text():
            text += chunk
            if when and when in text and text.endswith("\n\n"):
                if then is None:
                    break
                when = then()
    return frames(text)


def deltas(seen):
    return "".join(data["text"] for _, _, data in seen if data.get("type") == "text_delta")


@pytest.mark.parametrize("how", ["decision", "resume", "awaited resume", "result"])
async def test_a_continued_turn_streams_whole_to_a_client_that_changes_servers(how):
    model = Halting(ScriptedModel.call("pick") if how == "result" else ScriptedModel.call("pay", what="5"), "")
    async with server(model) as (_, one), server(model) as (_, other):
        waiting = (await run(one, client_tools=[PICK])).json()
        cursor = (await read(one))[-1][2]["cursor"]
        for approval in waiting["approvals"]:
            await one.post(
                f"/api/approvals/{approval['id']}/decide", json={"approve": True, "resume": how == "decision"}
            )
        results = {call["id"]: "Monday" for call in waiting["client_calls"]}
        going = how != "decision" and asyncio.ensure_future(resume(one, tool_results=results, wait="awaited" in how))
        await model.halted.wait()
        assert model.requests[-1].stream
        first = await read(one, "two ", params={"cursor": cursor})
        assert deltas(first) == "One two "
        last = {"last-event-id": str(max(id for _, id, _ in first if id))}
        for client, when, then in (one, "two ", None), (other, "two ", model.go.set):
            again = await read(client, when, then, headers=last)
            assert deltas(again[[data.get("type") for _, _, data in again].index("step_started") :]).startswith(
                "One two "
            )
        assert deltas(again) == again[-1][2]["result"]["text"] == "One two three"
        assert not going or (await going).is_success


@pytest.mark.real
async def test_a_takeover_withdraws_the_lost_text_and_streams_the_answer_anew():
    dying, taking = Halting(""), Halting("")
    taking.go.set()
    async with server(taking, {"worker": True}) as (_, other):
        shown = asyncio.Event()
        async with server(dying) as (_, one):
            await run(one, wait=False)
            reading = asyncio.create_task(read(other, "two ", shown.set))
            await shown.wait()
        seen = await reading
    reset = [data.get("type") for _, _, data in seen].index("attempt_reset")
    assert (deltas(seen[:reset]), deltas(seen[reset:])) == ("One two ", "One two three")


async def test_a_clients_calls_are_answered_once_on_any_server():
    model = ScriptedModel(
        [ScriptedModel.call("pick", n=1), ScriptedModel.call("pick", n=2), ScriptedModel.call("pay", what="5")], "Done"
    )
    async with server(model) as (_, one), server(model) as (_, other):
        one.headers.update(bearer("clerk"))
        await run(one, client_tools=[PICK], wait=False)
        waiting = (await read(one))[-1][2]["result"]
        first, second = (call["id"] for call in waiting["client_calls"])
        assert [call["arguments"] for call in waiting["client_calls"]] == [{"n": 1}, {"n": 2}]
        [approval] = waiting["approvals"]
        own = next(data for _, _, data in await read(one) if data["type"] == "assistant/message")
        own = own["data"]["tool_calls"][-1]["id"]
        for wait in True, False:
            forged = {first: "x", own: "paid"}
            assert refusal(await resume(one, tool_results=forged, wait=wait)) == (400, "unknown_call")
        assert (await resume(one, tool_results={first: "x"}, tool_errors={first: "y"})).status_code == 400
        theirs = await one.post("/api/sessions/s/resume", json={"tool_results": {first: "x"}}, headers=bearer("ben"))
        assert refusal(theirs) == (404, "session_not_found")

        replies = await asyncio.gather(*[resume(each, tool_results={first: {"day": 4}}) for each in (one, other)])
        assert sorted(reply.status_code for reply in replies) == [200, 409]
        await other.post(f"/api/approvals/{approval['id']}/decide", json={"approve": True, "resume": False})
        assert (await resume(one, tool_errors={second: "Closed"})).json()["text"] == "Done"
        results = [(each.text, each.is_error) for each in model.requests[-1].messages if each.role == "tool"]
        assert results == [('{"day":4}', False), ("Closed", True), ("paid 5", False)] and ledger() == ["paid 5"]


async def test_client_tools_that_are_refused():
    async with server(ScriptedModel()) as (host, client):
        host.agents.register(Agent(name="closed", model="mock/m", allow_client_tools=False))
        assert refusal(await run(client, agent="closed", client_tools=[PICK])) == (403, "client_tools_not_allowed")
        assert refusal(await run(client, client_tools=[{"name": "pay"}])) == (400, "client_tool_conflict")
        assert refusal(await run(client, client_tools=[{"name": "a b"}])) == (400, "invalid_client_tools")
        assert refusal(await run(client, on_busy="queue")) == (400, "invalid_request")
        assert (await client.get("/api/sessions")).json()["items"] == []


async def test_a_user_reads_a_guardrails_refusal_and_a_validators_text_in_the_stream():
    def no_secrets(text):
        if "secret" in text:
            raise GuardrailError("Not that.")

    async with server(ScriptedModel("a secret", "quiet")) as (host, client):
        host.agents.register(
            Agent(
                name="guarded",
                model="mock/m",
                output_guardrails=[no_secrets],
                output_validator=lambda text: text.upper(),
            )
        )
        client.headers.update(bearer("clerk"))
        await run(client, agent="guarded", wait=False)
        seen = await read(client)
        assert seen[-1][2]["error"]["message"] == seen[-2][2]["data"]["error"]["message"] == "Not that."
        assert "secret" not in str(seen)
        await run(client, agent="guarded", wait=False)
        assert (await read(client))[-2][2]["data"]["text"] == "QUIET"


async def test_a_clients_turn_gets_the_registered_deps():
    async def whose(tool: ToolContext[str]) -> str:
        return tool.deps

    async with server(ScriptedModel(ScriptedModel.call("whose"))) as (host, client):
        host.tools.register(whose)
        host.agents.register(Agent(name="own", model="mock/m", tools=["whose"], stop_at_tools=["whose"]))
        host.agents.register_deps("own", lambda run: f"keys of {run.scope}")
        assert (await run(client, agent="own")).json()["text"] == "keys of a"


async def test_a_second_message_on_another_server():
    model = Halting("", "", "Steered")
    async with server(model) as (host, one), server(model) as (_, other):
        await run(one, wait=False)
        await model.halted.wait()
        assert refusal(await run(other, "No", on_busy="reject")) == (409, "session_busy")
        assert (await run(other, "Instead", on_busy="interrupt", wait=False)).status_code == 202
        await until(lambda: len(model.requests) == 2)
        async with steering(host):
            third = asyncio.ensure_future(run(other, "Also", on_busy="steer"))
        model.go.set()
        assert (await third).json()["text"] == "Steered"
        assert [each.text for each in model.requests[-1].messages] == [
            "Go",
            "One two ",
            "Instead",
            "One two three",
            "Also",
        ]


async def test_staff_cannot_steer_a_hidden_agent():
    model = Halting("")
    async with server(model, {"agents.hidden.model": "mock/m"}, agents=["assistant"]) as (host, client):
        await host.agents.start("hidden", "Go", session_id="s", scope="a")
        assert refusal(await run(client, on_busy="steer")) == (403, "not_exposed")
        model.go.set()
