"""Services with one fault each: thin wrappers round a built-in."""

from dataclasses import replace

from pydantic import BaseModel

from support.contracts import failures, names


class NoSettings(BaseModel):
    pass


class Wrapper:
    """Passes on to `real` all that a subclass leaves alone."""

    def __init__(self, real, ctx):
        self.real, self.ctx = real, ctx

    def __getattr__(self, name):
        return getattr(self.real, name)

    def bind(self, owner):
        return type(self)(self.real.bind(owner), self.ctx)


class OwnsNothing(Wrapper):
    def bind(self, owner):
        return self


class Altered:
    """An object with some attributes replaced."""

    def __init__(self, real, **attributes):
        self._real = real
        vars(self).update(attributes)

    def __getattr__(self, name):
        return getattr(self._real, name)


def forcing(method, **forced):
    """The fault of overruling these arguments of one method."""

    def call(self, *arguments, **more):
        return getattr(self.real, method)(*arguments, **more | forced)

    def bind(self, owner):
        return Wrapper.bind(self, owner) if hasattr(self.real, "bind") else self

    return type("Forced", (Wrapper,), {method: call, "bind": bind})


def without_hooks(ctx):
    async def call(*arguments, **options):
        return []

    return Altered(ctx, hooks=Altered(ctx.hooks, call=call, wrap=lambda name, value, inner, **options: inner(value)))


def deaf_to_options(ctx):
    def wrap(*arguments, options, **more):
        return ctx.hooks.wrap(*arguments, **more)

    return Altered(ctx, hooks=Altered(ctx.hooks, wrap=wrap))


def unannounced(ctx):
    return Altered(ctx, events=Altered(ctx.events, publish=lambda event: None))


def broken(builtin, fault):
    """The mount of `builtin` with a fault: a `Wrapper` class, or a function that alters its `ctx`."""
    wraps = isinstance(fault, type)

    async def faulty(ctx, config: builtin.config_type or NoSettings):
        config = builtin.config_type and config
        async with builtin.running(ctx if wraps else fault(ctx), config) as real:
            yield fault(real, ctx) if wraps else real

    return {"use": replace(builtin, function=faulty)}


def assert_rejected(suite, mount, test, promise, detail):
    """The suite's `test` names the promise, and fails for this very fault: its message has `detail`."""
    [message] = failures(suite, mount, test).values() or ["The suite accepted it."]
    assert promise in message.partition(" (")[0] and detail in message, message


def assert_all_fail(suite, mount):
    found = failures(suite, mount)
    assert sorted(found) == names(suite), f"These passed: {set(names(suite)) - found.keys()}"
    for message in found.values():
        assert message.startswith(("Promise ", "The promise ")) and "CompositionError" not in message, message
