"""A script that can be played again, from wherever a crash left each conversation."""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from par_host import ModelRequest, ModelResponse, ParError
from par_host.testing.scripted import ScriptedModel, ScriptStep


@dataclass
class _Call:
    session: str | None
    place: Hashable
    answered: bool = False


class Understudy:
    """Learns in the first run which step answers at which place in a conversation, and then answers by place."""

    def __init__(self, model: ScriptedModel) -> None:
        self._model, self.takes = model, model.takes
        self._steps: dict[Hashable, list[ScriptStep]] = {}
        self._calls: list[_Call] = []
        self.is_replaying = False
        self.fault: str | None = None

    @contextmanager
    def replaying(self) -> Iterator[None]:
        self.is_replaying, steps = True, self._model._steps
        try:
            yield
        finally:
            self._model._steps = steps  # A scenario that scripts as it goes has added its steps in each run.

    def restart(self) -> None:
        self._calls, self.fault = [], None

    def forget_unstored(self, stored: Counter[str | None]) -> None:
        """An answer that was lost is asked for again. `stored` counts the others, by session."""
        calls, self._calls, left = self._calls, [], stored.copy()
        for call in calls:
            if left[call.session]:
                left[call.session] -= call.answered
                self._calls.append(call)

    async def complete(self, request: ModelRequest) -> ModelResponse:
        # A tool's result is no part of the place, since a crash may change it. So may a prompt that quotes one.
        answers = sum(message.role == "assistant" for message in request.messages)
        rough = request.run.agent, answers
        exact = rough, tuple(message.text for message in request.messages if message.role == "user")
        model, place = self._model, exact if exact in self._steps or not self.is_replaying else rough
        if not self.is_replaying:
            for key in exact, rough:
                self._steps.setdefault(key, []).extend(model._steps[model._played : model._played + 1])
        elif steps := self._steps.get(place):
            model = ScriptedModel(steps[min(sum(call.place == place for call in self._calls), len(steps) - 1)])
        else:
            self.fault = (
                f"The script has no step for {request.run.agent!r} after {answers} answer(s), as the first run made no "
                "such call. If a request was sent again, give it a `request_id`."
            )
            raise ParError(self.fault, code="script_exhausted")
        self._calls.append(call := _Call(request.run.session_id, place))
        response = await model.complete(request)
        call.answered = True
        return response
