"""The tools that take a text."""

import re
from json import JSONDecodeError, loads
from typing import Annotated, Literal, NoReturn
from urllib.parse import quote, unquote_plus

from pydantic import BeforeValidator

from par_host import ParError

MAX_JSON_LENGTH = 1_000_000
MAX_JSON_DEPTH = 64
_JSON_TOKEN = r'"(?:[^"\\]|\\.)*+"|\[\s*+\]|\{\s*+\}|[\[\]{},:]|[^\s\[\]{},:]+'


def _plain_name(name: object) -> object:
    return name.strip().lower().replace("-", "") if isinstance(name, str) else name


def echo(text: str) -> str:
    """Return the text unchanged."""
    return text


def hash_text(
    text: str, algorithm: Annotated[Literal["sha256", "sha1", "md5"], BeforeValidator(_plain_name)] = "sha256"
) -> dict[str, str]:
    """Hash a text's UTF-8 bytes, giving hexadecimal."""
    import hashlib

    return {"hash": hashlib.new(algorithm, text.encode(), usedforsecurity=False).hexdigest(), "algorithm": algorithm}


def string_stats(text: str) -> dict[str, int]:
    """Count a text's characters, words and lines."""
    return {"characters": len(text), "words": len(text.split()), "lines": len(text.splitlines())}


def url_encode(text: str, decode: bool = False) -> str:
    """Percent-encode a text for use in a URL, or decode one."""
    try:
        return unquote_plus(text, errors="strict") if decode else quote(text, safe="")
    except UnicodeError:
        raise _invalid("The escapes do not spell UTF-8 text.", "Pass whole UTF-8 sequences, such as %C3%A9.") from None


def json_format(json: str) -> str:
    """Check a JSON text and indent it."""
    if len(json) > MAX_JSON_LENGTH:
        raise _invalid(f"The JSON is longer than {MAX_JSON_LENGTH} characters.", "Format it in parts.")
    json = json.removeprefix("\N{BYTE ORDER MARK}")
    try:
        loads(json, parse_int=str, parse_constant=_no_constant)
    except JSONDecodeError as error:
        message = f"Invalid JSON at line {error.lineno}, column {error.colno}: {error.msg}."
        raise _invalid(message, "Use double quotes, close every bracket, and leave out trailing commas.") from None
    except RecursionError:
        raise _too_deep() from None
    return _indented(json)


def _indented(json: str) -> str:
    """Only white space changes: writing out parsed values would round numbers and drop repeated keys."""
    parts, depth = [], 0
    for token in re.findall(_JSON_TOKEN, json):
        if token in ("[", "{", ","):
            depth += token != ","
            if depth > MAX_JSON_DEPTH:
                raise _too_deep()
            token += "\n" + "  " * depth
        elif token in ("]", "}"):
            depth -= 1
            token = "\n" + "  " * depth + token
        elif token == ":":
            token = ": "
        elif token[0] in "[{":
            token = token[0] + token[-1]
        parts.append(token)
    return "".join(parts)


def _no_constant(name: str) -> NoReturn:
    raise _invalid(f"Invalid JSON: {name} is not a JSON value.", "Write null, or put it in double quotes.")


def _too_deep() -> ParError:
    return _invalid(f"The JSON is nested more than {MAX_JSON_DEPTH} deep.", "Format it in parts.")


def _invalid(message: str, remedy: str) -> ParError:
    return ParError(message, code="invalid_arguments", remedy=remedy)
