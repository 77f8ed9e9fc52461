"""An approval is not used up by a slip: in the decision, or in the host that resumes."""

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
