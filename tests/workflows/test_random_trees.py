import pytest

from par_host import Host
from support.naive_steps import KINDS, Expected
from support.step_trees import AGENTS, World, compare, tree

SEEDS = range(50)


@pytest.mark.real
@pytest.mark.parametrize(("store", "waits"), [("memory", False), ("memory", True), ("sqlite", True)])
async def test_embedded_agrees_with_a_naive_evaluator(store, waits):
    world, composition = World(), {"agents": AGENTS, "services": {"session_storage": {"use": store}}}
    async with Host.from_dict(composition, instances={"providers.mock": world}) as host:
        world.equip(host)
        for seed in SEEDS if store == "memory" else range(60, 70):
            try:
                await compare(host, world, tree(seed), waits=waits)
            except AssertionError as error:
                error.add_note(f"The seed is {seed}.")
                raise


def test_the_trees_have_every_kind_of_step_both_succeed_and_fail():
    expected = [Expected(tree(seed)) for seed in SEEDS]
    found = {state[:2] for each in expected for state in each.steps.values()}
    assert found == {(kind, status) for kind in KINDS for status in ("completed", "failed")}
    assert 10 < sum(not each.causes for each in expected) < 45
