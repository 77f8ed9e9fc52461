"""Registering and listing tools."""

from collections.abc import AsyncIterator
from typing import Any

from par_host import Context, ToolContext, plugin
from par_host.testing.agents.rig import OWNED, REGISTRY, Rig, ServiceContract, promises, refused, same

DESCRIBED = "The promise of specs (a tool is listed as its function and settings describe it)"


async def noop() -> None:
    """Do nothing."""


class RegistryTests(ServiceContract):
    @promises(DESCRIBED)
    async def test_a_spec_comes_from_the_function_or_the_settings(self, rig: Rig) -> None:
        async def book(city: str, tool: ToolContext[None], nights: int = 1) -> None:
            """Book a room."""

        async with rig.host() as host:
            assert host.tools.register(book) is book, "`register` does not return its function"
            decorate = host.tools.register(name="other-1", description="Other.", idempotent=True)
            assert decorate(noop) is noop, "`register` with settings is no decorator"
            specs = {spec.name: spec for spec in host.tools.list()}
        found = {name: (spec.description, spec.idempotent) for name, spec in specs.items()}
        same(found, {"book": ("Book a room.", False), "other-1": ("Other.", True)}, "the specs")
        schema = specs["book"].parameters
        types = {name: each["type"] for name, each in schema["properties"].items()}
        same((types, list(schema["required"])), ({"city": "string", "nights": "integer"}, ["city"]), "the schema")

    @promises(REGISTRY)
    async def test_a_name_is_taken_until_it_is_unregistered(self, rig: Rig) -> None:
        async with rig.host(tools=[noop]) as host:
            with refused("duplicate_tool", "a second tool of one name"):
                host.tools.register(lambda: "second", name="noop")
            host.tools.unregister("noop")
            same(list(host.tools.list()), [], "listed after `unregister`")
            same((await host.tools.call("noop")).code, "unknown_tool", "a call after `unregister`")
            host.tools.register(lambda: "third", name="noop")
            same((await host.tools.call("noop")).content, "third", "the successor's answer")

    @promises(REGISTRY)
    async def test_list_takes_names_and_patterns_and_follows_changes(self, rig: Rig) -> None:
        async with rig.host(tools=[noop]) as host:

            def names(*patterns: str) -> list[str]:
                return sorted(spec.name for spec in host.tools.list(patterns))

            host.tools.register(noop, name="fs_write")
            same(names("fs_*", "none_*"), ["fs_write"], "the matches")
            host.tools.register(noop, name="fs_read")
            same(names("fs_*", "none_*"), ["fs_read", "fs_write"], "the matches after a registration")
            same(names("fs_read", "*"), ["fs_read", "fs_write", "noop"], "the matches of overlapping patterns")
            same(names(), [], "the matches of no pattern")
            with refused("unknown_tool", "a plain name that is missing"):
                names("fs")

    @promises(OWNED)
    async def test_a_stopping_plugin_takes_only_its_own_tools(self, rig: Rig) -> None:
        left = list[Any]()

        @plugin(requires=["tools"])
        async def outer(ctx: Context) -> AsyncIterator[None]:
            ctx.tools.register(noop, name="outer")
            yield
            left.extend(spec.name for spec in ctx.tools.list())

        @plugin(requires=["tools"])
        def inner(ctx: Context) -> None:
            ctx.tools.register(noop, name="plain")
            ctx.tools.register(name="decorated")(noop)
            ctx.tools.register(noop, name="replaced")

        async with rig.host(plugins=[outer, inner]) as host:
            host.tools.unregister("replaced")
            host.tools.register(noop, name="replaced")
        same(sorted(left), ["outer", "replaced"], "the tools left once the inner plugin had stopped")
