import asyncio
import inspect
import signal
import threading

import pytest

from par_host import BlockingHost, ParError, TextDelta, TurnEnded, plugin
from par_host.testing import ScriptedModel


def blocking(*steps, **tree):
    tree = {"services": {"session_storage": {"use": "memory"}}, "agents": {"a": {"model": "mock/m"}}, **tree}
    return BlockingHost.from_dict(tree, instances={"providers.mock": ScriptedModel(*steps)})


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert "par-host" not in [thread.name for thread in threading.enumerate()]


def test_calls_streams_and_errors():
    with blocking("One.", "Two words.", ParError("No.", code="nope")) as host:
        with host.events.listen(TurnEnded) as ends:
            assert host.agents.invoke("a", "Go").text == "One."
            assert next(ends).status == "completed"
        with host.agents.stream("a", "Go") as run:
            assert [event.text for event in run if isinstance(event, TextDelta)] == ["Two ", "words."]
            assert run.result().session_id == run.session_id
        with pytest.raises(ParError, match="No"):
            host.get("agents").invoke("a", "Go")
        assert not hasattr(host, "agnets") and not hasattr(host.agents, "invok")
        agents = host.agents
    for late in (lambda: host.agents, lambda: agents.invoke("a", "Go")):
        with pytest.raises(ParError, match="not running"):
            late()


def test_sessions_are_live_objects_that_can_be_passed_back():
    with blocking() as host:
        with host.sessions.exclusive("s", create=True) as session:
            session.append("user/message", {"content": "Hi"}, "append")
            host.sessions.flush(session)
            assert [open.event_at(0).data for open in host.sessions.list()] == [{"content": "Hi"}]
        assert len(list(host.sessions.export("s"))) == 2
        host.erase("default")
        with pytest.raises(ParError) as missing, host.sessions.exclusive("s"):
            pass
        assert missing.value.code == "session_not_found"


async def test_it_works_where_a_loop_is_running(tmp_path):
    (tmp_path / "c.toml").write_text("[plugins.basic_tools]\n")
    with BlockingHost.from_file(tmp_path / "c.toml") as host:
        assert host.tools.call("calculator", {"expression": "6 * 7"}).content == "42"


def test_its_own_loop_is_refused_and_a_tools_thread_is_not():
    with blocking("One.") as host:

        @host.tools.register
        async def on_loop() -> str:
            """Ask."""
            return host.agents.invoke("a", "Go").text

        @host.tools.register(name="in_thread")
        def ask() -> str:
            """Ask."""
            return host.agents.invoke("a", "Go").text

        assert inspect.iscoroutinefunction(on_loop)
        assert "its own event loop" in host.tools.call("on_loop").content
        assert host.tools.call("in_thread").content == "One."


@pytest.mark.parametrize("streamed", [False, True])
def test_ctrl_c_cancels_the_turn_and_closes_the_host(streamed):
    async def hang(request):
        signal.raise_signal(signal.SIGINT)
        await asyncio.Event().wait()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), blocking(hang, services={}) as host:
            if streamed:
                with host.agents.stream("a", "Go", session_id="s") as run:
                    list(run)
            else:
                host.agents.invoke("a", "Go", session_id="s")
    finally:
        signal.signal(signal.SIGINT, before)
    with host:
        assert host.sessions.tip("s").status == "cancelled"


def test_a_failed_start_is_raised():
    @plugin
    def broken(ctx):
        raise OSError("no disk")

    with pytest.raises(ParError, match="no disk"), blocking(plugins={"broken": {"use": broken}}):
        pass
