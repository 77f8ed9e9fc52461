from par_host import RunContext
from support.agents import call, running


async def test_a_turn_with_a_parent_is_its_child_and_is_never_due():
    async def look() -> None:
        tips.append(await host.sessions.tip(f"s{len(tips)}", scope="ana"))

    tips = []
    async with running(call("look"), "one", call("look"), "two", tools=[look]) as (host, _):
        parent = RunContext(await host.sessions.create("owner", scope="ana"), scope="ana")
        await host.agents.invoke("a", "Go", session_id="s0", scope="ana", parent=parent)
        await (await host.agents.start("a", "Go", session_id="s1", scope="ana")).result()
    assert [(tip.header.parent, tip.wake_at is not None) for tip in tips] == [("owner", False), (None, True)]


async def test_its_approvals_name_the_parent_as_the_session_to_resume():
    async with running(call("pay")) as (host, _):
        host.tools.register(lambda: None, name="pay", approval=True)
        result = await host.agents.invoke("a", "Go", parent=RunContext(await host.sessions.create("owner")))
    assert [approval.session_id for approval in result.approvals] == ["owner"]
