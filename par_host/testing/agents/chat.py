"""What a chat needs. A service promises it by having `stream_resume`, and one without passes these."""

import asyncio
from functools import partial

from par_host import ToolResult, Turn
from par_host.testing.agents.rig import Rig, ServiceContract, Work, promises, refused, said, same, steering, until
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

    @promises(CLIENT)
    async def test_a_turn_waits_for_every_result_and_a_repeat_says_so(self, rig: Rig) -> None:
        steps = [ScriptedModel.call("pick", n=1), ScriptedModel.call("pick", n=2)], "Done."
        pick = {"name": "pick", "description": "Pick.", "parameters": {"type": "object", "required": ["n"]}}
        async with rig.host(*steps, tools=[Work().add], agent={"client_tools": [pick]}) as host:
            if not hasattr(host.agents, "start_resume"):
                return
            with refused("client_tool_conflict", "a client's tool with the name of the host's"):
                await host.agents.invoke("a", "go", client_tools=[{"name": "add"}])
            waiting, again = [await host.agents.invoke("a", "go", session_id="s", request_id="r") for _ in range(2)]
            one, two = waiting.client_calls
            same((again, waiting.status, one.name, one.arguments), (waiting, "waiting", "pick", {"n": 1}), "the wait")
            same([*(await host.agents.resume("s", tool_results={two.id: [2]})).client_calls], [one], "what is left")
            run = await host.agents.start_resume("s", tool_results={one.id: ToolResult("No.", True)})
            same((await run.result()).text, "Done.", "the answer")
        last = rig.model.requests[-1]
        same([(it.text, it.is_error) for it in last.messages[2:]], [("No.", True), ("[2]", False)], "the results")
        same({key: getattr(last.tools[1], key) for key in pick}, pick, "the tool on offer")

    @promises(BUSY)
    async def test_a_steer_joins_the_turn_once_and_a_refused_message_ends_nothing(self, rig: Rig) -> None:
        def prepare_turn(turn: Turn) -> None:
            turn.input = ["Masked." if part == "My secret" else part for part in turn.input]

        work, agent = Work(), {"input_guardrails": [lambda text, run: run.agent == "a" and "secret" not in text]}
        start = partial(rig.host, tools=[work.wait], agent=agent, hooks=[prepare_turn])
        async with start() as other, start() as host:
            if not hasattr(host.agents, "check_input"):
                return
            for id, sender in [("here", host), ("there", other)][: 1 + host.signals.available]:
                work.waits = 0
                work.opened.clear()
                rig.model.script(ScriptedModel.call("wait"), "Both.")
                first = await host.agents.start("a", "First", session_id=id)
                await until(lambda: work.waits)
                await sender.agents.check_input("a", "My secret")
                with refused("guardrail_tripped", "an interruption with a secret"):
                    await sender.agents.invoke("a", "A secret", session_id=id, on_busy="interrupt")
                steer = partial(sender.agents.invoke, "a", session_id=id, request_id="r", on_busy="steer")
                async with steering(sender):
                    second = asyncio.create_task(steer("Second"))
                work.opened.set()
                same(
                    [(await it).text for it in (first.result(), second, steer("Second"))], ["Both."] * 3, "the answers"
                )
                with refused("request_conflict", "other input under its request id"):
                    await steer("Third")
                same(said(rig.model.requests[-1])[-2:], [("tool", "through"), ("user", "Second")], "what the model saw")

    @promises(BUSY)
    async def test_a_second_message_is_rejected_or_interrupts(self, rig: Rig) -> None:
        async with rig.hasty(lambda request: asyncio.Future[str](), "done") as host:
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
            await host.agents.invoke("a", "Go.", session_id="s", variables={"who": "Ana"}, model="mock/big", deps="db")
            tip = await host.sessions.tip("s")
            notify = partial(host.agents.notify, tip.header, "News.", source="news", about=tip.seq - 1)
            with refused("deps_required", "a notice without the deps"):
                await notify(request_id="n")
            host.agents.register_deps("a", lambda run: "made")
            await host.agents.invoke("a", "Pay.", session_id="s", variables={"who": "Ben"})
            with refused("session_busy", "a notice while a turn waits"):
                await notify(request_id="n")
            await host.agents.cancel("s")
            for _ in range(2):
                same(await notify(request_id="n"), True, "whether it was taken")
                same((await (await host.agents.attach("s")).result()).text, "Heard.", "the answer")
            *_, last = rig.model.requests
            found = last.model, last.instructions, last.messages[-1].text, last.messages[-1].source, last.run.deps
            same(found, ("mock/big", "Serve Ana.", "News.", "news", "made"), "the request")
            await host.conversations.rewind("s", (await host.conversations.messages("s")).items[0].id)
            same(await notify(request_id="late"), False, "whether a notice about what was rewound was taken")
            await host.sessions.delete("s")
            with refused("session_not_found", "a notice to a deleted conversation"):
                await notify(request_id="later")
        same(len(rig.model.requests), 3, "the model calls")
