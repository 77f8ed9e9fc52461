"""What every session storage checks, and the errors that its protocol names."""

from par_host import ParError, RecordBatch


def check_counts(**counts: object) -> None:
    for name, count in counts.items():
        if type(count) is not int or count < 0:
            raise _refused(f"`{name}` cannot be {count!r}.", "Use a whole number, 0 or more.")


def check_batch(batch: RecordBatch) -> None:
    """Refuse what could be stored but not read back the same."""
    for number in (batch.start, batch.updated_at, 0 if batch.wake_at is None else batch.wake_at):
        if type(number) is not int or not -(2**63) <= number < 2**63:
            raise _refused(f"A batch cannot hold {number!r}.", "Use whole numbers for seqs and times.")
    for seq, record in enumerate(batch.records, batch.start):
        if not _is_line(record):
            raise _refused(
                f"Record {seq} of the session {batch.header.id!r} is not one line of valid Unicode.",
                "Escape NUL, CR, LF and lone surrogates.",
            )


def tail_conflict(batch: RecordBatch, stored: int | None) -> ParError | None:
    """Why the batch does not fit a session of `stored` records (None if it is missing), if it does not."""
    session_id, expected = batch.header.id, 0 if batch.create else stored
    if batch.create and stored is not None:
        return ParError(
            f"The session {session_id!r} exists already.", code="session_exists", remedy="Open it, or use another id."
        )
    if batch.start == expected:
        return None
    found = "no longer exists" if expected is None else f"continues at seq {expected}"
    return ParError(
        f"A write begins at seq {batch.start}, but the session {session_id!r} {found}.",
        category="external_failure",
        code="seq_conflict",
        remedy="Close the session and open it again.",
        details={"expected": expected},
    )


def lease_lost(session_id: str) -> ParError:
    return ParError(
        f"The lease on the session {session_id!r} is not held.",
        category="external_failure",
        code="lease_lost",
        remedy="Open the session again.",
    )


def session_corrupt(session_id: str, damage: str) -> ParError:
    return ParError(
        f"The session {session_id!r} is damaged: {damage}.",
        category="external_failure",
        code="session_corrupt",
        remedy="Restore the session from a backup, or delete it.",
    )


def _is_line(record: str) -> bool:
    try:
        return not ("\n" in record or "\r" in record or "\0" in record) and (record.isascii() or bool(record.encode()))
    except UnicodeEncodeError:
        return False


def _refused(message: str, remedy: str) -> ParError:
    return ParError(message, code="storage_failure", remedy=remedy)
