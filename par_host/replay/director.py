"""Plays each run of a recording on its recorded history, and stands in for all that lies outside the host."""

import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from par_host import (
    Approval,
    Context,
    Host,
    ModelRequest,
    ModelResponse,
    ParError,
    Replace,
    SessionEvent,
    ToolRequest,
    ToolResult,
    Turn,
)
from par_host.replay.differences import Comparison, Difference, lacking, same_effects
from par_host.replay.player import Player
from par_host.replay.recording import Recording, Said, Stretch, usage_of

OUTERMOST = -sys.maxsize
"""The log has requests as they entered the wrappers, and answers and results as they left them."""
BEFORE_MASKING = 999_999


class Director:
    def __init__(self, recording: Recording, arguments: Mapping[str, Any], *, stand_in: bool) -> None:
        self._recording, self._arguments, self._stand_in = recording, arguments, stand_in
        self._take: _Take | None = None
        self._ids: dict[str, str] = {}
        """Today's id for each recorded call that today's log has made anew."""
        self.matched = 0
        self.notes: dict[str, None] = {}

    def attach(self, ctx: Context) -> None:
        """The plugin. Outside a run, such as in `setup`, it lets no call through either."""

        @ctx.hooks.add(priority=BEFORE_MASKING)
        async def prepare_turn(turn: Turn) -> None:
            if self._take and turn.input:
                self._take.restore(turn)

        @ctx.hooks.add(priority=OUTERMOST)
        async def prepare_step() -> None:
            if (take := self._take) and not take.player.next and not take.stretch.completed:
                raise ParError("The recorded run stopped here.")

        @ctx.hooks.add(priority=OUTERMOST)
        async def wrap_model_call(request: ModelRequest) -> ModelResponse:
            return await self._take.answer(request) if self._take else Player(()).aside()

        @ctx.hooks.add(priority=OUTERMOST)
        async def wrap_tool_call(call: ToolRequest) -> ToolResult:
            result = await self._take.result(call) if self._take else None
            return result or ToolResult("The log has no result for this call.", True, "not_recorded")

    async def play(self, host: Host) -> Difference | None:
        previous, comparison = None, Comparison()
        for stretch in self._recording.stretches:
            await self._set_history(host, previous, stretch)
            self._take = take = _Take(host, self._recording, stretch, comparison, self.notes, self._ids)
            with self._tools(host, previous, stretch):
                difference = await take.run(self._arguments)
            self.matched += take.player.played
            if difference:
                return difference
            previous = stretch
        return None

    async def _set_history(self, host: Host, previous: Stretch | None, stretch: Stretch) -> None:
        """Today's log is kept wherever it can stand for the recorded one, so that no run has to copy all before it."""
        header = self._recording.header
        kept = await self._kept(host, previous, stretch) if previous else 0
        if previous and not kept:
            self._ids.clear()
            await host.sessions.delete(header.id, scope=header.scope)
        async with host.sessions.exclusive(header.id, scope=header.scope, create=True) as session:
            while session.seq < kept:  # Each run begins at its recorded seq, although no tool logs a call.
                session.append("replay/gap", {})
            for event in self._recording.events[kept : stretch.first.seq]:
                # No tool runs, so a resume needs neither the deps nor the application's hooks.
                data = self._recording.data_of(event)
                data = {**data, "deps": False, "hooks": []} if event.type == "turn/start" else data
                session.append(event.type, _with_ids(data, self._ids), event.surface_intent)

    async def _kept(self, host: Host, previous: Stretch, stretch: Stretch) -> int:
        """For how many recorded events today's log can stand, after the previous run: all to its end, or none."""
        header, start = self._recording.header, previous.first.seq
        is_settled = previous.wait or (previous.completed and stretch.first.type == "turn/start")
        if not is_settled or (stretch.first.type == "turn/start" and "regenerates" in stretch.call):
            return 0
        events = self._recording.events[start : stretch.first.seq]
        length = next(count for count, event in enumerate(events, 1) if event.type in ("turn/end", "turn/wait"))
        # These name earlier messages by their seqs, which may differ today.
        if any(isinstance(each.surface_intent, Replace) or each.type == "session/rewound" for each in events[length:]):
            return 0
        today = await host.sessions.read(header.id, start, scope=header.scope)
        if len(today) > length or not same_effects(events[:length], today):
            return 0
        self._ids.update(zip(_call_ids(events[:length]), _call_ids(today), strict=True))
        return start + length

    @contextmanager
    def _tools(self, host: Host, previous: Stretch | None, stretch: Stretch) -> Iterator[None]:
        known = {tool.name for tool in host.tools.list()} | {
            tool["name"] for tool in stretch.call.get("client_tools", ())
        }
        for agent in host.agents.list():
            known |= {tool.name for tool in agent.client_tools} | {"ask_user"} & {*agent.tools}
        # The calls of the last answer before a resume may be pending.
        before = previous.exchanges[-1:] if previous and stretch.first.type == "turn/resume" else []
        logged = {tool.name: tool for exchange in (*before, *stretch.exchanges) for tool in exchange.header.tools}
        unknown = [
            name for name in logged if self._stand_in and name not in known and not name.startswith("transfer_to_")
        ]
        for name in unknown:
            about, parameters = logged[name].description, logged[name].parameters
            host.tools.register(lambda **_: "", name=name, description=about, parameters=parameters, idempotent=True)
            self.notes[f"The composition has no tool {name!r}, so its definition was taken from the log."] = None
        yield
        for name in unknown:
            host.tools.unregister(name)


class _Take:
    """One run."""

    def __init__(
        self,
        host: Host,
        recording: Recording,
        stretch: Stretch,
        comparison: Comparison,
        notes: dict[str, None],
        ids: dict[str, str],
    ) -> None:
        self._host, self._id, self._scope, self._notes = host, recording.header.id, recording.header.scope, notes
        self._loaded, self._events, self._ids = recording.loaded, recording.events, ids
        self._recorded_ids = {ids.get(id, id): id for id in stretch.results}
        self.stretch, self.player = stretch, Player(stretch.exchanges, comparison)
        self._said: deque[Said] = deque()
        self._cued = self._logged = -1

    async def run(self, arguments: Mapping[str, Any]) -> Difference | None:
        why, failed = "Today's run ends before this request.", False
        try:
            await self._begin({**arguments, "scope": self._scope})
        except ParError as error:
            why, failed = f"Today's run fails: {error}", True
        if self.player.difference:
            return self.player.difference
        if self.player.next or (failed and self.stretch.completed):
            return lacking(self.player.next or self.stretch.exchanges[-1], why)
        return None

    async def _begin(self, arguments: dict[str, Any]) -> None:
        agents, call = self._host.agents, self.stretch.call
        first = self.stretch.first
        arguments = {name: first.data[name] for name in ("model", "settings") if name in first.data} | arguments
        if first.type == "turn/resume":
            earlier = (self._events[seq] for seq in reversed(range(first.seq)))
            wait = next(each for each in earlier if each.type in ("turn/wait", "turn/start"))
            asked = [each["id"] for each in _with_ids(wait.data, self._ids).get("client_calls", ())]
            given = {id: "" for id in asked if id in self._recorded_ids}  # The hook has the recorded ones.
            arguments |= {"tool_results": given} if given else {}
            await agents.resume(self._id, **arguments)
            return
        logged = {"options": call.get("options"), "variables": call.get("variables"), "session_id": self._id}
        arguments = {**logged, "output_type": call.get("output_schema"), **arguments}
        if "regenerates" in call:
            self._cue()
            await agents.resume(regenerate=True, agent=call["agent"], **arguments)
            return
        arguments |= {"client_tools": call["client_tools"]} if "client_tools" in call else {}
        opening, *more = self._cue() or [Said([""])]
        if call.get("generate"):
            await agents.generate(call["agent"], opening.parts, **arguments)
            return
        async with agents.stream(call["agent"], opening.parts, **arguments) as run:
            for said in more:
                run.steer(said.parts)
            await run.result()

    def _cue(self) -> list[Said]:
        """The input that precedes the next request, once."""
        if not self.player.next or self._cued == self.player.played:
            return []
        self._cued = self.player.played
        said = [replace(each, parts=self._loaded(each.parts)) for each in self.player.next.lead.said]
        self._said += said
        return said

    async def _steer(self) -> None:
        for said in self._cue():
            (await self._host.agents.attach(self._id, scope=self._scope)).steer(said.parts)

    def restore(self, turn: Turn) -> None:
        """The logged input has been through the hooks already, and what stores gave then is not in the empty ones."""
        if not self._said or turn.run.session_id != self._id:
            return
        said = self._said.popleft()
        turn.input = list(said.parts)
        if said.is_correction:
            turn.context = []
        for position, (source, text) in enumerate(said.context):
            if self._retrieves(source, turn.run.options) and all(source != other for other, _ in turn.context):
                turn.context.insert(position, (source, text))
                self._notes[f"What {source!r} retrieved was taken from the log."] = None

    def _retrieves(self, name: str, options: Mapping[str, Any]) -> bool:
        given = options.get(name)
        for mount in self._host.mounts:
            if mount.name == name and {"memory", "documents"} & set(mount.uses) and given is not False:
                inject = getattr(mount.config, "inject", True)
                return bool(given.get("inject", inject) if isinstance(given, Mapping) else inject)
        return False

    async def answer(self, request: ModelRequest) -> ModelResponse:
        session = request.run.session
        if not (session and session.id == self._id and request.messages is session.surface.messages):
            return self.player.aside()
        response = self.player.answer(request)
        for event in self.stretch.exchanges[self.player.played - 1].lead.spending:
            session.append(event.type, event.data)
        await self._steer()
        return response

    async def result(self, call: ToolRequest) -> ToolResult | None:
        session, played = call.run.session, self.player.played
        if not session or all(call.id != pending.id for pending in session.surface.pending):
            return None
        wait = None if self.player.next else self.stretch.wait
        if self._logged != played:
            self._logged = played
            spent = [*wait.effects, *wait.spending] if wait else []
            for event in self.player.next.lead.effects if self.player.next else spent:
                session.append(event.type, event.data)
        id = self._recorded_ids.get(call.id, call.id)  # until this run has made calls of its own
        if played:
            asked = next(message.tool_calls for message in reversed(session.surface.messages) if message.tool_calls)
            recorded = self.stretch.exchanges[played - 1].response.message.tool_calls
            id = recorded[[each.id for each in asked].index(call.id)].id
        await self._steer()
        if not (data := self.stretch.results.get(id)):
            # Today's run waits as the recorded one did, so that its log can be kept. Nobody is asked.
            approval = Approval(call.id, self._scope, self._id, call.name, call.arguments, "", (), 0, None)
            return ToolResult("", waiting_for=(approval,)) if wait else None
        files = tuple(self._loaded(data.get("files", ())))
        return ToolResult(data["content"], data.get("is_error", False), data.get("code"), usage_of(data), files=files)


def _call_ids(events: Sequence[SessionEvent]) -> list[str]:
    answers = (event for event in events if event.type == "assistant/message")
    return [call["id"] for answer in answers for call in answer.data.get("tool_calls", ())]


def _with_ids(data: dict[str, Any], ids: Mapping[str, str]) -> dict[str, Any]:
    if isinstance(id := data.get("call_id"), str):
        return {**data, "call_id": ids.get(id, id)}
    if "client_calls" in data and "approvals" in data:
        return {
            **data,
            "client_calls": [{**each, "id": ids.get(each["id"], each["id"])} for each in data["client_calls"]],
        }
    return data
