"""The `[plugins.server]` table."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr, field_validator, model_validator

from par_host import DEFAULT_SCOPE

Name = Annotated[str, Field(min_length=1, max_length=256, pattern=r"^[^\x00-\x1f\x7f]+$")]


def _host(text: str) -> str:
    if not re.fullmatch(r"\*|[\w.-]+|\[[0-9a-fA-F:.]+\]", text):
        raise ValueError('It must be a name with no scheme or port, such as "agents.example.com", or "*"')
    return text.lower()


def _origin(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z][\w+.-]*://[\w.:\[\]-]+/?", text):
        raise ValueError('It must be a scheme and a host with no path, such as "https://app.example.com"')
    return text.lower().rstrip("/")


class Token(BaseModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    token: SecretStr = Field(description="What the client sends after `Authorization: Bearer`.")
    scope: Name = Field(default=DEFAULT_SCOPE, description="The tenant, outside which it finds nothing.")
    roles: list[Name] = Field(default=[], description="The roles in which it decides approvals.")
    all_scopes: bool = Field(default=False, description="True makes it an operator's, which reaches every scope.")

    @field_validator("token")
    @classmethod
    def _fits_a_header(cls, token: SecretStr) -> SecretStr:
        if not re.fullmatch(r"[!-~]+", text := token.get_secret_value().strip()):
            raise ValueError("It must not be empty, and must be ASCII with no spaces")
        return SecretStr(text)

    @model_validator(mode="after")
    def _has_one_reach(self) -> Self:
        if self.all_scopes and self.scope != DEFAULT_SCOPE:
            raise ValueError("It takes `scope` or `all_scopes`, not both")
        return self


class Config(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    host: str = Field(default="127.0.0.1", min_length=1, description="Where `par serve` listens.")
    port: int = Field(default=8000, ge=0, le=65535, description="Its port. 0 is any free one.")
    tokens: dict[Name, Token] = Field(default={}, description="By name. With none, only this machine is served.")
    local_roles: list[Name] = Field(default=[], description="The caller's roles when there are no tokens.")
    agents: list[str] | None = Field(default=None, description="Those that clients may run. By default, all.")
    allowed_hosts: list[Annotated[str, AfterValidator(_host)]] = Field(
        default=[], description="Names that the Host header may have, besides loopback's."
    )
    allowed_origins: list[Annotated[str, AfterValidator(_origin)]] = Field(
        default=[], description="Other sites whose pages may call it."
    )
    max_body_bytes: int = Field(default=10_000_000, ge=1, description="The largest request body.")
    client_timeout: float = Field(default=30, gt=0, description="Seconds that a client may stall, sending or reading.")
    keep_alive: float = Field(default=15, gt=0, description="Seconds of silence after which a stream gets a comment.")
    drain_timeout: float = Field(default=30, ge=0, description="Seconds that running requests get at shutdown.")

    @field_validator("tokens")
    @classmethod
    def _differ(cls, tokens: dict[str, Token]) -> dict[str, Token]:
        if len({each.token.get_secret_value() for each in tokens.values()}) < len(tokens):
            raise ValueError("Two of them have the same token")
        return tokens
