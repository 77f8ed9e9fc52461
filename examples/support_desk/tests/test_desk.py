from contextlib import AsyncExitStack

import httpx
import pytest
from par_desk.client import Chat, Refused
from par_desk.payments import Payments

from par_host import Message, ModelResponse, ServerService, Usage


@pytest.fixture
def par_overrides():
    return {"plugins.budget.prices": {"openai/gpt-6-luna": {"input": 1, "output": 1}}}


@pytest.fixture
def shown():
    return []


@pytest.fixture
async def chats(par_host, shown):
    """Each user's view of the conversation `c1`."""
    async with par_host.get(ServerService).listen(port=0) as url, AsyncExitStack() as stack:

        async def chat(name):
            http = httpx.AsyncClient(base_url=url, headers={"Authorization": f"Bearer demo-{name}"}, verify=False)
            return Chat(await stack.enter_async_context(http), "c1", shown.append)

        yield {name: await chat(name) for name in ("ana", "mia", "ben", "max")}


def refunds(chat):
    return chat.call("GET", "plugins/desk/refunds")


async def ask_for_refund(chat, model, *files):
    model.script(model.call("refund", order="7", cents=500))
    [approval] = (await chat.say("Refund this.", *files))["approvals"]
    return approval["id"]


async def test_a_receipt_is_refunded_once_the_manager_approves(chats, par_model, shown, tmp_path):
    (receipt := tmp_path / "receipt.txt").write_text("Order 7, 500 cents")
    approval = await ask_for_refund(chats["ana"], par_model, receipt)
    assert "Order 7, 500 cents" in par_model.requests[0].messages[0].text
    assert [file["name"] for file in (await chats["ana"].messages())[0]["files"]] == ["receipt.txt"]
    assert await refunds(chats["ana"]) == []

    par_model.script("It is paid.")
    assert (await chats["mia"].decide(approval, approve=True))["text"] == shown[-1] == "It is paid."
    assert "It is " in shown
    assert (await refunds(chats["ana"]), await refunds(chats["ben"])) == ([{"order": "7", "cents": 500}], [])


async def test_only_the_shops_manager_decides(chats, par_model):
    approval = await ask_for_refund(chats["ana"], par_model)
    for name, code in ("ana", "role_required"), ("max", "approval_not_found"):
        with pytest.raises(Refused, match=code):
            await chats[name].decide(approval, approve=True)
    par_model.script("Sorry.")
    await chats["mia"].decide(approval, approve=False, reason="It was worn.")
    assert "It was worn." in par_model.requests[-1].messages[-1].text and await refunds(chats["ana"]) == []


async def test_each_shop_has_its_own_conversation_and_regenerates_it(chats, par_model):
    par_model.script("Hello, Ana.", "Hello, Ben.", "Good day, Ana.")
    for name in "ana", "ben", "ana":  # The same key again runs nothing.
        await chats[name].say("Hi", key="k1")
    await chats["ana"].regenerate()
    assert [message["text"] for message in await chats["ana"].messages()] == ["Hi", "Good day, Ana."]
    assert [message["text"] for message in await chats["ben"].messages()] == ["Hi", "Hello, Ben."]


async def test_a_shop_that_has_spent_its_cap_is_refused_and_the_other_is_not(chats, par_model):
    par_model.script(ModelResponse(Message("assistant", ("That was dear.",)), "stop", Usage(5_000_000, 1)), "Hello.")
    await chats["ana"].say("Hi")
    with pytest.raises(Refused, match="budget_exceeded"):
        await chats["mia"].say("More")
    assert (await chats["ben"].say("Hi"))["text"] == "Hello."


def test_a_refund_is_paid_once_wherever_the_server_dies(par_crashes, par_model):
    async def scenario(host):
        result = await host.agents.invoke("support", "Refund this.", session_id="c1", request_id="k1", scope="acme")
        for approval in result.approvals:
            await host.approvals.decide(approval.id, approve=True, by="mia", roles=["manager"], scope="acme")
            result = await host.agents.resume("c1", scope="acme")
        assert result.text == "It is paid."

    async def check(host):
        [ledger] = [mount.config.ledger for mount in host.mounts if mount.name == "desk"]
        assert await Payments(ledger, "acme").refunds() == [{"order": "7", "cents": 500}]

    par_model.script(par_model.call("refund", order="7", cents=500), "It is paid.")
    par_crashes(scenario, check)
