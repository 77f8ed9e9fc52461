"""From bytes to text, and from HTML to what a reader sees."""

import codecs
import re
from collections import Counter
from contextlib import suppress
from html.parser import HTMLParser

from par_plugins.web_tools.client import Reply, failure

_MARKS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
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
_BINARY = re.compile(r"(image|audio|video|font)/(?!svg)|application/(pdf|zip|gzip)")
_UNSEEN = {"script", "style", "noscript", "template", "svg"}
_BLOCK = re.compile(
    r"address|article|aside|blockquote|br|button|caption|d[dlt]|details|div|figcaption|figure|footer|form|h[1-6r]"
    r"|header|li|main|nav|[ou]l|option|p|pre|section|summary|table|tr"
)


def decode(reply: Reply) -> str:
    text = reply.body.decode(_charset(reply), errors="replace")
    if "\0" in text[:1024] or _BINARY.match(_media_type(reply)):
        message = f"The content is not text (HTTP {reply.status}, {_media_type(reply)[:100] or 'no type'})."
        raise failure(message, "unreadable_content", "Use the URL of an HTML or text version.")
    return text


def is_html(reply: Reply) -> bool:
    kind = _media_type(reply)
    return "html" in kind if kind else b"<" in reply.body[:100]


def readable(html: str) -> tuple[str, str]:
    """The title and the text."""
    reader = _Reader()
    # The parser raises on unknown marked sections, and on numeric references of thousands of digits.
    html = re.sub(r"&#\d{20,}+;?", "\N{REPLACEMENT CHARACTER}", html.replace("<![", "<!-["))
    reader.feed(html + "<br>")  # flushes the last text; `close` takes quadratic time over unfinished tags
    reader.handle_endtag("p")  # a page that was cut inside a tag swallows that <br>
    return " ".join("".join(reader.title).split()), "\n".join(reader.lines)


def _media_type(reply: Reply) -> str:
    return reply.headers.get("content-type", "").partition(";")[0].strip().lower()


def _charset(reply: Reply) -> str:
    for mark, name in _MARKS.items():
        if reply.body.startswith(mark):
            return name
    declared = [reply.headers.get("content-type", "")]
    if is_html(reply) or "xml" in _media_type(reply):
        tags = _DECLARATION.findall(reply.body[:4096].decode("latin-1"))
        declared += [tag for tag in tags if "utf-16" not in tag.lower()]  # legible as ASCII, so it is not UTF-16
    for label in _CHARSET.findall(" ".join(declared)):
        with suppress(LookupError):
            name = codecs.lookup(label).name
            if (name := _SUPERSETS.get(name, name)).startswith(_WEB_CODECS):
                return name
    try:
        codecs.getincrementaldecoder("utf-8")().decode(reply.body, final=not reply.truncated)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8"


class _Reader(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.title: list[str] = []
        self.lines: list[str] = []
        self._line: list[str] = []
        self._open: Counter[str] = Counter()
        self._unseen = 0

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._separate(tag)
        self._open[tag] += 1
        self._unseen += tag in _UNSEEN

    def handle_endtag(self, tag: str) -> None:
        self._separate(tag)
        if self._open[tag]:
            self._open[tag] -= 1
            self._unseen -= tag in _UNSEEN

    def handle_data(self, data: str) -> None:
        if not self._unseen:
            (self.title if self._open["title"] else self._line).append(data)

    def _separate(self, tag: str) -> None:
        if tag in ("td", "th"):
            self._line.append(" ")
        elif _BLOCK.fullmatch(tag):
            line, self._line = "".join(self._line), []
            if line := line.rstrip().lstrip("\r\n") if self._open["pre"] else " ".join(line.split()):
                self.lines.append(line)
