"""Recorded answers, given in order for as long as the requests match."""

from collections.abc import Sequence

from par_host import Message, ModelRequest, ModelResponse, ParError
from par_host.replay.differences import Comparison, Difference, surplus
from par_host.replay.recording import Exchange


class Player:
    def __init__(self, exchanges: Sequence[Exchange], comparison: Comparison | None = None) -> None:
        self._exchanges, self._comparison, self._summaries = exchanges, comparison or Comparison(), 0
        self.played = 0
        self.difference: Difference | None = None

    @property
    def next(self) -> Exchange | None:
        return self._exchanges[self.played] if self.played < len(self._exchanges) else None

    def answer(self, request: ModelRequest, *, model: bool = True) -> ModelResponse:
        """Raises `replay_differs`. Without `model`, the model's name is not compared."""
        if exchange := self.next:
            self.difference = self._comparison.of(exchange, request, model=model)
        else:
            self.difference = surplus(self._exchanges[-1])
        if self.difference:
            raise self.difference.error()
        assert exchange
        self.played, self._summaries = self.played + 1, 0
        return exchange.response

    def aside(self) -> ModelResponse:
        """Answer a call that is no step of the conversation. Of those, the log keeps only summaries."""
        summaries = self.next.lead.summaries[self._summaries :] if self.next else []
        if not summaries:
            cause = "A plugin or a tool made a model call of its own, whose answer is not in the log."
            raise ParError(cause, code="not_recorded", remedy="Switch it off for the replay.")
        self._summaries += 1
        return ModelResponse(Message("assistant", (summaries[0],)))
