"""A person's word on a tool step that was cut off, and may or may not have had its effect."""

from par_host import Context, ParError, now_ms
from par_providers.workflows.outcomes import facts
from par_providers.workflows.run_log import RunLog
from par_providers.workflows.step_log import StepLog, step_id


async def resolve(ctx: Context, seen: RunLog, paths: list[str], step: str, action: str) -> None:
    if action not in ("retry", "skip", "fail"):
        raise ParError(f"{action!r} does not resolve a step.", remedy='Give "retry", "skip" or "fail".')
    header, path = seen.header, _path(seen, paths, step)
    # Under the run's lease, so that no pass can miss it. Due first, so that no crash can.
    async with ctx.sessions.exclusive(header.id, scope=header.scope) as run:
        has_ended = RunLog.of(header, await run.snapshot_events()).has_ended
        async with ctx.sessions.exclusive(step_id(header, path), scope=header.scope) as session:
            log = StepLog.of(await session.snapshot_events())
            if has_ended or log.end or log.result or not log.called:
                cause = f"The step {path!r} was not cut off, or was resolved already."
                raise ParError(cause, code="nothing_to_resolve", remedy="Resume the run.")
            run.append(
                "workflow/resolve", {"step": path, "action": action}, wake_at=None if header.parent else now_ms()
            )
            await ctx.sessions.flush(run)
            if header.parent:
                await ctx.runs.wake(header.id, scope=header.scope)
            if action == "retry":
                session.append("step/resolved", {}, status="running")
            elif action == "skip":
                log.finish(session, "completed", output=None)
            else:
                cause = "Its tool was cut off, and the step was resolved as failed."
                error = ParError(cause, category="external_failure", code="outcome_unknown")
                log.finish(session, "failed", error=facts(path, error))


def _path(run: RunLog, paths: list[str], step: str) -> str:
    named = [step] if step in paths else [path for path in paths if path.rpartition(".")[2] == step]
    if len(named) == 1:
        return named[0]
    if paths:
        remedy = f"Name one of these by its path: {', '.join(paths[:20])}."
    else:
        remedy = f"It is {run.status}.{' If its process died, resume it.' * (run.status == 'running')}"
    cause = f"The run {run.header.id!r} has {'several unresolved steps' if named else 'no unresolved step'} {step!r}."
    raise ParError(cause, code="nothing_to_resolve", remedy=remedy)
