"""What a model server's complaint means: its category, its code, and whether asking again can help."""

import math
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from par_host import Image, ModelRequest, ParError
from par_host.arguments import explained
from par_host.errors import ErrorCategory
from par_host.toolkit.wire_json import dumps, loads, well_formed

_KINDS: dict[str, tuple[ErrorCategory, bool, str]] = {
    "authentication_failed": ("permission_denied", False, "Check `api_key` in [providers.{provider}]."),
    "permission_denied": ("permission_denied", False, "Check that the key may use this model."),
    "quota_exceeded": ("permission_denied", False, "Waiting will not help: check the account's credit and limits."),
    "rate_limited": ("rate_limited", True, "Try again later, or make fewer calls at once."),
    "context_overflow": ("invalid_input", False, "Shorten the input, start a new session or use a larger model."),
    "request_too_large": ("invalid_input", False, "Send less: fewer or smaller images, or a shorter input."),
    "tool_use_failed": ("external_failure", True, "The model wrote a malformed tool call. Try again."),
    "unknown_model": (
        "invalid_input",
        False,
        "It may be misspelt or retired. Name a model that this server offers, as {provider}/<model>.",
    ),
    "not_found": ("invalid_input", False, "Check the model's name, and `base_url`, which usually ends in /v1."),
    "redirected": ("invalid_input", False, "Redirects are not followed: set `base_url` to the new address."),
    "invalid_request": ("invalid_input", False, "Check the agent's settings and [providers.{provider}]."),
    "timeout": ("timeout", True, "Try again."),
    "server_error": ("external_failure", True, "Try again later."),
}
_CODE_BY_STATUS = {
    401: "authentication_failed",
    402: "quota_exceeded",
    403: "permission_denied",
    404: "not_found",
    405: "not_found",
    408: "timeout",
    409: "server_error",
    413: "request_too_large",
    429: "rate_limited",
}
# The status that a label stands for, in an error that came inside a 200.
_STATUS_BY_LABEL = {
    "authentication|invalid_api_key": 401,
    "permission": 403,
    "not_found": 404,
    "request_too_large": 413,
    "overloaded": 529,
    "rate_limit|slow_down|resource_exhausted": 429,
    "invalid_|bad_?request|content_filter|content_policy": 400,
}
_QUOTA = r"insufficient_quota|credit_balance|spend_limit|usage_limit|billing_"
_OVERFLOW = (
    r"context_length_exceeded|exceed_context_size|prompt is too long|maximum (context|prompt|model) length"
    r"|exceeds? (the )?(\w+ ){0,2}context (size|window|length|limit)|input token count.{0,40}exceeds"
    r"|longer than the context length|prompt too long"
)
_BAD_INPUT_AS_500 = (
    r"(image|audio) input|unsupported content\[]\.type|image: unknown format|invalid json schema in format"
    r'|option "\w+" must be of type'
)
"""llama.cpp and Ollama answer 500 to these faults of a request, which no retry mends."""
_NO_MODEL = (
    r"model_not_found|model_decommissioned|deploymentnotfound|not_found_error model: |(unknown|invalid|no such) model\b"
    r"|\bmodels?\b.{0,120}(not found|not exist|not a valid|(is|been|was) (deprecated|retired|shut down)"
    r"|no longer (available|supported))|is not a valid model"
)
_REFUSED = {
    "tool": (
        r"invalid_function_parameters|schema for function|input_schema|function_?declarations",
        "Correct that tool's schema, or take the tool from the agent.",
    ),
    "api": (
        r"(use|only (supported )?(in|on|via|with)) (the )?/?(v1/responses|responses (api|endpoint))",
        'Set api = "responses" in [providers.{provider}], with a `base_url` that serves /responses.',
    ),
    "state": (
        r"encrypted.content|(invalid|corrupted).{0,20}signature|thinking.{0,80}cannot be modified",
        "Start a new session.",
    ),
    "schema": (
        r"response_format|text\.format|output_config\.format|schemas contains|compiled grammar|schema in format",
        "Simplify the output type.",
    ),
    "image": (
        r"(?<![a-z])images?(?![a-z])|multimodal|content must be a string|while downloading"
        r"|(?<![a-z])(pdf|audio)(?![a-z])|file_data|input_file|file (content|input)|\.document\."
        r"|(download|fetch|retrieve) (the )?(file|media|content)|could not be (fetched|downloaded)",
        "Send a sound JPEG or PNG image of a usual size, or choose a model that takes such images or files.",
    ),
    "text": (
        r"content_filter|content.policy|invalid_prompt|bio_policy|content exists risk",
        "Word the input differently.",
    ),
}
"""For `details["refused"]`: what a refusal is about, the words that show it, and the remedy. The first match counts."""
_FIELDS_OF_SETTING = {
    "max_tokens": r"max_(completion_|output_)?tokens",
    "reasoning_effort": r"(reasoning[_.])?effort|thinking\.type",
    "stop": r"stop(_sequences)?",
}


@explained
def classify_http_error(
    status: int | None, body: object, headers: Mapping[str, str], *, provider: str, secrets: Iterable[str]
) -> ParError:
    """The error for a response's body, parsed or as text. `status` is None for an error inside a 200."""
    error = _error_object(body)
    said = next((error[key] for key in ("message", "detail", "error") if error.get(key)), "")
    text = said if isinstance(said, str) else dumps(said).decode()
    nested = error["details"] if isinstance(error.get("details"), dict) else {}
    found = (error.get("code"), nested.get("error_code"), error.get("type"), error.get("status"))
    labels = [str(label) for label in found if isinstance(label, str | int) and label]
    meant = status or _status_meant(labels)
    code = _code(meant, " ".join(labels).lower(), text[:2000].lower())
    category, retryable, remedy = _KINDS[code]
    details: dict[str, Any] = {"status": meant}
    if code in ("invalid_request", "not_found"):
        for subject, (words, advice) in _REFUSED.items():
            if re.search(words, f"{' '.join(labels)} {text[:2000]}".lower()):
                details["refused"], remedy = subject, advice
                break
    if labels:
        details["provider_code"] = excerpt(labels[0], secrets)
    if isinstance(error.get("param"), str) and error["param"]:
        details["param"] = excerpt(error["param"], secrets)
    if isinstance(body, dict) and isinstance(body.get("request_id"), str):
        details["request_id"] = excerpt(body["request_id"], secrets)
    if (wait := retry_after(headers)) is not None:
        details["retry_after"] = wait
    if status:
        retryable = {"true": True, "false": False}.get(headers.get("x-should-retry", "").lower(), retryable)
    if code == "redirected":
        text = re.sub(r"(?<=//)[^/]*@|[?#].*", "", headers.get("location", ""))
    what = f"answered {status}" if status else "reported an error"
    quoted = excerpt(text, secrets).rstrip(".")
    return ParError(
        f"The provider {provider!r} {what}{': ' if quoted else ''}{quoted}.",
        category=category,
        code=code,
        remedy=remedy.format(provider=provider),
        retryable=retryable,
        details=details,
    )


def name_culprit(
    error: ParError, request: ModelRequest, fields: Mapping[str, Any], body: bytes, models: Sequence[str]
) -> None:
    """Make a refusal say which model to try, or which setting or image of the request it is about."""
    said = f"{error.details.get('param', '')} {error.message.partition(': ')[2]}"
    subject = error.details.get("refused")
    if subject == "schema" and request.output_schema is None:  # So the format is a field of the user's.
        subject = None
    if error.code == "unknown_model" and models:
        error.remedy = f"It may be misspelt or retired. Name a current model, such as {request.provider}/{models[0]}."
    elif error.code == "invalid_request" and subject is None:
        for name in [name for name in fields if name != "tools"]:
            if re.search(rf"(?<![\w-])({_FIELDS_OF_SETTING.get(name, re.escape(name))})(?!\w)", said):
                place = "the agent or the call" if name in request.settings else f"[providers.{request.provider}]"
                error.details |= {"refused": "setting", "setting": name}
                error.remedy = f"Change or remove `{name}` in {place}, or choose a model that takes it."
                break
    elif subject == "image":
        block = _block_at(said, body)
        for message in request.messages:
            for part in message.content:
                if isinstance(part, Image) and (part.url in said or f'{part.url.rpartition(",")[2]}"' in block):
                    error.details["part"] = part.digest


def _block_at(said: str, body: bytes) -> str:
    """The JSON of the block whose place a server names, as in `messages.2.content.1` or `input[2].content[1]`."""
    if not (place := re.search(r"(messages|input)[.\[]+(\d+)]?\.content[.\[]+(\d+)", said)):
        return ""
    try:
        return dumps(loads(body)[place[1]][int(place[2])]["content"][int(place[3])]).decode()
    except (LookupError, TypeError):
        return ""


def excerpt(text: str, secrets: Iterable[str]) -> str:
    """A server's words as one short, printable line with no markup and no secret."""
    if text.lstrip().startswith("<"):
        from html import unescape

        title = re.search(r"(?i)<title>([^<]+)</title>", text)
        text = unescape(title[1] if title else re.sub(r"<[^<>]*>", " ", text))
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        # A placeholder key such as "x" is hidden only where it stands alone.
        text = re.sub(re.escape(secret) if len(secret) > 5 else rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
    words = "".join(char if char.isprintable() else " " for char in well_formed(text[:2000])).split()
    line = " ".join("***" if "****" in word else word for word in words)  # servers mask only the middle of a key
    return line if len(line) <= 400 else f"{line[:400]}…"


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that the server asks us to wait, if it says so usably."""
    for name, scale in ("retry-after-ms", 1000), ("retry-after", 1):
        try:
            seconds = float(headers[name]) / scale
        except KeyError:
            continue
        except ValueError:
            seconds = _seconds_until(headers[name])
        if 0 <= seconds < math.inf:
            return seconds
    return None


def _seconds_until(date: str) -> float:
    from email.utils import mktime_tz, parsedate_tz

    try:
        return mktime_tz(parsed) - time.time() if (parsed := parsedate_tz(date)) else math.nan
    except (ValueError, OverflowError):
        return math.nan


def _error_object(body: object) -> dict[str, Any]:
    if isinstance(body, list) and body:
        body = body[0]
    if not isinstance(body, dict):
        return {"message": body}
    return body["error"] if isinstance(body.get("error"), dict) else body


def _status_meant(labels: list[str]) -> int:
    if numbers := [int(label) for label in labels if re.fullmatch("[45][0-9][0-9]", label)]:
        return numbers[0]
    joined = " ".join(labels).lower()
    return next((status for pattern, status in _STATUS_BY_LABEL.items() if re.search(pattern, joined)), 500)


def _code(status: int, labels: str, text: str) -> str:
    said = f"{labels} {text}"
    if "tool_use_failed" in labels or text.startswith("error parsing tool call"):
        return "tool_use_failed"
    if re.search(_QUOTA, labels) or (status == 400 and re.search("credit balance|(spend|usage) limit", text)):
        return "quota_exceeded"
    if status not in (401, 429) and re.search(_OVERFLOW, said):
        return "context_overflow"
    if (
        status in (400, 404, 410, 422)
        and re.search(_NO_MODEL, said)
        and not re.search(r"['`]\w+['`] is deprecated", said)
    ):
        return "unknown_model"
    if status == 500 and re.search(_BAD_INPUT_AS_500, said):
        return "invalid_request"
    other = "server_error" if status >= 500 else "invalid_request" if status >= 400 else "redirected"
    return _CODE_BY_STATUS.get(status, other)
