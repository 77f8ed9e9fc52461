"""What a chat needs. A service promises it by having `stream_resume`, and one without passes these."""

import asyncio
from functools import partial

from par_host.testing.agents.rig import Rig, ServiceContract, promises, refused, said, same, until
from par_host.testing.scripted import ScriptedModel

CLIENT = "The promise of client tools (the turn waits durably, and takes each result once, in any host)"
BUSY = "The promise of `on_busy` (a second message is refused, or ends the running turn, as it asks)"


class ChatTests(ServiceContract):
    @promises(CLIENT)
    async def test_a_clients_result_continues_the_turn_once_and_streams(self, rig: Rig) -> None:
        async with rig.host(ScriptedModel.call("pick")) as host:
            if not hasattr(host.agents, "stream_resume"):
                return
            [asked] = (
                await host.agents.invoke("a", "go", session_id="s", client_tools=[{"name": "pick"}])
            ).client_calls
        async with rig.host("one two") as host:
            with refused("unknown_call", "a result for a call that was never made"):
                await host.agents.resume("s", tool_results={"other": "Friday"})
            async with host.agents.stream_resume("s", tool_results={asked.id: "Monday"}) as run:
                same([event.text async for event in run if event.type == "text_delta"], ["one ", "two"], "the deltas")
            same(said(rig.model.requests[-1])[-1], ("tool", "Monday"), "what the model saw last")
            with refused("call_answered", "a second result"):
                await host.agents.resume("s", tool_results={asked.id: "Friday"})

    @promises(BUSY)
    async def test_a_second_message_is_rejected_or_interrupts(self, rig: Rig) -> None:
        async with rig.host(lambda request: asyncio.Future[str](), "done") as host:
            if not hasattr(host.agents, "stream_resume"):
                return
            first = await host.agents.start("a", "go", session_id="s")
            await until(lambda: rig.model.requests)
            with refused("session_busy", 'a message with on_busy="reject"'):
                await host.agents.invoke("a", "no", session_id="s", on_busy="reject")
            await host.agents.invoke("a", "instead", session_id="s", on_busy="interrupt")
            same(said(rig.model.requests[-1]), [("user", "go"), ("user", "instead")], "what the model saw")
            with refused("cancelled", "the turn that was interrupted"):
                await first.result()

    @promises("The promise of `notify` (a notice begins one turn like an earlier one, once the latest has ended)")
    async def test_a_notice_begins_a_turn_like_the_one_that_it_is_about(self, rig: Rig) -> None:
        steps, agent = ("One.", ScriptedModel.call("pay"), "Heard."), {"instructions": "Serve {{who}}."}
        async with rig.host(*steps, agent=agent) as host:
            if not hasattr(host.agents, "notify"):
                return
            host.tools.register(lambda: None, name="pay", approval=True)
            await host.agents.invoke("a", "Go.", session_id="s", variables={"who": "Ana"}, model="mock/big")
            tip = await host.sessions.tip("s")
            notify = partial(host.agents.notify, tip.header, "News.", source="news", about=tip.seq - 1)
            await host.agents.invoke("a", "Pay.", session_id="s", variables={"who": "Ben"})
            with refused("session_busy", "a notice while a turn waits"):
                await notify(request_id="n")
            await host.agents.cancel("s")
            for _ in range(2):
                same(await notify(request_id="n"), True, "whether it was taken")
                same((await (await host.agents.attach("s")).result()).text, "Heard.", "the answer")
            *_, last = rig.model.requests
            found = last.model, last.instructions, last.messages[-1].text, last.messages[-1].source
            same(found, ("mock/big", "Serve Ana.", "News.", "news"), "the request")
            await host.conversations.rewind("s", (await host.conversations.messages("s")).items[0].id)
            same(await notify(request_id="late"), False, "whether a notice about what was rewound was taken")
            await host.sessions.delete("s")
            with refused("session_not_found", "a notice to a deleted conversation"):
                await notify(request_id="later")
        same(len(rig.model.requests), 3, "the model calls")
