import asyncio
import json
import logging

import httpx
import pytest
from par_desk.app import create_app

from par_host import ParError


@pytest.fixture
def par_overrides():
    return {"services.agents.poll_interval": 0.02}


@pytest.fixture
async def client(par_host_factory):
    app = create_app(par_host_factory())
    transport = httpx.ASGITransport(app)
    async with app.router.lifespan_context(app), httpx.AsyncClient(transport=transport, base_url="http://desk") as it:
        yield it


def user(name):
    return {"Authorization": f"Bearer demo-{name}"}


def say(client, name, text, key="k1"):
    return client.post("/conversations/c1", json={"text": text}, headers={**user(name), "Idempotency-Key": key})


def events(response):
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    blocks = [dict(line.split(": ", 1) for line in block.split("\n")) for block in response.text.split("\n\n")[:-1]]
    return [(block["event"], json.loads(block["data"])) for block in blocks]


async def ask_for_refund(client, model, name="ana"):
    model.script(model.call("refund", order="7", cents=500))
    status, result = events(await say(client, name, "Refund order 7."))[-1]
    assert status == "waiting"
    return f"/approvals/{result['approvals'][0]['id']}"


async def answer(client):
    async with asyncio.timeout(10):
        while (last := events(await client.get("/conversations/c1/stream", headers=user("ana")))[-1])[0] == "waiting":
            await asyncio.sleep(0.02)
    return last[1]["text"]


async def test_a_reply_is_streamed_and_kept(client, par_model):
    par_model.script("Hello,\n\ndata: Ana.")
    *pieces, last = events(await say(client, "ana", "Hi"))
    assert len(pieces) > 1 and "".join(text for _, text in pieces) == "Hello,\n\ndata: Ana."
    assert last == ("completed", {"text": "Hello,\n\ndata: Ana.", "approvals": []})
    messages = (await client.get("/conversations/c1", headers=user("ana"))).json()
    assert messages == [{"role": "user", "text": "Hi"}, {"role": "assistant", "text": "Hello,\n\ndata: Ana."}]


async def test_a_key_stands_for_one_turn(client, par_model):
    par_model.script("Hello.")
    assert events(await say(client, "ana", "Hi"))[-1] == events(await say(client, "ana", "Hi"))[-1]
    assert (await say(client, "ana", "Something else")).status_code == 409


async def test_an_approved_refund_is_paid(client, par_model):
    approval = await ask_for_refund(client, par_model)
    assert (await client.get("/refunds", headers=user("ana"))).json() == []
    assert (await say(client, "ana", "Well?", key="k2")).json()["code"] == "session_waiting"
    [listed] = (await client.get("/approvals", headers=user("mia"))).json()
    assert (listed["scope"], listed["arguments"]) == ("user:ana", {"order": "7", "cents": 500})

    par_model.script("It is paid.")
    assert (await client.post(approval, json={"approve": True}, headers=user("mia"))).json()["by"] == "mia"
    assert await answer(client) == "It is paid."
    assert (await client.get("/refunds", headers=user("ana"))).json() == [{"order": "7", "cents": 500}]
    assert (await client.post(approval, json={"approve": False}, headers=user("mia"))).status_code == 409


async def test_a_rejected_refund_is_explained(client, par_model):
    approval = await ask_for_refund(client, par_model)
    par_model.script("Sorry.")
    await client.post(approval, json={"approve": False, "reason": "It was worn."}, headers=user("mia"))
    assert await answer(client) == "Sorry."
    assert "It was worn." in par_model.requests[-1].messages[-1].text
    assert (await client.get("/refunds", headers=user("ana"))).json() == []


@pytest.mark.parametrize(
    ("asker", "decider", "status"), [("ana", "ana", 403), ("ana", "ben", 404), ("mia", "mia", 403)]
)
async def test_only_a_manager_decides_and_not_for_themselves(client, par_model, asker, decider, status):
    approval = await ask_for_refund(client, par_model, asker)
    assert (await client.post(approval, json={"approve": True}, headers=user(decider))).status_code == status
    assert [item["status"] for item in (await client.get("/approvals", headers=user(asker))).json()] == ["pending"]


async def test_bad_requests_get_their_status(client):
    assert (await client.get("/approvals")).status_code == 401
    assert (await say(client, "nobody", "Hi")).status_code == 401
    assert (await say(client, "ana", " ")).status_code == 400
    assert (await say(client, "ana", "Hi", key="k" * 300)).status_code == 400
    assert (await client.get("/conversations/c1", headers=user("ana"))).status_code == 404


async def test_a_failure_ends_the_stream_and_a_repeat_continues_the_turn(client, par_model, caplog):
    par_model.script(ParError("The model's server is down.", category="external_failure"), "Hello.")
    failure = {"status": 502, "code": "external_failure", "detail": "The desk failed."}
    assert events(await say(client, "ana", "Hi")) == [("failed", failure)]
    assert ("par_desk", logging.ERROR, "The model's server is down.") in caplog.record_tuples
    assert events(await say(client, "ana", "Hi"))[-1][1]["text"] == "Hello."
