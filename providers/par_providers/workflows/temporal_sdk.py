"""All that needs `temporalio` to be imported. Temporal is given a step's name and an error's code, and no more."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

from temporalio import activity, workflow
from temporalio.api.enums.v1 import PendingActivityState
from temporalio.client import Client, WorkflowFailureError
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory, WorkflowAlreadyStartedError
from temporalio.runtime import Runtime, TelemetryConfig
from temporalio.service import RPCError, TLSConfig
from temporalio.worker import (
    CustomSlotSupplier,
    FixedSizeSlotSupplier,
    SlotPermit,
    UnsandboxedWorkflowRunner,
    Worker,
    WorkerTuner,
)

from par_host import ParError
from par_providers.workflows.places import Places
from par_providers.workflows.temporal_server import Config

__all__ = ["RPCError", "WorkflowAlreadyStartedError", "WorkflowFailureError"]

STEP, _PERFORM = "par.step", "par.perform"
_BACKOFF = RetryPolicy(initial_interval=timedelta(seconds=0.1), maximum_interval=timedelta(seconds=5))
_ATTEMPTS = 6
"""After so many, trouble that will not pass by itself goes to the host that holds the run."""
_PASSING = ("host_stopping", "host_not_running", "session_busy", "lease_lost", "seq_conflict", "storage_failure")


@workflow.defn(name=STEP)
class Step:
    @workflow.run  # type: ignore[untyped-decorator]
    async def run(self, heartbeat_timeout: float) -> None:
        await workflow.execute_activity(
            _PERFORM,
            workflow.info().workflow_id.removeprefix(f"{workflow.info().task_queue}/"),
            start_to_close_timeout=timedelta(days=3650),  # a step's own timeout is the executor's to enforce
            heartbeat_timeout=timedelta(seconds=heartbeat_timeout),
            retry_policy=_BACKOFF,
        )


class _Slots(CustomSlotSupplier):  # type: ignore[misc]
    def __init__(self, places: Places) -> None:
        self._places = places

    async def reserve_slot(self, ctx: object) -> Any:
        await self._places.take()
        return SlotPermit()

    def try_reserve_slot(self, ctx: object) -> Any:
        return SlotPermit() if self._places.try_take() else None

    def mark_slot_used(self, ctx: object) -> None:
        """It counts from when it was reserved."""

    def release_slot(self, ctx: object) -> None:
        self._places.add(1)


async def connect(config: Config) -> Any:
    key = config.api_key.get_secret_value().strip() or None
    ca, cert, cert_key = [await asyncio.to_thread(_pem, at) for at in (config.tls_ca, config.tls_cert, config.tls_key)]
    tls = TLSConfig(server_root_ca_cert=ca, client_cert=cert, client_private_key=cert_key)
    return await Client.connect(
        config.address,
        namespace=config.namespace,
        api_key=key,
        tls=tls if config.tls or key or ca or cert else False,
        runtime=_runtime(),
    )


def worker(client: Any, config: Config, perform: Callable[[str], Awaitable[None]]) -> Any:
    places, others = Places(config.step_concurrency), FixedSizeSlotSupplier(100)  # That is the SDK's default.

    async def beat() -> None:
        """A stop arrives as the answer to a heartbeat. The timeout is that of the host which began the step."""
        pause = min(config.poll_interval, activity.info().heartbeat_timeout.total_seconds() / 4)
        while True:
            activity.heartbeat()
            await asyncio.sleep(pause)

    async def attempt(name: str) -> None:
        beating = asyncio.create_task(beat())
        try:
            with places.holding():
                return await perform(name)
        except asyncio.CancelledError:  # a failure is retried elsewhere, unless the execution is over
            code, category = "host_stopping", "cancelled"
        except ParError as error:
            code, category = error.code, error.category
        finally:
            beating.cancel()
        last = code not in _PASSING and activity.info().attempt >= _ATTEMPTS
        raise ApplicationError(code, category, type=code, non_retryable=last, category=ApplicationErrorCategory.BENIGN)

    return Worker(
        client,
        task_queue=config.task_queue,
        workflows=[Step],
        activities=[activity.defn(name=_PERFORM)(attempt)],
        workflow_runner=UnsandboxedWorkflowRunner(),
        max_cached_workflows=0,  # so that no execution sticks to a worker that may die
        tuner=WorkerTuner.create_composite(
            activity_supplier=_Slots(places),
            workflow_supplier=others,
            local_activity_supplier=others,
            nexus_supplier=others,
        ),
        max_heartbeat_throttle_interval=timedelta(seconds=min(config.poll_interval, config.heartbeat_timeout / 4)),
        build_id="par-host",  # the default is a hash of every loaded module
    )


def reason(failure: BaseException) -> tuple[str, str]:
    """The code and the category of what ended an execution."""
    while failure.__cause__ and not isinstance(failure, ApplicationError):
        failure = failure.__cause__
    if isinstance(failure, ApplicationError) and failure.details:
        return failure.type, failure.details[0]
    return "execution_ended", "external_failure"


def is_queued(description: Any) -> bool:
    started, raw = PendingActivityState.PENDING_ACTIVITY_STATE_STARTED, description.raw_description
    for pending in raw.pending_activities:  # between two attempts, it is not on the queue yet
        return pending.state != started and not pending.HasField("next_attempt_schedule_time")
    return bool(raw.HasField("pending_workflow_task"))


@cache
def _runtime() -> Any:
    """No metrics, no reports about this machine, and no log lines past Python's logging."""
    return Runtime(telemetry=TelemetryConfig(logging=None), worker_heartbeat_interval=None)


def _pem(path: Path | None) -> bytes | None:
    try:
        return path.read_bytes() if path else None
    except OSError as error:
        cause = f"The TLS file {path} cannot be read: {error.strerror}."
        raise ParError(cause, remedy="Correct its path in [services.workflows].") from None
