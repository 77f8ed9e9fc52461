import subprocess
import sys
from pathlib import Path
from typing import Protocol

import pytest
from pydantic import BaseModel

import par_host
from par_host import EventService, Host, ParError, SessionStorage, plugin
from support.bare import bare, faults_of


class Greets(Protocol):
    def greet(self) -> str: ...


class Greeter(list):  # empty, and so false
    def greet(self):
        return "hello"


@plugin(provides="greetings", protocol=Greets)
def greetings(ctx):
    return Greeter()


@plugin(provides="greetings")
def untyped(ctx):
    return Greeter()


def keeper(**declared):
    """A plugin that provides its own context."""

    def kept(ctx):
        return ctx

    return plugin(provides="kept", **declared)(kept)


async def test_an_undeclared_service_says_what_to_declare():
    async with bare(greetings, keeper(), keep=["events"]) as host:
        for name, protocol in ("events", EventService), ("greetings", Greets):
            for reach, service in (host.kept.get, name), (host.kept.get, protocol), (host.kept.__getattr__, name):
                with pytest.raises(ParError, match=rf'requires=\["{name}"\]') as caught:
                    reach(service)
                assert caught.value.code == "undeclared_service"
        assert not hasattr(host.kept, "evnets")


async def test_a_service_that_only_looks_like_a_protocol_is_not_found_by_it():
    class Outbox(Protocol):
        def publish(self, text: str) -> None: ...

    async with bare(keeper(requires=["events", "greetings"], optional=["outbox"]), untyped, keep=["events"]) as host:
        for protocol in Outbox, Greets:
            assert host.kept.get(protocol) is None
            with pytest.raises(ParError, match="No service"):
                host.get(protocol)


async def test_a_service_is_found_by_attribute_name_and_protocol():
    async with bare(keeper(optional=["greetings"]), greetings) as host:
        for source in host, host.kept:
            assert source.get(Greets) is source.get("greetings") is source.greetings
            assert source.greetings.greet() == "hello"


async def test_an_absent_optional_service_is_none():
    async with bare(keeper(optional=["greetings", "events"])) as host:
        ctx = host.kept
        assert [ctx.greetings, ctx.get("greetings"), ctx.get(Greets), ctx.events, ctx.get(EventService)] == [None] * 5
        with pytest.raises(ParError, match="No service"):
            host.get(Greets)
        with pytest.raises(ParError, match="'kept'"):
            host.get("kep")


@pytest.mark.release
def test_types_survive_under_mypy(write):
    write(
        "typed.py",
        """
        from typing import Protocol, assert_type
        from par_host import Context, EventService, Host

        class Greets(Protocol):
            def greet(self) -> str: ...

        def use(ctx: Context, host: Host) -> None:
            assert_type(ctx.get(Greets), Greets)
            assert_type(host.get(Greets), Greets)
            assert_type(ctx.events, EventService)
            ctx.evnets  # type: ignore[attr-defined]
        """,
    )
    write(
        "mypy.ini", f"[mypy]\nstrict = True\nfollow_imports = silent\nmypy_path = {Path(par_host.__file__).parents[1]}"
    )
    result = subprocess.run([sys.executable, "-m", "mypy", "typed.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("kind", ["requires", "optional"])
def test_only_the_session_services_may_require_storage(kind):
    faults = faults_of(bare, keeper(**{kind: ["session_storage"]}), keep=["session_storage"])
    assert "sessions and session_query" in faults["plugins.kept"].cause


async def test_storage_is_not_on_the_host():
    async with bare(keep=["session_storage"]) as host:
        assert not hasattr(host, "session_storage")
        for service in "session_storage", SessionStorage:
            with pytest.raises(ParError, match=r"host\.sessions"):
                host.get(service)


def test_missing_doubled_misplaced_and_cyclic_services_are_faults():
    @plugin(provides="a", requires=["b"])
    def a(ctx): ...

    @plugin(provides="b", requires=["a"])
    def b(ctx): ...

    user = keeper(requires="greeting")
    faults = faults_of(
        bare, a, b, greetings, untyped, user, services={"x": {"use": plugin(provides="y")(lambda ctx: 1)}}
    )
    assert "a -> b -> a" in faults["plugins.a"].cause
    assert "[plugins.greetings]" in faults["plugins.untyped"].cause
    assert "'greetings'" in faults["plugins.kept"].remedy
    assert "[services.y]" in faults["services.x"].remedy


@pytest.mark.parametrize(("instance", "advice"), [(None, "Yield the service"), (object(), "Implement greet")])
async def test_what_a_service_gives_is_checked(instance, advice):
    with pytest.raises(ParError, match=advice):
        await bare(plugin(provides="x", protocol=Greets)(lambda ctx: instance)).start()


async def test_an_instance_is_injected_in_place_of_a_service_that_never_starts():
    @plugin(provides="greetings")
    def real(ctx):
        raise AssertionError("started")

    fake, user = Greeter(), keeper(requires=["greetings"])
    for tables in (
        {"plugins": {"real": {"use": real}, "kept": {"use": user}}},
        {"services": {"greetings": {"use": real}}},
    ):
        async with bare(user, instances={"greetings": fake}, **tables) as host:
            assert host.kept.greetings is host.get(Greets) is fake


def test_a_misspelt_instance_is_a_fault():
    assert "'tools'" in faults_of(Host.from_dict, {}, instances={"tool": object()})["tool"].remedy


async def test_a_service_takes_tables_of_its_own(tmp_path):
    class Desk(BaseModel):
        folder: Path

    @plugin(provides="desks", entries=Desk)
    def desks(ctx):
        return ctx.entries

    tables = {"front": {"folder": "f"}, "back": {"enabled": False}}
    async with bare(desks, desks=tables) as host:
        assert host.desks == {"front": Desk(folder=tmp_path / "f")}
    assert not bare(plugins={"desks": {"use": desks, "enabled": False}}, desks=tables).mounts


def test_a_plugin_without_a_config_takes_no_keys():
    assert faults_of(bare, plugins={"g": {"use": greetings, "x": 1}}).keys() == {"plugins.g.x"}


async def test_what_a_bound_view_registers_is_undone_even_after_half_a_start():
    names, seen = [], []

    class Registry:
        def bind(self, owner):
            def register(name):
                names.append(name)
                owner.on_stop(lambda: names.remove(name))

            return register

    @plugin(provides="registry")
    def registry(ctx):
        yield Registry()
        seen.append(list(names))

    @plugin(requires=["registry"])
    def whole(ctx):
        assert ctx.registry is ctx.registry
        ctx.registry("whole")
        yield
        seen.append(list(names))

    @plugin(requires=["registry"])
    def half(ctx):
        ctx.registry("half")
        raise OSError("disk")

    with pytest.raises(ParError, match=r"\[plugins.half\].*OSError: disk"):
        await bare(registry, whole, half).start()
    assert seen == [["whole"], []]
