"""The application on each simulated host: its composition, its tools, and a model that does as errors tell it."""

import asyncio
import json
from copy import copy
from functools import cache, partial

from par_host import Host, Message, ModelResponse, ParError, ToolCall, ToolContext, Usage, Workflow, plugin

SECRET, PRIVATE = "deps-secret", "private-word"
SETTINGS = {"temperature": 0.25}
AGENTS = {"clerk": "refund", "manager": "gated"}
WARNINGS = ("unknown", "may have", "did run", "effects stand")
"""A failed call whose result has none of these had no effect, so the model makes it again."""
SLOW = 2.5
KEY = {"type": "object", "properties": {"key": {"type": "string"}}}


def make_host(world, node):
    """Checking a composition takes a sixth of a run, so hosts that were never started are kept and copied."""
    return copy(_composed(node.is_worker, world.has_schedules, frozenset(world.tools & {*AGENTS})))


def _here():
    node = asyncio.get_running_loop().node
    return node.store.world, node


@plugin(provides="session_storage")
def store(ctx):
    ctx.on_stop((connection := _here()[1].store).close)
    return connection


@cache
def _composed(is_worker, has_schedules, sub_agents):
    agents = {name: {"model": "sim/m", "tools": [AGENTS[name]], "as_tool": True} for name in sorted(sub_agents)}
    tree = {
        "worker": is_worker,
        "services": {
            "session_storage": {"use": store},
            "sessions": {"wait": 2},
            "session_query": {"use": "scan"},
            "agents": {"drain_timeout": 0.2},
            "workflows": {"drain_timeout": 0.2},
            **{name: {"enabled": False} for name in ("memory", "conversations", "state")},
        },
        "plugins": {"application": {"use": application}, **({"schedules": {}} if has_schedules else {})},
        "agents": {"desk": {"model": "sim/m", "tools": ["*"]}, **agents},
    }
    return Host.from_dict(tree, instances={"providers.sim": Model()})


@plugin(requires=["tools", "agents", "workflows"])
def application(ctx):
    world, node = _here()

    async def act(key, tool, seconds, *, has_effect):
        await world.point(node, tool.scope)
        world.promises.tool_began(node, key, tool, has_effect)
        await world.point(node, tool.scope)
        await asyncio.sleep(seconds)
        return "ok"

    async def refund(key: str, tool: ToolContext) -> str:
        return await act(key, tool, 0.01, has_effect=True)

    async def slow(key: str, tool: ToolContext) -> str:
        return await act(key, tool, SLOW, has_effect=True)

    async def lookup(key: str, tool: ToolContext) -> str:
        return await act(key, tool, 0, has_effect=False)

    async def report(key: str, tool: ToolContext) -> str:
        return await act(key, tool, SLOW, has_effect=False)

    async def poison(key: str) -> str:
        await world.die(node)

    register = partial(ctx.tools.register, parameters=KEY)
    for function in refund, slow, lookup, report, poison:
        if function is refund or function.__name__ in world.tools:
            register(function, idempotent=function not in (refund, slow))
    register(refund, name="gated", approval=True)
    for agent in ctx.agents.list():
        ctx.agents.register_deps(agent.name, lambda run: f"{SECRET} of {run.scope}")
    for client in world.clients:
        if client.job.kind in ("workflow", "schedule"):
            ctx.workflows.register(client.workflow)

    @ctx.hooks.add
    async def prepare_turn(turn):
        turn.input = [part.replace(PRIVATE, "[masked]") for part in turn.input]


def workflow_of(name, steps):
    def step(key, tool):
        if tool == "pick":
            return {"approval": key}
        return {"agent": tool, "prompt": key} if tool in AGENTS else {"tool": tool, "args": {"key": key}}

    groups = [[step(key, tool) for key, tool in keyed(name, number, tools)] for number, tools in enumerate(steps)]
    return Workflow(name=name, steps=[{"parallel": group} if group[1:] else group[0] for group in groups])


def keyed(name, number, tools):
    """A key names one thing that should be done once, however many calls that takes."""
    return [(f"{name}.{number}.{position}.", tool) for position, tool in enumerate(tools)]


class Model:
    async def complete(self, request):
        (world, node), messages = _here(), request.messages
        first = max(n for n, message in enumerate(messages) if message.role == "user" and not message.source)
        asked = messages[first].text.split()[0]
        client = world.client_of(asked)
        world.promises.model_asked(node, client, request)
        await world.point(node, request.run.scope)
        await asyncio.sleep(0.03)
        if error := client.take_model_error():
            raise ParError("The model is down.", category="external_failure", code="model_down", retryable=error < 1)
        if request.run.agent in AGENTS:
            plan = [[(asked, AGENTS[request.run.agent])]]
        else:
            plan = [keyed(asked, number, tools) for number, tools in enumerate(client.steps)]
        calls = self._next_calls(client, plan, messages[first:])
        text = () if calls else (f"done:{asked}:",)
        message = Message("assistant", text, tool_calls=tuple(calls))
        world.promises.model_answered(client, request, message)
        return ModelResponse(message, "tool_calls" if calls else "stop", Usage(input_tokens=1))

    def _next_calls(self, client, plan, messages):
        results = {message.call_id: message for message in messages if message.role == "tool"}
        tries = {}
        for message in messages:
            for call in message.tool_calls:
                (key,) = json.loads(call.arguments).values()
                tries.setdefault(key, []).append(results[call.id])
                client.world.promises.model_saw(client, key, call, results[call.id])
        for group in plan:
            if left := [(key, tool) for key, tool in group if _is_left(tries.get(key, []))]:
                return [_call(key, tool) for key, tool in left]
        return []


def _is_left(results):
    if not results:
        return True
    text = results[-1].text
    return len(results) < 2 and results[-1].is_error and not any(word in text for word in (*WARNINGS, "rejected"))


def _call(key, tool):
    return ToolCall(tool, json.dumps({"input" if tool in AGENTS else "key": key}), provider_id="always-the-same")
