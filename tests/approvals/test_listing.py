"""Listing one session's approvals among many."""

import pytest

from par_host import ALL_SCOPES, Host, RunContext
from par_providers.queries.indexed import Indexed


@pytest.fixture
async def host():
    async with Host.from_dict({"services": {"session_storage": {"use": "memory"}}}) as host:
        host.tools.register(lambda: "", name="pay", approval=True)
        yield host


async def ask(host, session, parent=None):
    [approval] = (await host.tools.call("pay", run=RunContext(session, parent=parent))).waiting_for
    return approval.id


async def crowd(host, size):
    async with host.sessions.exclusive("crowd", create=True) as session:
        for _ in range(size):
            await ask(host, session)


@pytest.fixture
def fetched(monkeypatch):
    """Each query that was made, and each row that it gave."""
    found, query = [], Indexed.query

    async def counted(self, request):
        page = await query(self, request)
        found.extend([request, *page.items])
        return page

    monkeypatch.setattr(Indexed, "query", counted)
    return found


async def test_it_finds_what_the_scopes_list_has_and_costs_no_more_in_a_larger_scope(host, fetched):
    create = host.sessions.create
    top = RunContext(await create("s"))
    child = RunContext(await create(parent=top.session), parent=top)
    step = await create(kind="step", parent=await create("run", kind="workflow", parent=top.session))
    own = [
        await ask(host, top.session),
        await ask(host, child.session, top),
        await ask(host, await create(parent=child.session), child),
        await ask(host, stranger := await create("stranger"), child),
    ]
    for session in stranger, step, await host.sessions.fork("s"), await create("s", scope="other"):
        await ask(host, session)
    await host.approvals.decide(own[1], approve=True, by="ana")
    costs = []
    for size in 40, 80:
        await crowd(host, size)
        for scope, pending in ("default", True), ("default", False), (ALL_SCOPES, True):
            everyones = await host.approvals.list(scope=scope, pending=pending)
            for id in "s", "run", "stranger", child.session.id, "nobody", "":
                found = await host.approvals.list(scope=scope, session_id=id, pending=pending)
                assert found == [each for each in everyones if each.session_id == id]
        fetched.clear()
        assert {each.id for each in await host.approvals.list(session_id="s", pending=False)} == {*own}
        costs.append(len(fetched))
    assert costs[0] == costs[1]


async def test_a_run_of_many_steps_is_not_walked_if_its_scope_has_few_approvals(host, fetched):
    run, costs = await host.sessions.create("run", kind="workflow"), []
    id = await ask(host, await host.sessions.create(kind="step", parent=run))
    for _ in range(2):
        for _ in range(120):
            await host.sessions.close(await host.sessions.create(kind="step", parent=run))
        fetched.clear()
        assert [each.id for each in await host.approvals.list(session_id="run")] == [id]
        costs.append(len(fetched))
    assert costs[0] == costs[1]
