"""`openai`: OpenAI's own service, or any server that speaks Chat Completions."""

import os
import re
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, SecretStr, field_validator

from par_host import Context, ModelProvider, ModelRequest, ModelResponse, ParError, plugin
from par_providers.support.chat_completions import ChatCompletions

VENDOR_URL = "https://api.openai.com/v1"


class Config(BaseModel):
    base_url: str = Field(VENDOR_URL, repr=False, description="It looks like http://localhost:8080/v1.")
    api_key: SecretStr = SecretStr("")
    connect_timeout: float = Field(5, gt=0, allow_inf_nan=False, description="It is in seconds.")
    timeout: float = Field(600, gt=0, allow_inf_nan=False, description="It is in seconds.")
    max_connections: int = Field(256, ge=1)
    max_tokens_field: str = Field("max_completion_tokens", min_length=1)
    echo_reasoning: bool = True
    stream_usage: bool = True
    headers: dict[str, SecretStr] = {}
    body: dict[str, Any] = {}

    @field_validator("base_url")
    @classmethod
    def _is_a_url(cls, url: str) -> str:
        url = url.strip() or VENDOR_URL
        try:
            parts = urlsplit(url)
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and " " not in parts.hostname:
                return url
        except ValueError:
            pass  # its message may quote a password
        raise ValueError("This is not an http or https URL")

    @field_validator("headers")
    @classmethod
    def _are_headers(cls, headers: dict[str, SecretStr]) -> dict[str, SecretStr]:
        for name, value in headers.items():
            if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) or not _fits_header(value.get_secret_value()):
                raise ValueError("A header's name or value has a character that HTTP does not allow")
            if name.lower() in ("content-length", "transfer-encoding"):
                raise ValueError(f"The provider sets {name!r} itself")
        return headers

    @field_validator("body")
    @classmethod
    def _leaves_ours(cls, body: dict[str, Any]) -> dict[str, Any]:
        if ours := sorted(body.keys() & {"model", "messages", "tools", "stream"}):
            raise ValueError(f"The provider sets {ours[0]!r} itself")
        return body


class _Unusable:
    """Stands in when there is no key to call with, so that a composition may mount a provider that it never uses."""

    def __init__(self, cause: str, code: str, remedy: str) -> None:
        self._cause, self._code, self._remedy = cause, code, remedy

    async def check(self, model_name: str) -> None:
        raise self._error()

    async def complete(self, request: ModelRequest) -> ModelResponse:
        raise self._error()

    def _error(self) -> ParError:
        return ParError(self._cause, category="permission_denied", code=self._code, remedy=self._remedy)


def _fits_header(value: str) -> bool:
    return value.isascii() and value.strip().isprintable()


@plugin
async def openai(ctx: Context, config: Config) -> AsyncIterator[ModelProvider]:
    url = urlsplit(config.base_url)
    is_vendor = (url.scheme, url.hostname) == ("https", urlsplit(VENDOR_URL).hostname)
    key = config.api_key.get_secret_value().strip()
    if is_vendor and not key:  # OpenAI's key goes to no other server unasked
        key = os.environ.get("OPENAI_API_KEY", "").strip()
    headers = {name.lower(): value.get_secret_value().strip() for name, value in config.headers.items()}
    if is_vendor and not key and "authorization" not in headers:
        remedy = f"Set OPENAI_API_KEY in the environment, or `api_key` in [providers.{ctx.name}]."
        yield _Unusable(f"The provider {ctx.name!r} has no API key.", "missing_api_key", remedy)
    elif not _fits_header(key):
        cause = f"The API key of the provider {ctx.name!r} has a line break or a character outside ASCII."
        yield _Unusable(cause, "authentication_failed", "Copy the key again.")
    else:
        client = ChatCompletions(**{**dict(config), "api_key": key, "headers": headers})
        try:
            yield client
        finally:
            await client.aclose()
