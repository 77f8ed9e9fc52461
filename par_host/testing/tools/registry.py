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
            """Book a room.

            Args:
                city: Where to.
            """

        async with rig.host() as host:
            assert host.tools.register(book) is book, "`register` does not return its function"
            decorate = host.tools.register(name="other-1", description="Other.", idempotent=True, output_schema=int)
            assert decorate(noop) is noop, "`register` with settings is no decorator"
            specs = {spec.name: spec for spec in host.tools.list()}
        found = {name: (spec.description, spec.idempotent) for name, spec in specs.items()}
        same(found, {"book": ("Book a room.", False), "other-1": ("Other.", True)}, "the specs")
        schema = specs["book"].parameters
        types = {name: each["type"] for name, each in schema["properties"].items()}
        same((types, list(schema["required"])), ({"city": "string", "nights": "integer"}, ["city"]), "the schema")
        same(schema["properties"]["city"]["description"], "Where to.", "a parameter's description")
        same([specs[name].output_schema for name in ("book", "other-1")], [None, {"type": "integer"}], "the outputs")

    @promises(REGISTRY)
    async def test_a_wrong_tool_is_refused(self, rig: Rig) -> None:
        wrongs: dict[str, Any] = {
            "name": ("", "a.b", "a b", "é", "a\n", "x" * 65, 3),
            "timeout": (0, float("nan"), "5", True),
            "max_concurrency": (0, 1.5),
            **dict.fromkeys(("idempotent", "description", "approval"), (3,)),
            **dict.fromkeys(("parameters", "output_schema"), ({"type": "nonsense"}, {"$ref": "#/absent"})),
        }
        cases: list[Any] = [(noop, {key: value}) for key, values in wrongs.items() for value in values]
        cases += [(lambda: 1, {}), ("noop", {}), (lambda: (yield), {"name": "t"})]
        async with rig.host() as host:
            for function, settings in cases:
                with refused("invalid_tool", f"{function} with {settings}"):
                    host.tools.register(function, **settings)
            host.tools.register(noop, name="x" * 64, timeout=0.5, max_concurrency=1)
            same(len(host.tools.list()), 1, "the number of tools")

    @promises(REGISTRY)
    async def test_a_name_with_a_star_serves_the_names_that_have_no_tool(self, rig: Rig) -> None:
        def named(call: ToolContext[Any]) -> str:
            return call.name

        async with rig.host() as host:
            host.tools.register(named, name="crm_*")
            host.tools.register(lambda: "own", name="crm_find")
            results = [await host.tools.call(name) for name in ("crm_add", "crm_find", "crm", "crm_*", "crm_a b")]
            same([it.code or it.content for it in results], ["crm_add", "own", *["unknown_tool"] * 3], "the results")
            same((await host.tools.call("crm_add", allowed=["crm_find"])).code, "tool_not_allowed", "a filtered call")
            same([it.name for it in host.tools.list(["crm_*", "crm_add"])], ["crm_find", "crm_add"], "the list")
            host.tools.unregister("crm_*")
            same((await host.tools.call("crm_add")).code, "unknown_tool", "a call after `unregister`")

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
