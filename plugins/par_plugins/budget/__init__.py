"""`budget`: refuses a model call once the turn or the session has spent its tokens, calls or money."""

from collections.abc import Awaitable, Callable

from pydantic import BaseModel, Field

from par_host import Context, ModelRequest, ModelResponse, ParError, Usage, plugin
from par_plugins.budget.spending import Spending, Tally

PRIORITY = 120
"""Inside `fallback`, so that it sees the model that is really called, and ahead of `rate_limit`'s wait."""


class Price(BaseModel):
    input: float = Field(ge=0, description="Money for a million input tokens.")
    output: float = Field(ge=0, description="Money for a million output tokens.")
    cached: float | None = Field(None, ge=0, description="For a million tokens read from cache. Unset: as `input`.")
    cache_write: float | None = Field(None, ge=0, description="For a million written to cache. Unset: as `input`.")

    def of(self, usage: Usage) -> float:
        read, written = usage.cache_read_tokens, usage.cache_write_tokens
        return (
            max(0, usage.input_tokens - read - written) * self.input
            + read * (self.input if self.cached is None else self.cached)
            + written * (self.input if self.cache_write is None else self.cache_write)
            + usage.output_tokens * self.output
        ) / 1e6


class Config(BaseModel):
    # Flat, so that a run's options can change one limit and keep the others.
    turn_calls: int | None = Field(None, ge=0, description="Model answers in one turn.")
    turn_tokens: int | None = Field(None, ge=0, description="Input and output tokens in one turn.")
    turn_money: float | None = Field(None, ge=0, description="Money in one turn, in the currency of `prices`.")
    session_calls: int | None = Field(None, ge=0, description="Model answers in one session.")
    session_tokens: int | None = Field(None, ge=0, description="Input and output tokens in one session.")
    session_money: float | None = Field(None, ge=0, description="Money in one session.")
    prices: dict[str, Price] = Field(
        {}, description='By "<provider>/<model>": `input`, `output`, `cached` and `cache_write`, per million tokens.'
    )


@plugin(requires=["sessions"])
def budget(ctx: Context, config: Config) -> None:
    spending = ctx.sessions.register_projection_port(Spending())

    def price(model: str, chosen: Config) -> Price:
        if model not in chosen.prices:
            raise ParError(
                f"There is a limit on money, and the model {model!r} has no price.",
                code="missing_price",
                remedy=f'Give `input` and `output` in [plugins.{ctx.name}.prices."{model}"]; 0 makes it free.',
            )
        return chosen.prices[model]

    def check(key: str, spent: float, limit: float) -> None:
        if spent >= limit:
            span, _, unit = key.partition("_")
            raise ParError(
                f"The {span} has used up its budget of {unit}: {spent:,.12g} of {limit:,.12g}.",
                category="permission_denied",
                code="budget_exceeded",
                remedy=f"Start a new {span}, or raise `{key}` in [plugins.{ctx.name}] and resume.",
                details={"key": key, "spent": spent, "limit": limit},
            )

    def check_all(span: str, tally: Tally, model: str, chosen: Config) -> None:
        if (limit := getattr(chosen, key := f"{span}_calls")) is not None:
            check(key, tally.calls, limit)
        if (limit := getattr(chosen, key := f"{span}_tokens")) is not None:
            check(key, sum([usage.total_tokens for usage in tally.usage.values()]), limit)
        if (limit := getattr(chosen, key := f"{span}_money")) is not None:
            price(model, chosen)
            money = sum([price(name, chosen).of(usage) for name, usage in tally.usage.items()])
            check(key, round(money, 12), limit)

    @ctx.hooks.add(priority=PRIORITY)
    async def wrap_model_call(
        request: ModelRequest, call_next: Callable[[ModelRequest], Awaitable[ModelResponse]]
    ) -> ModelResponse:
        if session := request.run.session:
            chosen, spent = ctx.options(request.run.options, config), await spending.state(session)
            check_all("session", spent.session, request.model, chosen)  # first, since a new turn would not mend it
            check_all("turn", spent.turn, request.model, chosen)
        return await call_next(request)
