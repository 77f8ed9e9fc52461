"""Bytes as text, for files and pages whose encoding someone else chose."""

import codecs
import re
from contextlib import suppress

from par_host.arguments import explained
from par_host.errors import ParError

_TOSS_UP = 0.9
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_CHARSET = re.compile(r"""(?:charset|encoding)\s*=\s*["']?([\w-]{1,40})""", re.I | re.A)
_DECLARATION = re.compile(r"<(?:meta|\?xml)\s[^<>]*", re.I)
# Python has codecs that are no character sets, such as punycode and unicode_escape.
_WEB_CODECS = ("utf-8", "utf-16", "cp", "iso", "koi8", "mac", "gb", "big5", "euc", "shift_jis", "tis")
_SUPERSETS = {
    "ascii": "cp1252",
    "iso8859-1": "cp1252",
    "gb2312": "gb18030",
    "gbk": "gb18030",
    "shift_jis": "cp932",
    "euc_kr": "cp949",
    "utf-16": "utf-16-le",
}


@explained
def decode_text(data: bytes, encoding: str | None = None) -> str | None:
    """The text without its byte-order mark, or None for binary data. Bytes that `encoding` lacks become U+FFFD."""
    encoding = encoding or detect_encoding(data)
    return data.decode(encoding, "replace").removeprefix("\ufeff") if encoding else None


@explained
def detect_encoding(data: bytes, *, strict: bool = False) -> str | None:
    """The name of the likeliest codec, or None for binary data. With `strict`, a toss-up raises a `ParError`."""
    import chardet

    best, *others = chardet.detect_all(
        data.replace(b"\x1b[", b"  "),  # A terminal's colour codes would count as signs of binary data.
        ignore_threshold=True,
        encoding_era=chardet.EncodingEra.MODERN_WEB,  # Short texts are often mistaken for DOS and Mac code pages.
        max_bytes=len(data) + 1,  # The first accent may be in the last line.
        prefer_superset=True,
        compat_names=False,
    )
    name = best["encoding"]
    if name and data.startswith(codecs.BOM_UTF8):
        return "utf-8-sig"
    if name and not name.startswith("utf") and _is_damaged_utf8(data, name):
        return "utf-8"
    for other in others if strict else ():
        rival = other["confidence"] > _TOSS_UP * best["confidence"] and other["encoding"]
        if name and rival and rival != "utf-8" and data.decode(name, "replace") != data.decode(rival, "replace"):
            cause = f"It is not valid UTF-8, and its encoding could as well be {name} as {rival}."
            raise ParError(cause, code="unknown_encoding", remedy="Save it as UTF-8, or name its `encoding`.")
    return name


@explained
def declared_encoding(markup: bytes, content_type: str = "") -> str | None:
    """The codec that a Content-Type header names, or else the start of an HTML or XML text."""
    if markup.startswith(_MARKS):  # In the HTML standard, a byte-order mark overrules any declaration.
        return None
    tags = _DECLARATION.findall(markup[:4096].decode("latin-1"))
    tags = [tag for tag in tags if "utf-16" not in tag.lower()]  # A tag that reads as ASCII cannot be UTF-16.
    for label in _CHARSET.findall(" ".join([content_type, *tags])):
        with suppress(LookupError):
            name = codecs.lookup(label).name
            if (name := _SUPERSETS.get(name, name)).startswith(_WEB_CODECS):
                return name
    return None


def _is_damaged_utf8(data: bytes, guess: str) -> bool:
    """The detector rules UTF-8 out for one invalid byte, and its next guess would garble the rest of the text."""
    kept = data.decode(errors="ignore")
    sound, damaged = len(kept) - len(kept.encode("ascii", "ignore")), len(data.decode(errors="replace")) - len(kept)
    # Short East Asian and Thai texts often form valid UTF-8 by chance, and so may a letter before a closing quote.
    return damaged > 0 and sound >= (damaged + 1 if guess.startswith(("cp125", "iso8859")) else 4 * damaged)
