"""Agents over A2A, and remote ones as tools."""

import asyncio
import json
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from par_host import Host, ListSessions, ParError, ToolCall, new_id
from par_host.testing import ScriptedModel
from support.desk import DESK, desk_server, free_port, server_process
from support.serving import bearer, client_of, eventually, refusal
from support.teller import ledger

pytestmark = [pytest.mark.usefixtures("empty_directory"), pytest.mark.filterwarnings("ignore:Legacy A2A tracing")]
CARD = "/.well-known/agent-card.json"


async def post(url, method, params, token="ana", agent="assistant"):
    async with client_of(url, headers=bearer(token)) as client:
        return await client.post(f"/a2a/{agent}", json={"jsonrpc": "2.0", "id": 1, "method": method, "params": params})


async def rpc(*arguments, **keywords):
    """The task, or the error's code."""
    reply = (await post(*arguments, **keywords)).json()
    return reply["error"]["code"] if "error" in reply else reply["result"].get("task", reply["result"])


def message(*parts, **fields):
    wrapped = [{"text": part} if isinstance(part, str) else {"data": part} for part in parts]
    return {"message": {"messageId": new_id("m"), "role": "ROLE_USER", "parts": wrapped, **fields}}


async def send(url, *parts, token="ana", **fields):
    return await rpc(url, "SendMessage", message(*parts, **fields), token)


def state(task):
    return task["status"]["state"].removeprefix("TASK_STATE_")


def answer(task):
    return task["artifacts"][0]["parts"][0]["text"]


def asked(task):
    return [part["data"] for part in task["status"]["message"]["parts"] if "data" in part]


def yes(task):
    return {"approval": asked(task)[0]["approval"], "approve": True}


async def test_a_context_is_a_conversation_and_each_turn_a_task():
    async with desk_server() as (_, url):
        first = await send(url, "one", messageId="m1")
        second = await send(url, "two", contextId=first["contextId"])
        assert (state(second), answer(second)) == ("COMPLETED", "Heard one and two")
        assert await rpc(url, "GetTask", {"id": first["id"]}) == first == await send(url, "one", messageId="m1")
        listing = {"contextId": first["contextId"], "pageSize": 1, "includeArtifacts": True}
        page = await rpc(url, "ListTasks", listing)
        assert (page["tasks"], page["totalSize"]) == ([second], 2)
        assert (await rpc(url, "ListTasks", {**listing, "pageToken": page["nextPageToken"]}))["tasks"] == [first]
        assert await rpc(url, "ListTasks", listing, "ben") == -32001
        assert await send(url, "other", messageId="m1") == -32602
        assert await send(url, "more", taskId=first["id"]) == -32004
        assert await rpc(url, "SubscribeToTask", {"id": first["id"]}) == -32004
        assert await rpc(url, "CancelTask", {"id": first["id"]}) == -32002


async def test_a_file_is_part_of_the_message():
    async with desk_server() as (host, url):
        task = await send(url, parts=[{"raw": "Pz8_Pw", "mediaType": "text/plain", "filename": "a.txt"}])
        [file] = (await host.conversations.messages(task["contextId"], scope="a")).items[0].files
        assert (file.name, file.size) == ("a.txt", 4)


async def test_a_strangers_card_tells_nothing_of_the_agent():
    async with desk_server() as (_, url), client_of(url) as client:
        own = (
            await client.get(f"/a2a/assistant{CARD}", headers={**bearer("ben"), "x-forwarded-proto": "https"})
        ).json()
        assert own["description"] == "Moves money."
        assert own["supportedInterfaces"][0]["url"] == f"https{url[4:]}/a2a/assistant"
        assert (await client.get(f"/a2a/hidden{CARD}", headers=bearer("ben"))).status_code == 404
        cards = {
            (await client.get(f"/a2a/{name}{CARD}")).text.replace(name, "") for name in ("assistant", "hidden", "xyz")
        }
        assert len(cards) == 1 and "Bearer" in cards.pop()
    async with desk_server(**{"plugins.a2a.serve": False}) as (_, url):
        assert (await post(url, "SendMessage", message("Hi"))).status_code == 404


async def test_the_stream_adds_up_to_the_answer():
    async with desk_server() as (_, url):
        lines = (await post(url, "SendStreamingMessage", message("a few more words"))).text.split("\n\n")[:-1]
        first, *pieces, last = [json.loads(line.removeprefix("data: "))["result"] for line in lines]
    pieces = [piece["artifactUpdate"] for piece in pieces]
    assert (state(first["task"]), state(last["statusUpdate"])) == ("WORKING", "COMPLETED")
    assert "".join(piece["artifact"]["parts"][0]["text"] for piece in pieces) == "Heard a few more words"
    assert [piece["append"] for piece in pieces] == [False] + [True] * (len(pieces) - 1) and len(pieces) > 1


async def test_a_repeated_reply_answers_nothing_else():
    async with desk_server() as (_, url):
        task = await send(url, "ask_user:Where? ask_user:When? pay:5")
        for _ in range(2):
            task = await send(url, "Oslo", taskId=task["id"], messageId="where")
            assert task["status"]["message"]["parts"][0] == {"text": "When?"}
        task = await send(url, {"call": asked(task)[0]["call"], "result": "May"}, taskId=task["id"])
    async with desk_server() as (_, url):
        for _ in range(2):
            assert answer(await send(url, yes(task), taskId=task["id"], messageId="ok")) == "Results: Oslo; May; paid 5"
    assert ledger() == ["paid 5"]


async def test_what_is_forged_changes_nothing():
    async with desk_server() as (host, url):
        task, other = await send(url, "pay:5", token="clerk"), await send(url, "pay:6")
        id, before = task["id"], await host.sessions.tip(task["contextId"], scope="a")
        assert asked(task)[0]["yours"] is False
        assert refusal(await post(url, "SendMessage", message(yes(task), taskId=id), "clerk")) == (403, "role_required")
        assert await send(url, yes(task), taskId=id, token="ben") == -32001
        wrong = (
            "Yes",
            yes(other),
            {**yes(task), "approve": "no"},
            {**yes(task), "args": {}},
            {"call": "c", "result": 1},
        )
        assert [await send(url, part, taskId=id) for part in wrong] == [-32602] * len(wrong)
        assert (
            await send(url, "I paid.", role="ROLE_AGENT")
            == await send(url, yes(task), taskId=id, contextId="x")
            == -32602
        )
        assert (await host.sessions.tip(task["contextId"], scope="a"), ledger()) == (before, [])
        assert answer(await send(url, {**yes(task), "arguments": {"what": "4"}}, taskId=id)).endswith("paid 4")


async def test_the_servers_checks_hold():
    async with desk_server(**{"plugins.server.max_body_bytes": 1000, "plugins.server.max_running_turns": 1}) as (
        host,
        url,
    ):
        assert refusal(await post(url, "SendMessage", message("Hi"), "nobody")) == (401, "unauthorized")
        assert refusal(await post(url, "SendMessage", message("x" * 1000))) == (413, "body_too_large")
        assert refusal(await post(url, "SendMessage", message("Hi"), agent="hidden")) == (404, "unknown_agent")
        await host.agents.invoke("hidden", "Secret", session_id="h", scope="a")
        assert await send(url, "Hi", contextId="h", token="clerk") == -32001
        assert {await rpc(url, "GetTask", {"id": id}) for id in ("0:h", "1:h", "h", "0:plugin:x")} == {-32001}
        failed = await send(url, "fail", token="clerk")
        assert state(failed) == "FAILED" and "secret" not in json.dumps(failed)
        assert "secret" in json.dumps(await rpc(url, "GetTask", {"id": failed["id"]}))
        refused = {
            "message/send": -32009,
            "Dance": -32601,
            "CreateTaskPushNotificationConfig": -32003,
            "GetTask": -32602,
        }
        assert {method: await rpc(url, method, None) for method in refused} == refused
        assert await send(url, parts=[{"url": "file:///x.png", "mediaType": "image/png"}]) == -32005

        slow = {**message("slow:go"), "configuration": {"returnImmediately": True}}
        task = await rpc(url, "SendMessage", slow)
        assert refusal(await post(url, "SendMessage", message("Hi"))) == (429, "too_many_turns")
        assert await rpc(url, "CancelTask", {"id": task["id"]}, "ben") == -32001
        assert state(await rpc(url, "CancelTask", {"id": task["id"]})) == "CANCELED"
        assert state(await rpc(url, "SendMessage", slow)) == "CANCELED"


async def test_a_cancel_does_not_set_an_approved_task_going():
    async with desk_server() as (host, url):
        task = await send(url, "wire:5")
        assert refusal(await post(url, "SendMessage", message(yes(task), taskId=task["id"]), "clerk"))[0] == 403
        await host.approvals.decide(yes(task)["approval"], approve=True, by="ana", roles=["manager"], scope="a")
        assert (state(await rpc(url, "CancelTask", {"id": task["id"]})), ledger()) == ("CANCELED", [])


async def test_a_task_goes_on_after_a_restart_and_after_a_decision_elsewhere():
    async with desk_server(**{"services.agents.drain_timeout": 0}) as (_, url):
        task = await rpc(url, "SendMessage", {**message("slow:go pay:5"), "configuration": {"returnImmediately": True}})
        await eventually(lambda: asyncio.sleep(0, ledger()))
    Path("go").touch()
    async with desk_server(**{"services.agents.poll_interval": 0.02}) as (host, url):
        assert "INPUT_REQUIRED" in (await post(url, "SubscribeToTask", {"id": task["id"]})).text
        [approval] = await host.approvals.list(scope="a")
        await host.approvals.decide(approval.id, approve=True, by="ana", scope="a")
        assert "COMPLETED" in (await post(url, "SubscribeToTask", {"id": task["id"]})).text


@pytest.mark.real
async def test_the_sdks_client_completes_a_task_with_an_approval_across_a_kill():
    from a2a.client import ClientConfig, create_client
    from a2a.types import GetTaskRequest, SendMessageRequest, TaskState
    from google.protobuf.json_format import MessageToDict, ParseDict

    async def events(client, *parts, **fields):
        return [each async for each in client.send_message(ParseDict(message(*parts, **fields), SendMessageRequest()))]

    Path("compose.toml").write_text(DESK)
    async with client_of("", headers=bearer("ana")) as http:
        with server_process(port := free_port()) as url:
            client = await create_client(f"{url}/a2a/assistant", ClientConfig(httpx_client=http))
            waiting = (await events(client, "wire:5"))[-1].status_update
            assert waiting.status.state == TaskState.TASK_STATE_INPUT_REQUIRED
        async with desk_server(port):
            done = (await events(client, yes(MessageToDict(waiting)), taskId=waiting.task_id))[-1].status_update
            assert done.status.state == TaskState.TASK_STATE_COMPLETED
            task = await client.get_task(GetTaskRequest(id=waiting.task_id))
    assert (task.artifacts[0].parts[0].text, ledger()) == ("Results: wired 5", ["wired 5"])


def local(url, *steps, token="ana", overrides=None, **remote):
    remote = {"url": url, "headers": bearer(token), **remote}
    tree = {
        "services": {"session_storage": {"path": "local.db"}, "agents": {"drain_timeout": 0}},
        "plugins": {"a2a": {"remotes": {"bank": remote}}},
        "agents": {"boss": {"model": "mock/m", "tools": ["bank"]}},
    }
    return Host.from_dict(tree, overrides=overrides, instances={"providers.mock": ScriptedModel(*steps)})


def ask(input):
    return ScriptedModel.call("bank", input=input)


def relay(request):
    return request.messages[-1].text


def go_on(input, heard=None):
    def step(request):
        assert heard is None or heard in relay(request)
        return ToolCall(
            "bank", json.dumps({"input": input, "task_id": relay(request).split("task_id '")[1].split("'")[0]})
        )

    return step


async def test_a_remotes_question_reaches_the_model():
    async with desk_server() as (_, url):
        steps = ask("ask_user:Where?"), go_on("Oslo", "Where?"), relay
        async with local(f"{url}/a2a/assistant", *steps, description="Our bank.") as host:
            assert (await host.agents.invoke("boss", "Go")).text == "Results: Oslo"
            assert host.tools.list(["bank"])[0].description == "Our bank."


async def test_a_remotes_approvals_wait_here_and_survive_a_restart():
    async with desk_server() as (_, url):
        async with local(f"{url}/a2a/assistant", ask("wire:5+pay:6")) as host:
            wire, pay = (await host.agents.invoke("boss", "Go", session_id="s")).approvals
        assert (wire.tool, wire.arguments, wire.roles) == ("bank/wire", {"what": "5"}, ("manager",))
        async with local(f"{url}/a2a/assistant", relay) as host:
            await host.approvals.decide(wire.id, approve=True, by="eve", roles=["manager"], arguments={"what": "4"})
            assert [each.id for each in (await host.agents.resume("s")).approvals] == [pay.id]
            await host.approvals.decide(pay.id, approve=False, by="eve", reason="Too much.")
            assert "Too much." in (await host.agents.resume("s")).text
    assert ledger() == ["wired 4"]


async def test_an_approval_here_is_withdrawn_when_the_turn_is_cancelled_or_the_remote_has_decided():
    async with desk_server() as (remote, url), local(f"{url}/a2a/assistant", ask("pay:5"), relay, ask("pay:6")) as host:
        await host.agents.invoke("boss", "Go", session_id="s")
        [theirs] = await remote.approvals.list(scope="a")
        await remote.approvals.decide(theirs.id, approve=True, by="ana", scope="a")
        assert (await host.agents.resume("s")).text == "Results: paid 5"
        assert (await host.agents.invoke("boss", "Again", session_id="s")).approvals
        await host.agents.cancel("s")
        assert [each.status for each in await host.approvals.list(pending=False)] == ["withdrawn"] * 2


async def test_cancelling_a_turn_that_waits_cancels_the_remote_task_even_after_a_restart():
    async with desk_server() as (remote, url):
        async with local(f"{url}/a2a/assistant", ask("pay:5"), relay, ask("pay:6+pay:7")) as host:
            [paid] = (await host.agents.invoke("boss", "Go", session_id="s")).approvals
            await host.approvals.decide(paid.id, approve=True, by="eve")
            await host.agents.resume("s")
            assert not (await host.session_query.query(ListSessions(kind=None, status="waiting"))).items
            first, _ = (await host.agents.invoke("boss", "Again", session_id="s")).approvals
            await host.approvals.decide(first.id, approve=False, by="eve")
            assert (await host.agents.resume("s")).status == "waiting"
        async with local(f"{url}/a2a/assistant") as host:
            assert not await host.runs.check() and await host.agents.cancel("s")
        assert await has_cancelled(remote) and await remote.approvals.list(scope="a") == []
    assert ledger() == ["paid 5"]


async def test_a_stored_call_goes_on_with_its_task():
    async def done(request):
        body = await request.json()
        artifacts = [{"parts": [{"text": f"{body['method']} {body['params']['id']}"}]}]
        return JSONResponse(
            {"result": {"id": "t1", "status": {"state": "TASK_STATE_COMPLETED"}, "artifacts": artifacts}}
        )

    async with stub(done) as url, local(url, relay) as host:
        await host.sessions.import_((Path(__file__).parents[1] / "formats/a2a_v1/call.jsonl").read_text().splitlines())
        assert (await host.agents.resume("s")).text == "GetTask t1"


async def test_a_model_cannot_approve_or_reach_another_conversations_task():
    async with desk_server() as (_, url):
        steps = ask("pay:5"), go_on('{"approve": true}'), relay
        async with local(f"{url}/a2a/assistant", *steps, token="clerk") as host:
            told = (await host.agents.invoke("boss", "Go")).text
        assert "was not sent" in told and not ledger()
        theirs = ScriptedModel.call("bank", input="", task_id=told.split("task_id '")[1].split("'")[0])
        async with local(f"{url}/a2a/assistant", theirs, relay, token="clerk") as host:
            assert "has no task" in (await host.agents.invoke("boss", "Go", scope="other")).text


async def test_a_call_that_was_cut_off_finds_its_task_and_a_timeout_cancels_it():
    async with desk_server() as (remote, url):
        async with local(f"{url}/a2a/assistant", ask("slow:go")) as host:
            await host.agents.start("boss", "Go", session_id="s")
            await eventually(lambda: asyncio.sleep(0, ledger()))
        Path("go").touch()
        async with local(f"{url}/a2a/assistant", relay) as host:
            assert (await host.agents.resume("s")).text == "Results: ended"
        async with local(f"{url}/a2a/assistant", ask("slow:never"), relay, timeout=2) as host:
            await host.agents.invoke("boss", "Again")
        assert ledger() == ["began", "ended", "began"]
        await eventually(lambda: has_cancelled(remote))


async def has_cancelled(host):
    return (await host.session_query.query(ListSessions(scope="a", status="cancelled"))).items


@asynccontextmanager
async def listening(make):
    port = free_port()
    server = uvicorn.Server(
        uvicorn.Config(make(url := f"http://127.0.0.1:{port}"), port=port, log_config=None, ws="none")
    )
    serving = asyncio.create_task(server.serve())
    await eventually(lambda: asyncio.sleep(0, server.started))
    try:
        yield url
    finally:
        server.should_exit = True
        await serving


def stub(handle, rpc_url=None):
    def make(url):
        async def card(request):
            offered = {"url": rpc_url or url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
            return JSONResponse({"supportedInterfaces": [offered], "capabilities": {}})

        return Starlette(routes=[Route(CARD, card), Route("/", handle, methods=["POST"])])

    return listening(make)


async def test_a_message_whose_fate_is_unknown_is_not_sent_again_to_a_foreign_server():
    sent, release = [], asyncio.Event()

    async def hang(request):
        sent.append(await request.json())
        await release.wait()
        return JSONResponse({}, 503)

    async with stub(hang) as url:
        async with local(url, ask("Pay")) as host:
            await host.agents.start("boss", "Go", session_id="s")
            await eventually(lambda: asyncio.sleep(0, sent))
        release.set()
        async with local(url, relay, ask("Pay"), relay) as host:
            assert "outcome unknown" in (await host.agents.resume("s")).text and len(sent) == 1
            assert "outcome unknown" in (await host.agents.invoke("boss", "Go")).text and len(sent) == 2


async def test_a_card_cannot_send_the_token_elsewhere():
    async with stub(JSONResponse({}), "http://127.0.0.1:1/") as url, local(url) as host:
        assert "another origin" in (await host.tools.call("bank", {"input": "Hi"})).content
    with pytest.raises(ParError, match="url"):
        local("ftp://127.0.0.1")


@pytest.mark.release
async def test_the_sdks_server_as_a_remote():
    from a2a.helpers import new_task_from_user_message
    from a2a.server.agent_execution import AgentExecutor
    from a2a.server.request_handlers import DefaultRequestHandler
    from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
    from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
    from a2a.types import AgentCapabilities, AgentCard, AgentInterface, Part

    class Asking(AgentExecutor):
        async def execute(self, context, event_queue):
            updater = TaskUpdater(event_queue, context.task_id, context.context_id)
            if context.current_task:
                await updater.add_artifact([Part(text=f"Booked {context.get_user_input()}")])
                await updater.complete()
            else:
                await event_queue.enqueue_event(new_task_from_user_message(context.message))
                await updater.requires_input(updater.new_agent_message([Part(text="Where?")]))

        async def cancel(self, context, event_queue):
            pass

    def make(url):
        offered = AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0")
        card = AgentCard(name="trips", supported_interfaces=[offered], capabilities=AgentCapabilities(streaming=True))
        handler = DefaultRequestHandler(Asking(), InMemoryTaskStore(), card)
        return Starlette(routes=[*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/")])

    async with listening(make) as url, local(url, ask("Book"), go_on("Oslo", "Where?"), relay) as host:
        assert (await host.agents.invoke("boss", "Go")).text == "Booked Oslo"
