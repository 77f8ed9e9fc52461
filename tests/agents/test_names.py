from par_providers.react import handoff
from support.agents import call, failing, running


async def test_a_tool_with_a_transfers_name_is_refused():
    async with running(agent={"handoffs": ["a"]}) as (host, _):
        host.tools.register(lambda: 1, name="transfer_to_a")
        with failing("duplicate_tool"):
            await host.agents.invoke("a", "Go")


async def test_a_waiting_turn_that_logged_a_transfer_under_its_old_name_goes_on(monkeypatch):
    agents = {"a": {"model": "mock/m", "tools": ["pay"], "handoffs": ["Help Desk"]}, "Help Desk": {"model": "mock/m"}}
    with monkeypatch.context() as old:
        old.setattr(handoff, "transfer_name", "transfer_to_{}".format)
        old.setattr("par_providers.react.runner.tool_name", str)
        async with running([call("pay"), call("transfer_to_Help Desk")], agents=agents) as (host, _):
            host.tools.register(lambda: "Paid.", name="pay", approval=True)
            [approval] = (await host.agents.invoke("a", "Go", session_id="s")).approvals
    async with running("Done.", agents=agents) as (host, _):
        host.tools.register(lambda: "Paid.", name="pay", approval=True)
        await host.approvals.decide(approval.id, approve=True, by="ana", resume=False)
        assert (await host.agents.resume("s")).agent == "Help Desk"
