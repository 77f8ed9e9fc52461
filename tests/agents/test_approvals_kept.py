"""An approval is not used up by a slip: in the decision, or in the host that resumes."""

import pytest

from par_host import ToolContext
from support.agents import call, failing, logged, running


def mailer(host, sent):
    async def mail(to: str, tool: ToolContext[str]) -> str:
        sent.append((to, tool.deps))
        return "sent"

    host.tools.register(mail, approval=True)


async def test_wrong_changed_arguments_decide_nothing_and_right_ones_stay_out_of_the_conversation():
    async with running(call("mail", to="ben"), "Done.", plugins={"pii_mask": {}}) as (host, _):
        mailer(host, sent := [])
        seen = []

        @host.hooks.add
        async def wrap_tool_call(call, call_next):
            seen.append(call.arguments["to"])
            return await call_next(call)

        (approval,) = (await host.agents.invoke("a", "go", session_id="s")).approvals
        with failing("invalid_arguments"):
            await host.approvals.decide(approval.id, approve=True, by="m", arguments={"too": "x"})
        await host.approvals.decide(approval.id, approve=True, by="m", arguments={"to": "ana@example.com"})
        await host.agents.resume("s")
        assert sent == [("ana@example.com", None)] and set(seen) == {"ben", "[REDACTED]"}
        assert "example.com" not in repr(await logged(host, "s"))


@pytest.mark.parametrize(
    ("changes", "is_sent"),
    [({"phone": "0301234567"}, True), ({"to": "ana@example.com"}, False)],
    ids=["masked for its name", "rewritten while masked"],
)
async def test_no_placeholder_runs_in_place_of_what_a_decider_wrote(changes, is_sent):
    asked, sent = {"to": "ben", "phone": ""}, []
    async with running(call("tell", **asked), "Done.", plugins={"pii_mask": {}}) as (host, model):
        host.tools.register(lambda to, phone: sent.append({"to": to, "phone": phone}), name="tell", approval=True)

        @host.hooks.add
        async def wrap_tool_call(call, call_next):
            call.arguments["to"] = call.arguments["to"].lower()
            return await call_next(call)

        (approval,) = (await host.agents.invoke("a", "go", session_id="s")).approvals
        await host.approvals.decide(approval.id, approve=True, by="m", arguments=asked | changes)
        await host.agents.resume("s")
        assert sent == [asked | changes] * is_sent and model.requests[-1].messages[-1].is_error != is_sent
        [written] = changes.values()
        assert written not in repr(await logged(host, "s"))
