"""Text files as people save them, and `${NAME}` values from the environment or a .env file."""

import codecs
import io
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from par_host.errors import ParError

MAX_FILE_BYTES = 4 * 2**20
_REFERENCE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_]\w*)(?::-([^}]*))?\})?")


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with a byte-order mark as PowerShell writes it, with any line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        raise ParError(f"{path} does not exist.", remedy="Correct the path, or write one with `par init`.") from None
    except OSError as error:
        raise ParError(f"{path} cannot be read ({error.strerror}).", remedy="Name a file that you may read.") from None
    if len(data) > MAX_FILE_BYTES:
        raise ParError(f"{path} is over the limit of 4 MB.", remedy="Check that it is the file you meant.")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ParError(f"Line {line} of {path} is not UTF-8.", remedy="Save the file as UTF-8.") from None
    if "\0" in text:
        raise ParError(f"{path} holds NUL bytes.", remedy="Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


@dataclass
class Environment:
    """The process's variables, then those of the .env file in `folder`. Neither is ever changed."""

    folder: Path

    def expand(self, text: str) -> str:
        return _REFERENCE.sub(self._value, text)

    def _value(self, match: re.Match[str]) -> str:
        name, default = match.groups()
        if match[0] == "$${":
            return "${"
        if name is None or "${" in (default or ""):
            raise ParError(
                "It has a ${ that is not ${NAME} or ${NAME:-default}; these do not nest.",
                remedy="Correct it, or write $${ for those two characters.",
            )
        value = os.environ.get(name) or self._file.get(name, os.environ.get(name))
        if default is not None:
            return value or default
        if value is None:
            raise ParError(
                f"The environment variable {name} is not set.",
                remedy=f"Set it, add it to {self.folder / '.env'}, or write ${{{name}:-default}}.",
            )
        return value

    @cached_property
    def _file(self) -> dict[str, str]:
        path = self.folder / ".env"
        if not path.is_file():
            return {}
        from dotenv.parser import parse_stream

        values = {}
        for binding in parse_stream(io.StringIO(read_text(path))):
            if binding.error:  # the line is not quoted, since it may hold a secret
                text = binding.original.string
                line = binding.original.line + text[: len(text) - len(text.lstrip())].count("\n")
                raise ParError(f"Line {line} of {path} cannot be read.", remedy="Write NAME=value, and close quotes.")
            if binding.key and binding.value is not None:
                values[binding.key] = binding.value
        return values
