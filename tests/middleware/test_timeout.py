import asyncio

from par_host import TextDelta
from support.agents import cancelled, failing, running


async def stall(request):
    request.emit(TextDelta("half"))
    await asyncio.Event().wait()


async def slow(request):
    await asyncio.sleep(0.05)
    return "late"


async def test_a_stalled_attempt_is_a_retryable_timeout():
    async with running(stall, plugins={"timeout": {"seconds": 0.01}}) as (host, _):
        with failing("timeout") as caught:
            await host.agents.invoke("a", "Hi", options={"retry": False})
    assert caught.value.retryable
    assert caught.value.category == "timeout"
    assert "0.01 seconds" in caught.value.message


async def test_each_attempt_has_its_own_time_and_retrys_delay_is_outside_it():
    plugins = {"timeout": {"seconds": 0.01}, "retry": {"initial_delay": 0.03}}
    async with running(stall, stall, "third", plugins=plugins) as (host, _):
        assert (await host.agents.invoke("a", "Hi")).text == "third"


async def test_an_agent_and_a_call_adjust_it_or_switch_it_off():
    agent = {"options": {"timeout": {"seconds": 0.01}, "retry": False}}
    async with running(slow, slow, slow, agent=agent, plugins={"timeout": {}}) as (host, _):
        with failing("timeout"):
            await host.agents.invoke("a", "Hi")
        for option in False, {"seconds": 30}:
            assert (await host.agents.invoke("a", "Hi", options={"timeout": option})).text == "late"


async def test_an_outer_cancellation_passes_unchanged():
    entered = asyncio.Event()

    async def enter(request):
        entered.set()
        await stall(request)

    async with running(enter, plugins={"timeout": {}}) as (host, model):
        task = asyncio.create_task(host.agents.invoke("a", "Hi"))
        await entered.wait()
        await cancelled(task)
    model.assert_done()


async def test_a_providers_own_timeout_error_is_not_taken_for_ours():
    async with running(TimeoutError(), plugins={"timeout": {}}) as (host, _):
        with failing("provider_failed"):
            await host.agents.invoke("a", "Hi")
