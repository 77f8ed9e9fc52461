"""Documents, audio and images as parts of a message."""

import base64
import os
import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import field
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic.json_schema import SkipJsonSchema

from par_host.arguments import explained
from par_host.errors import ParError
from par_host.services.values import value_type

_MEDIA_TYPE = re.compile(r"[a-z0-9][\w.+-]{0,63}/[a-z0-9][\w.+-]{0,126}", re.ASCII)
_TEXT = re.compile(r"text/.*|.*\+(json|xml)|application/(x-)?(json|jsonl|ndjson|xml|yaml|toml|javascript|sql|sh)")
_OFFICE = "application/vnd.openxmlformats-officedocument."
_FORMATS = {
    "application/pdf": ("pdf", rb".{0,1024}?%PDF-"),
    "image/png": ("png", rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": ("jpg", rb"\xff\xd8\xff"),
    "image/gif": ("gif", rb"GIF8[79]a"),
    "image/webp": ("webp", rb"RIFF....WEBP"),
    "audio/wav": ("wav", rb"(RIFF|RF64)....WAVE"),
    "audio/mpeg": ("mp3", rb"ID3[\x02-\x04]|\0*\xff[\xe0-\xff]"),
    "audio/ogg": ("ogg", rb"OggS\0"),
    "audio/flac": ("flac", rb"fLaC|ID3[\x02-\x04]"),
    "audio/mp4": ("m4a", rb"....ftyp"),
    "application/zip": ("zip", rb"PK(\x03\x04|\x05\x06)"),
    # With a password, an Office file is in another container, which its loader reports.
    f"{_OFFICE}wordprocessingml.document": ("docx", rb"PK\x03\x04|\xd0\xcf\x11\xe0"),
    f"{_OFFICE}spreadsheetml.sheet": ("xlsx", rb"PK\x03\x04|\xd0\xcf\x11\xe0"),
    f"{_OFFICE}presentationml.presentation": ("pptx", rb"PK\x03\x04|\xd0\xcf\x11\xe0"),
}
"""The usual extension of each type that is checked, and how its bytes begin."""
_ALIASES = {
    **dict.fromkeys(("audio/x-wav", "audio/wave", "audio/vnd.wave"), "audio/wav"),
    "application/x-pdf": "application/pdf",
    "audio/mp3": "audio/mpeg",
    "audio/x-flac": "audio/flac",
    "audio/x-m4a": "audio/mp4",
    "image/jpg": "image/jpeg",
}
_UNKNOWN = "application/octet-stream"
_NOT_TEXT = re.compile(rb"%PDF-\d|\x89PNG|\xff\xd8\xff|PK\x03\x04|[^\0]*\0")
_WIDE_MARKS = (b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff")
_LARGE_IMAGE = 2**16
"""The length of a URL above which an image is stored as a file."""


@value_type(frozen=True, slots=True)
class Image:
    """An image, as an http(s) or `data:` URL."""

    url: str

    @classmethod
    @explained
    def from_bytes(cls, data: bytes, media_type: str) -> Self:
        return cls(f"data:{media_type};base64,{base64.b64encode(data).decode()}")

    @property
    def digest(self) -> str:
        """What names this image in an error's `details["part"]`."""
        return _digest(self.url.encode(errors="replace"), 10)

    @property
    def label(self) -> str:
        """What stands for it in a text."""
        return "[image]"

    def as_stored(self) -> "Image | File":
        """A `File` if it holds many bytes, since a session keeps those apart from its events."""
        if len(self.url) > _LARGE_IMAGE and (head := re.match(r"data:(image/[a-z0-9.-]{1,64});base64,", self.url)):
            with suppress(ValueError):
                data = base64.b64decode(self.url[head.end() :], validate=True)
                _check_size("The image", len(data))
                return File._of(data, head[1], "")
        return self


class _Content:
    __slots__ = ("data", "fetch", "text")

    def __init__(self) -> None:
        self.data: bytes | None = None
        self.fetch: Callable[[str], Awaitable[bytes]] | None = None
        self.text: str | None = None


@value_type(frozen=True, slots=True)
class File:
    """A document, a recording or a picture. One that comes from a session loads its bytes only when it is `read`."""

    MAX_BYTES: ClassVar = 50 * 2**20

    media_type: str
    name: str
    size: int
    digest: str
    """It names the bytes: in a session, and in an error's `details["part"]`."""
    _content: SkipJsonSchema[Any] = field(default_factory=_Content, init=False, repr=False, compare=False)

    @classmethod
    @explained
    def from_bytes(cls, data: bytes, media_type: str | None = None, name: str = "") -> Self:
        """Without a type, the name and the bytes tell it. Raises `file_too_large` and `invalid_file`."""
        if not isinstance(name, str) or len(name) > 255 or re.search("[\0-\x1f\x7f\ud800-\udfff]", name):
            raise _invalid("A file's name must be one line of at most 255 characters.", "Give it another.")
        what = f"The file {name!r}" if name else "The file"
        if not isinstance(data, bytes | bytearray | memoryview):
            raise _invalid(f"{what} was given as a {type(data).__name__}.", "Give its bytes.")
        _check_size(what, len(data))
        if not (data := bytes(data)):
            raise _invalid(f"{what} is empty.", "Check that all of it was read.")
        kind, _, parameters = str(media_type or _UNKNOWN).lower().partition(";")
        if not _MEDIA_TYPE.fullmatch(kind := kind.strip()):
            raise _invalid(f"{what} has the type {kind[:100]!r}.", 'Give a media type, such as "application/pdf".')
        kind = _guessed(data, name) if kind == _UNKNOWN else kind
        kind = _ALIASES.get(kind, kind)
        if _TEXT.fullmatch(kind):
            charset = re.search(r'charset="?(?!utf-?8|us-ascii)([\w-]{1,40})', parameters, re.ASCII)
            fits = _is_text(data) or bool(charset and charset[1].startswith("utf-16"))
            kind += f";charset={charset[1]}" if charset else ""
        else:
            fits = kind not in _FORMATS or bool(re.match(_FORMATS[kind][1], data, re.DOTALL))
        if not fits:
            raise _invalid(f"{what} is said to be {kind}, and its bytes are not.", "Give its real type.")
        return cls._of(data, kind, name)

    @classmethod
    @explained
    def from_base64(cls, text: str, media_type: str | None = None, name: str = "") -> Self:
        """As `from_bytes`. The text may be a `data:` URL, which then gives the type."""
        if head := re.match(r"data:([^,]{0,300}?);base64,", text, re.IGNORECASE):
            text, media_type = text[head.end() :], media_type or head[1]
        try:
            data = base64.b64decode("".join(text.split()), validate=True)
        except ValueError:
            what = f"The file {name[:255]!r}" if name else "The file"
            raise _invalid(f"{what} is not in base64.", "Encode its bytes so, with padding.") from None
        return cls.from_bytes(data, media_type, name)

    @classmethod
    @explained
    def from_path(cls, path: str | os.PathLike[str], media_type: str | None = None) -> Self:
        """As `from_bytes`, named after the last part of the path."""
        try:
            with open(path, "rb") as opened:
                data = opened.read(cls.MAX_BYTES + 1)
        except (OSError, ValueError) as error:
            cause = f"The file {os.fspath(path)!r} cannot be read: {getattr(error, 'strerror', error)}."
            raise ParError(cause, code="unreadable_file", remedy="Check its path and its permissions.") from None
        return cls.from_bytes(data, media_type, "".join(c if c.isprintable() else " " for c in Path(path).name))

    @classmethod
    def from_part(cls, part: Mapping[str, Any], fetch: Callable[[str], Awaitable[bytes]] | None = None) -> Self:
        """From an event's `{"file": ...}`. `fetch(digest)` gives the bytes."""
        try:
            file = cls(part["media_type"], part["name"], part["size"], part["file"])
        except (LookupError, TypeError):
            raise _invalid("This part is no file.", "Give one with `file`, `media_type`, `name` and `size`.") from None
        file._content.fetch = fetch
        return file

    @classmethod
    def _of(cls, data: bytes, media_type: str, name: str) -> Self:
        file = cls(media_type, name, len(data), cls.digest_of(data))
        file._content.data = data
        return file

    @staticmethod
    @explained
    def digest_of(data: bytes) -> str:
        return _digest(data, 25)

    def to_part(self) -> dict[str, Any]:
        """As an event holds it."""
        return {"file": self.digest, "media_type": self.media_type, "name": self.name, "size": self.size}

    @property
    def is_text(self) -> bool:
        return bool(_TEXT.fullmatch(self.media_type.partition(";")[0]))

    @property
    def is_document(self) -> bool:
        """Whether it is no picture, sound or video, and so should have a `text`."""
        return self.is_text or not self.media_type.startswith(("image/", "audio/", "video/"))

    @property
    def extension(self) -> str:
        """That of its type, or else of its name."""
        return _FORMATS[self.media_type][0] if self.media_type in _FORMATS else Path(self.name).suffix[1:].lower()

    @property
    def label(self) -> str:
        """What stands for it in a text."""
        return f"[{' '.join(filter(None, ['file', self.name]))}: {self.media_type}, {self.size:,} bytes]"

    @property
    def tokens(self) -> int:
        """A guess at what a model counts for it, on the high side. It needs no bytes, and so knows no pages."""
        if self.is_text:
            return self.size // 3 + 1
        if self.media_type.startswith("image/"):
            return 1500
        # A page of 50 kB costs its text and its picture, and a second of sound, of 16 kB or more, up to 32 tokens.
        return 1500 + (min(self.size // 20, 100_000) if self.is_document else self.size // 500)

    @property
    def is_loaded(self) -> bool:
        return self._content.data is not None

    @property
    def data(self) -> bytes:
        """The bytes, once they are loaded. They are for every file that a provider gets."""
        if self._content.data is None:
            cause = f"The bytes of {self.label} are not here."
            raise ParError(cause, code="file_not_found", remedy="Get them with `read`, or `sessions.read_file`.")
        return self._content.data  # type: ignore[no-any-return]

    async def read(self) -> bytes:
        """The bytes. Raises `file_not_found` if their session has lost them."""
        if not self.is_loaded and self._content.fetch:
            self._content.data = await self._content.fetch(self.digest)
        return self.data

    async def text(self) -> str:
        """A document's text, by the loader for its type. Raises `unsupported_file`, and what the loader does."""
        if self._content.text is None:
            from importlib import import_module  # The toolkit builds on this module.

            self._content.text = await import_module("par_host.toolkit.file_text").text_of(self)
        return self._content.text  # type: ignore[no-any-return]

    def with_text(self, text: str, name: str | None = None) -> "File":
        """A text file to put in its place, as after a mask."""
        file = File._of(text.encode(errors="replace") or b"\n", "text/plain", self.name if name is None else name)
        file._content.text = text
        return file


def _digest(data: bytes, length: int) -> str:
    """In letters, since a mask could take a run of hexadecimal digits for a phone number."""
    from hashlib import sha256

    return base64.b32encode(sha256(data).digest()[:length]).decode()


def _is_text(data: bytes) -> bool:
    return data.startswith(_WIDE_MARKS) or not _NOT_TEXT.match(data)


def _guessed(data: bytes, name: str) -> str:
    from mimetypes import MimeTypes

    extension, is_text = Path(name).suffix[1:].lower(), _is_text(data)
    for kind, (usual, _) in _FORMATS.items():
        if extension == usual:
            return kind
    listed = MimeTypes().types_map[True].get(f".{extension}")  # Unlike the module's own table, it is the same anywhere.
    if is_text:
        return listed if listed and _TEXT.fullmatch(listed) else "text/plain"
    found = (kind for kind, (_, start) in _FORMATS.items() if re.match(start, data, re.DOTALL))
    return listed or (_UNKNOWN if extension and data.startswith(b"PK") else next(found, _UNKNOWN))


def _check_size(what: str, size: int) -> None:
    if size > File.MAX_BYTES:
        cause = f"{what} is over the limit of {File.MAX_BYTES // 2**20} MB."
        raise ParError(cause, code="file_too_large", remedy="Split it, or send a smaller one.")


def _invalid(cause: str, remedy: str) -> ParError:
    return ParError(cause, code="invalid_file", remedy=remedy)
