"""The way to one URL: its proxy, its TLS context and its headers. It is imported at the first request."""

import re
import ssl
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from urllib.parse import quote, unquote_to_bytes, urlsplit

from par_host import ParError
from par_host.toolkit.http import errors
from par_host.toolkit.http.connection import Connection, DirectConnection, Request, Url
from par_host.toolkit.http.sockets import Sockets
from par_host.toolkit.network import proxy_for, tls_context


class Target(ABC):
    """The requests to one URL. A subclass says what carries them."""

    proxy: str | None = None
    keeps_connections = True

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        try:
            self._url, netloc = _parsed(url)
        except ValueError:
            raise errors.LocalProtocolError from None
        every = {"host": netloc, "user-agent": "par-host", "accept-encoding": "gzip"}
        every |= {name.lower(): value for name, value in headers.items()}
        self._headers = _encoded(every)

    @abstractmethod
    def connection(self) -> Connection: ...

    def request(self, body: bytes, timeouts: Mapping[str, float], more: Mapping[str, str] | None = None) -> Request:
        every = self._headers | _encoded(more) if more else self._headers
        return Request(b"POST", self._url, [*every.items()], body, timeouts)

    def died_idle(self, error: Exception) -> bool:
        """Whether a reused connection may fail so because it had died while it was idle."""
        dropped = errors.ReadError, errors.WriteError, errors.RemoteProtocolError
        return self.keeps_connections and isinstance(error, dropped)


class Route(Target):
    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        super().__init__(url, headers)
        self.proxy = proxy_for(self._url.scheme.decode(), *self._url.address)
        is_secure = self._url.scheme == b"https" or (self.proxy or "").startswith("https:")
        tls = tls_context() if is_secure else None
        self._connect = _through(self.proxy, tls) if self.proxy else partial(DirectConnection, Sockets(), tls)

    def connection(self) -> Connection:
        return self._connect()


def _through(proxy: str, tls: ssl.SSLContext | None) -> Callable[[], Connection]:
    import httpcore

    from par_host.toolkit.http.proxied import ProxiedConnection

    try:
        via, parts = httpcore.URL(**_parsed(proxy)[0]._asdict()), urlsplit(proxy)
        if parts.scheme in ("socks5", "socks5h"):
            import_module("socksio")
        elif parts.scheme not in ("http", "https"):
            raise ValueError(parts.scheme)
    except (ValueError, ImportError):
        raise ParError(
            "The proxy that the environment names cannot be used.",
            code="invalid_proxy",
            remedy='Correct https_proxy, http_proxy or all_proxy. SOCKS needs `pip install "httpx[socks]"`.',
        ) from None
    login = unquote_to_bytes(parts.username or ""), unquote_to_bytes(parts.password or "")
    own_tls = tls if parts.scheme == "https" else None
    return partial(ProxiedConnection, tls, httpcore.Proxy(via, login if any(login) else None, ssl_context=own_tls))


def _encoded(headers: Mapping[str, str]) -> dict[bytes, bytes]:
    return {name.encode(): value.encode() for name, value in headers.items()}


def _parsed(url: str) -> tuple[Url, str]:
    """The URL in ASCII, and its Host header. Importing httpx for this would add a tenth to a cold start."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    if not host.isascii():
        host = import_module("idna").encode(host, uts46=True).decode()
    if not re.fullmatch(r"[\w.:%-]+", host):
        raise ValueError(url)
    port = None if parts.port == {"http": 80, "https": 443}.get(parts.scheme) else parts.port
    target = quote((parts.path or "/") + (parts.query and f"?{parts.query}"), safe="!$%&'()*+,/:;=?@[]~")
    netloc = (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
    return Url(parts.scheme.encode(), host.encode(), port, target.encode()), netloc
