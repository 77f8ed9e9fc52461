"""The plugins that the suite mounts around the one under test: one before it, and one after."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

import pytest

from par_host import Agent, Context, Event, ModelRequest, ModelResponse, ParError, ToolCall, plugin
from par_host.services.hooks import HOOKS
from par_host.testing.scripted import ScriptedModel

PROBE = "contract_probe"
"""The name of the later plugin, and of the tool, agent and model provider that it registers."""
_SERVICES = ("events", "sessions", "providers", "tools", "agents")


class Witness:
    """Starts ahead of the plugin and so stops after it, while the services are still up."""

    def __init__(self) -> None:
        self.plugin = plugin(optional=_SERVICES)(self._watch)
        self.left: set[str] = set()
        """What was registered at its stop and not at its start."""
        self._providers: set[str] = set()
        self._projections: list[tuple[str, Any]] = []

    async def _watch(self, ctx: Context) -> AsyncIterator[object]:
        self._ctx = ctx
        with pytest.MonkeyPatch.context() as patch:
            self._note_what_no_service_lists(patch)
            before = await self.registered()
            yield self
            self.left = await self.registered() - before

    def _note_what_no_service_lists(self, patch: pytest.MonkeyPatch) -> None:
        def provider(service: Any, name: str, provider: Any) -> Any:
            self._providers.add(name)
            return register(service, name, provider)

        def projection(service: Any, port: Any) -> Any:
            self._projections.append((type(port).__name__, made := project(service, port)))
            return made

        register: Any = getattr(type(self._ctx.providers), "register", None)
        project: Any = getattr(type(self._ctx.sessions), "register_projection_port", None)
        if register:
            patch.setattr(type(self._ctx.providers), "register", provider)
        if project:
            patch.setattr(type(self._ctx.sessions), "register_projection_port", projection)

    async def registered(self) -> set[str]:
        ctx = self._ctx
        found = {link.culprit.replace("The", "the", 1) for link in self._hooks()}
        if ctx.get("tools") is not None:
            found |= {f"the tool {tool.name}" for tool in ctx.tools.list()}
        if ctx.get("agents") is not None:
            found |= {f"the agent {agent.name}" for agent in ctx.agents.list()}
        if ctx.get("events") is not None:
            found |= {f"a subscription to {kind.__name__}" for kind in _kinds(Event) if ctx.events.wants(kind)}
        for name in self._providers:
            if await _refusal(ctx.providers.check(f"{name}/model")) != "unknown_provider":
                found.add(f"the provider {name}")
        for name, projection in self._projections:  # one that is still there goes looking for the session
            if await _refusal(projection.state(f"{PROBE}_absent")) == "session_not_found":
                found.add(f"the projection {name}")
        return found

    def _hooks(self) -> list[Any]:
        return [link for hook in HOOKS for link in self._ctx.hooks._registry.chain(hook.__name__, None)]


def _kinds(kind: type[Event]) -> Iterator[type[Event]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _kinds(child)


async def _refusal(work: Any) -> str | None:
    try:
        await work
    except ParError as error:
        return error.code
    return None


class Probe:
    """A model that calls one tool and then answers, and a projection that counts."""

    async def complete(self, request: ModelRequest) -> ModelResponse:
        called = any(message.role == "assistant" for message in request.messages)  # a plugin may rewrite results
        return await ScriptedModel("It is done." if called else ToolCall(PROBE, '{"text": "Hello"}')).complete(request)

    def initial(self, header: object) -> int:
        return 0

    def apply(self, state: int, event: object) -> int:
        return state + 1


class ProbeEvent(Event):
    pass


@plugin(optional=_SERVICES)
def probe(ctx: Context) -> None:
    """Registers one thing of each kind: for the default turn, and for a service under test to undo."""

    async def echo(text: str) -> str:
        """Repeat a text."""
        return text

    if ctx.get("tools") is not None:
        ctx.tools.register(echo, name=PROBE)
    if ctx.get("providers") is not None:
        ctx.providers.register(PROBE, Probe())
    if ctx.get("agents") is not None:
        ctx.agents.register(Agent(name=PROBE, model=f"{PROBE}/model", tools=[PROBE]))
    if ctx.get("events") is not None:
        ctx.events.subscribe(ProbeEvent, lambda event: None)
    if ctx.get("sessions") is not None:
        ctx.sessions.register_projection_port(Probe())


@plugin
def failing(ctx: Context) -> None:
    raise ParError("The contract makes this plugin fail.", code="contract_failure")
