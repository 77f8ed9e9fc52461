"""Files on the Hugging Face hub. Runs in the child.

The hub's client finds a file and holds the user's token. The transfer is ours, because the client's cannot
resume in a later process and leaves a partial file behind at every kill.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from huggingface_hub import get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.constants import HF_HUB_DOWNLOAD_TIMEOUT
from huggingface_hub.utils import build_hf_headers

from par_host import ParError
from par_providers.models.local.names import FORMS

_CHUNK = 1 << 20


@dataclass(frozen=True)
class HubFile:
    repo: str
    name: str
    size: int
    etag: str

    @classmethod
    def find(cls, repo: str, name: str) -> Self:
        with _explained(repo, name):
            found = get_hf_file_metadata(hf_hub_url(repo, name))
            if not found.size or not found.etag:
                raise ValueError("the answer gives no size or no version")
            return cls(repo, name, found.size, found.etag)

    def place(self, folder: Path) -> Path:
        """Named by version, so that the bytes of two versions are never joined."""
        return folder / hashlib.sha256(f"{self.name} {self.etag}".encode()).hexdigest()[:16]

    def missing(self, folder: Path) -> int:
        place = self.place(folder)
        return max(0, self.size - (place.stat().st_size if place.exists() else 0))

    def download(self, folder: Path, progress: Callable[[int], None] = lambda done: None) -> Path:
        """Add what the folder still lacks of this file, and verify the whole."""
        place = self.place(folder)
        with place.open("ab") as file:
            if file.tell() < self.size:
                for offset, chunk in self._chunks(file.tell()):
                    if offset < file.tell():  # the server ignored the range
                        file.truncate(file.seek(offset))
                    file.write(chunk)
                    file.flush()
                    progress(min(file.tell(), self.size))
            os.fsync(file.fileno())
        if not self._is_intact(place):
            place.unlink()
            raise ParError(
                f"{self.repo}/{self.name} arrived damaged, and was discarded.",
                category="external_failure",
                code="download_failed",
                remedy="Run it again. If that fails too, see what a proxy or HF_ENDPOINT serves.",
            )
        return place

    def _chunks(self, start: int) -> Iterator[tuple[int, bytes]]:
        with _explained(self.repo, self.name):
            headers = {**build_hf_headers(), "Accept-Encoding": "identity"}
            if start:
                headers["Range"] = f"bytes={start}-"
            url, timeout = hf_hub_url(self.repo, self.name), HF_HUB_DOWNLOAD_TIMEOUT
            with get_session().stream("GET", url, headers=headers, timeout=timeout, follow_redirects=True) as response:
                response.raise_for_status()
                offset = start if response.status_code == 206 else 0
                for chunk in response.iter_bytes(_CHUNK):
                    yield offset, chunk
                    offset += len(chunk)
                    if offset > self.size:
                        return
            if offset < self.size:
                raise ConnectionError("the transfer ended early")

    def _is_intact(self, place: Path) -> bool:
        if place.stat().st_size != self.size:
            return False
        if not re.fullmatch("[0-9a-f]{64}", self.etag):  # only a large file's version is its SHA-256
            return True
        with place.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == self.etag


@contextmanager
def _explained(repo: str, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's exception classes differ between its versions
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            raise ParError(
                f"The hub has no {name} in {repo}, or does not let you read it (HTTP {status}).",
                code="unknown_model",
                remedy=f"For a private or gated model, set HF_TOKEN. {FORMS}",
            ) from error
        # An HTTP error's own text may hold a signed URL.
        cause = f"HTTP {status}" if status else str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        raise ParError(
            f"{repo}/{name} could not be downloaded: {cause}.",
            category="external_failure",
            code="download_failed",
            remedy="Check the network and run it again; it continues where it stopped. Offline, name a .gguf file.",
            retryable="Offline" not in type(error).__name__,
        ) from error
