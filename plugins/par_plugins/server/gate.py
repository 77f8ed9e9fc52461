"""Who is calling, and from where."""

import hashlib
import hmac
import re
from functools import lru_cache

from starlette.datastructures import Headers
from starlette.requests import HTTPConnection

from par_host import ALL_SCOPES, Caller, Context, ParError
from par_host.toolkit.network import is_loopback, numeric_address
from par_plugins.server.config import Config
from par_plugins.server.errors import denied

_HOST = re.compile(r"(\[[0-9a-f:.]+\]|[\w.-]+)(:\d{1,5})?")
_is_loopback = lru_cache(32)(is_loopback)


class Gate:
    def __init__(self, ctx: Context, config: Config) -> None:
        self._ctx, self._config, self._jwts = ctx, config, None
        self._callers = [
            (
                _digest(each.token.get_secret_value()),
                Caller(name, ALL_SCOPES if each.all_scopes else each.scope, (*each.roles,), staff=bool(each.roles)),
            )
            for name, each in config.tokens.items()
        ]
        if config.jwt:
            from par_plugins.server.jwts import Jwts

            self._jwts = Jwts(config.jwt)
        self._authenticates = bool(config.tokens or config.jwt)
        ctx.on_ready(self.authenticates)

    def authenticates(self) -> bool:
        """Once true it stays so, or the server would be open after the plugin with the hook has stopped."""
        self._authenticates = self._authenticates or self._ctx.hooks.has("authenticate")
        return self._authenticates

    def check(self, peer: str, headers: Headers) -> None:
        """For every request: where it comes from, and which site's page sent it."""
        config, host, is_open = self._config, headers.get("host", "").lower(), not self.authenticates()
        if is_open and (not _is_loopback(peer) or "forwarded" in headers or "x-forwarded-for" in headers):
            raise tokens_required("This server has no tokens, so it answers only its own machine, and no proxy.")
        name = match[1] if (match := _HOST.fullmatch(host)) else ""
        numeric = not is_open and numeric_address(name)  # a page can point only its own name at this server
        if not (_is_loopback(name) or numeric or {name, "*"} & {*config.allowed_hosts}):
            remedy = "Add its name to `allowed_hosts` in [plugins.server]."
            raise denied(f"The host {host[:100]!r} is not served here.", "host_not_allowed", remedy)
        origin = headers.get("origin")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}", *config.allowed_origins):
            remedy = "Add it to `allowed_origins` in [plugins.server]."
            raise denied(f"Pages of {origin[:100]!r} may not call this server.", "origin_not_allowed", remedy)

    async def identify(self, request: HTTPConnection) -> Caller:
        """By a static token, or else a hook, or else as a JWT."""
        if not self.authenticates():
            return Caller("operator", ALL_SCOPES, tuple(self._config.local_roles))
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        token = token.strip() if scheme.lower() == "bearer" else ""
        given = _digest(token)  # digests are of one length, and all are compared, so time tells nothing
        if found := [who for digest, who in self._callers if hmac.compare_digest(digest, given)]:
            return found[0]
        for mount, who in await self._ctx.hooks.collect("authenticate", request):
            if isinstance(who, Caller):
                return who
            if who is not None:
                cause = f"The authenticate hook of {mount!r} returned a {type(who).__name__}."
                raise ParError(cause, category="internal", code="hook_failed", remedy="Return a Caller, or None.")
        if token and self._jwts and (who := await self._jwts.caller(token)):
            return who
        raise denied("The token is missing or wrong.", "unauthorized", "Send `Authorization: Bearer <token>`.")


def tokens_required(cause: str) -> ParError:
    return denied(cause, "tokens_required", 'Add a [plugins.server.tokens.<name>] table with token = "${PAR_TOKEN}".')


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
