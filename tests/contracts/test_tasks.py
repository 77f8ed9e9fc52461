import pytest

from par_host import ALL_SCOPES, plugin, testing
from support.broken_services import Wrapper, assert_rejected, broken, unannounced
from support.built_ins import built_in

embedded = built_in("services.tasks", "embedded")


class TestEmbedded(testing.TasksContract):
    @pytest.fixture
    def mount(self):
        return {"use": "embedded", "poll_interval": 0.01}


@plugin(provides="tasks", requires=embedded.requires, optional=embedded.optional)
def quick(ctx):
    return embedded.function(ctx, embedded.config_type(poll_interval=0.01))


class Fault(Wrapper):
    def bind(self, owner):
        return self


def submitting(changes=(), **forced):
    class Forced(Fault):
        async def submit(self, task, **options):
            return await self.real.submit(task.model_copy(update=dict(changes)), **options | forced)

    return Forced


class CancelsAnyones(Fault):
    async def cancel(self, id, **options):
        return await self.real.cancel(id, scope=ALL_SCOPES)


class OnlySaysCancelled(Fault):
    async def cancel(self, id, **options):
        return True


@pytest.mark.parametrize(
    ("fault", "test", "promise", "detail"),
    [
        (submitting({"roles": ()}), "approval_task", "running", "the question"),
        (submitting(run_here=True), "one_scope", "one task", "was to store"),
        (CancelsAnyones, "one_scope", "one task", "Another scope's"),
        (submitting({"depends_on": ()}), "is_refused", "checks", "absent"),
        (submitting({"delay": None}), "its_time", "order", "too soon"),
        (submitting({"depends_on": ()}), "three_modes", "order", "while one runs"),
        (submitting({"retries": 0, "retry_delay": 1}), "retries", "limits", "with 2 retries"),
        (OnlySaysCancelled, "any_state", "cancellation", "two cancels"),
        (submitting(report_to=None), "reports_once", "reports", "outside a conversation"),
        (unannounced, "published", "events", "found []"),
    ],
)
def test_a_fault_is_rejected(fault, test, promise, detail):
    assert_rejected(testing.TasksContract, broken(quick, fault), test, promise, detail)
