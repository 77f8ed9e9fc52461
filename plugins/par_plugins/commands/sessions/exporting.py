"""`export`."""

import io
import os
import re
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from par_host import Invocation, ParError, TraceLineage
from par_plugins.commands.sessions.transcript import markdown

# JSON may hold these as they are, but they drive terminals, or end a line for some readers.
_ESCAPED = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


async def export(invocation: Invocation) -> None:
    """Write a session as JSON Lines or Markdown, in UTF-8."""
    args = invocation.args
    async with invocation.sessions_host() as host:
        if args.format == "markdown":
            lines = markdown(host, await host.session_query.query(TraceLineage(args.id, scope=args.scope)))
        else:
            lines = host.sessions.export(args.id, scope=args.scope)
            lines = (_ESCAPED.sub(lambda match: f"\\u{ord(match[0]):04x}", line) async for line in lines)
        try:
            if args.output == "-":
                await _write(lines, invocation.stdout)
            else:
                with _replacing(Path(args.output)) as file:
                    await _write(lines, file)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise ParError(
                f"{'Standard output' if args.output == '-' else args.output} cannot be written: {error.strerror}.",
                category="external_failure",
                remedy="Give -o a file in a folder that exists, that you may write to and that has room.",
            ) from error


async def _write(lines: AsyncIterator[str], file: TextIO) -> None:
    if isinstance(file, io.TextIOWrapper):
        file.reconfigure(encoding="utf-8", newline="\n")
    async for line in lines:
        file.write(f"{line}\n")
    file.flush()


@contextmanager
def _replacing(path: Path) -> Iterator[TextIO]:
    """A file that takes the place of `path` once it is whole."""
    if path.exists() and not path.is_file():  # a pipe or device must not be replaced
        with path.open("w", encoding="utf-8") as file:
            yield file
        return
    path = Path(os.path.realpath(path))
    descriptor, draft = tempfile.mkstemp(prefix=".par-export-", dir=path.parent)
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            yield file
            os.fsync(descriptor)
        with suppress(OSError):  # a new file stays its owner's alone
            shutil.copymode(path, draft)
        os.replace(draft, path)
    except BaseException:
        Path(draft).unlink(missing_ok=True)
        raise
