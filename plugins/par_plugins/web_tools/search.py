"""The back ends of `web_search`."""

import json
import re
from html import unescape
from typing import Literal, Self
from urllib.parse import urlencode, urlsplit

from pydantic import BaseModel, ConfigDict, Field, SecretStr, model_validator

from par_plugins.web_tools.addresses import Guard
from par_plugins.web_tools.client import Client, failure

BRAVE_URL = "https://api.search.brave.com/res/v1/web/search"
_TRUSTED = Guard(everything=True)


class Search(BaseModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    backend: Literal["searxng", "brave"] = Field(description="Which API the server speaks.")
    url: str = Field("", description="The SearXNG server, or a stand-in for Brave's endpoint. It is trusted.")
    api_key: SecretStr = Field(SecretStr(""), description="Brave's key, or a bearer token for SearXNG's proxy.")

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if self.url or self.backend == "searxng":
            parts = urlsplit(self.url.strip())
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or "@" in parts.netloc:
                raise ValueError("url must start with https:// or http://, name a host, and hold no password")
        if not re.fullmatch(r"[!-~]*", self._key()):
            raise ValueError("api_key must be ASCII without spaces; copy it again")
        if self.backend == "brave" and not self._key():
            raise ValueError("Brave needs an api_key")
        return self

    async def ask(self, client: Client, query: str, count: int) -> list[dict[str, str]]:
        url = urlsplit(self.url.strip() or BRAVE_URL)
        headers = {"Accept": "application/json"}
        if brave := self.backend == "brave":
            headers["X-Subscription-Token"] = self._key()
            fields = {"q": query, "count": str(count)}
            remedy = "The operator must check the url and api_key in [plugins.web_tools.search]."
        else:
            headers |= {"Authorization": f"Bearer {self._key()}"} if self._key() else {}
            fields = {"q": query, "format": "json"}
            url = url._replace(path=url.path.rstrip("/").removesuffix("/search") + "/search")
            remedy = "The operator must check [plugins.web_tools.search], and that SearXNG's search.formats has json."
        url = url._replace(query="&".join(filter(None, (url.query, urlencode(fields)))))
        reply = await client.get(url.geturl(), _TRUSTED, headers)
        reply.require_success("The search back end", remedy)
        try:
            answer = json.loads(reply.body)
            if brave:  # it leaves out `web` when nothing matches, and marks up its texts
                found = answer["web"]["results"] if "web" in answer or answer["type"] != "search" else []
                rows = [(_plain(hit.get("title")), hit.get("url"), _plain(hit.get("description"))) for hit in found]
            else:
                rows = [(hit.get("title"), hit.get("url"), hit.get("content")) for hit in answer["results"]]
            return [
                {"title": (title or "")[:1000], "url": link, "snippet": (snippet or "")[:1000]}
                for title, link, snippet in rows
                if link
            ][:count]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            problem = "is over max_bytes" if reply.truncated else "is not a list of results"
            raise failure(f"The search back end's reply {problem}.", "unreadable_content", remedy) from None

    def _key(self) -> str:
        return self.api_key.get_secret_value().strip()


def _plain(text: str | None) -> str:
    return unescape(re.sub(r"</?strong>", "", text or ""))
