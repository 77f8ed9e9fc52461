"""`fork`, `verify` and `delete`."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from par_host import ALL_SCOPES, Damage, Invocation, ParError, printable
from par_plugins.commands.sessions.output import Failures, named, say
from par_plugins.commands.shell.maintenance import confirm, whole_host
from par_plugins.commands.shell.terminal import brief, count, note

_DELETED_AT_ONCE = 100
"""Deletions that run together share a commit and one scrub of the store."""


async def fork(invocation: Invocation) -> None:
    """Copy a session up to an event, and print the new id."""
    args = invocation.args
    async with invocation.sessions_host() as host:
        child = await host.sessions.fork(args.source, args.at, args.id, scope=args.scope)
        await host.sessions.close(child)
    say(invocation, child.id)


@dataclass
class _Finding:
    id: str
    damage: Sequence[Damage] = ()
    salvaged_as: str | None = None
    error: str | None = None
    """Why it could not be verified, or not salvaged."""
    scope: str | None = None
    """None if the caller named the session by its id alone."""

    def __str__(self) -> str:
        return named(self.id, self.scope)


async def verify(invocation: Invocation) -> int:
    """Read whole logs, and report damage by id and position."""
    args, failures = invocation.args, Failures()
    findings = []
    async with invocation.sessions_host() as host:
        ids = [(id, args.scope) for id in dict.fromkeys(args.ids)]
        ids = ids or [(header.id, header.scope) async for header in host.sessions.headers(scope=args.scope)]
        for id, scope in ids:
            finding = _Finding(id, scope=None if scope is ALL_SCOPES else scope)
            try:
                finding.damage = [*(found := await host.sessions.verify(id, scope=scope))]
                if old := getattr(found, "unchecked", None):
                    span = f"{count(len(old), 'event')} from seq {old[0]} to {old[-1]}"
                    note(printable(f"{finding}: no checksum on {span}, so a change that leaves one valid is not seen."))
                if finding.damage and args.salvage:
                    finding.salvaged_as = (await host.sessions.salvage(id, scope=scope)).id
            except ParError as error:
                if args.ids or error.code != "session_not_found":  # else it was deleted since the listing
                    finding.error = str(error)
                    failures.report(error, f"{finding}: ")
            if finding.damage or finding.error:
                findings.append(finding)
                if not args.json:
                    _show(invocation, finding)
    if args.json:
        invocation.print_json(findings)
    damaged = sum(bool(finding.damage) for finding in findings)
    unread = f", {len(findings) - damaged:,} not verified" if len(findings) > damaged else ""
    note(f"{count(len(ids), 'session')}: {damaged:,} damaged{unread}.")
    if damaged and not args.salvage:
        note("With --salvage, what is readable of each is copied to a new session.")
    return 1 if damaged else failures.exit_code


def _show(invocation: Invocation, finding: _Finding) -> None:
    for damage in finding.damage:
        place = "header" if damage.seq is None else f"seq {damage.seq}"
        say(invocation, f"{finding}: {place}: {brief(damage.cause, 400)}")
    if finding.salvaged_as:
        say(invocation, f"{finding}: salvaged as {finding.salvaged_as}")


async def delete(invocation: Invocation) -> int:
    """Delete sessions for good, with their children. Their forks stay."""
    args, failures = invocation.args, Failures()
    ids = list(dict.fromkeys(args.ids))
    async with whole_host(invocation) as host:  # any plugin may listen for `SessionDeleted`
        errors: dict[str, ParError] = {}

        async def is_missing(id: str) -> bool:
            try:
                await host.sessions.tip(id, scope=args.scope)
            except ParError as error:
                return error.code == "session_not_found"
            return False

        async def delete_one(id: str) -> None:
            try:
                await host.sessions.delete(id, scope=args.scope)
            except ParError as error:
                errors[id] = error

        await confirm(invocation, f"Delete {count(len(ids), 'session')} ({brief(', '.join(ids))}), with any children?")
        unknown = {id for id in ids if await is_missing(id)}
        for start in range(0, len(ids), _DELETED_AT_ONCE):
            await asyncio.gather(*map(delete_one, ids[start : start + _DELETED_AT_ONCE]))
        deleted = len(ids)
        for id, error in errors.items():
            may_have_gone = id not in unknown and error.code in ("session_not_found", "session_in_use")
            if not (may_have_gone and await is_missing(id)):  # Otherwise it went with a parent that was named too.
                failures.report(error)
                deleted -= 1
    note(f"Deleted {count(deleted, 'session')}.")
    return failures.exit_code
