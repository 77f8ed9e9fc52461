"""Where to cut a text into passages."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from par_host import ParError

Span = tuple[int, int]
Whole = Callable[[str, int], Span]

_WORD = re.compile(r"\S+")
_VISIBLE = re.compile(r"\S")
_WORD_START = re.compile(r"(?<=\s)\S|(?<=[\u3002\uff01\uff1f])\S")
# Best first: a blank line, a line end, a sentence's end, a space. Each matches up to the last one in reach.
_BREAKS = [
    re.compile(f"(?s:.*)(?:{mark})")
    for mark in (
        r"(?=\n[^\S\n]*\n)",
        r"(?=\n)",
        r"""[.!?]["')\u201d\u2019]?(?=\s)|[\u3002\uff01\uff1f](?=[\s\S])""",
        r"(?=\s)",
    )
]


def chunk(text: str, kind: str, size: int, overlap: int) -> Iterator[Span]:
    """Start and end offsets. `size` and `overlap` count words for the kind `token`, and otherwise characters."""
    if kind not in _KINDS:
        raise ParError.unknown("chunker", kind, _KINDS)
    if not 0 <= overlap < size:
        message = f"Chunks of size {size} cannot overlap by {overlap}."
        raise ParError(message, code="invalid_chunking", remedy="Use an overlap from 0 to one less than the size.")
    return _KINDS[kind](text, size, overlap)


async def keep_whole() -> Whole | None:
    """A hook. Return a function from a text and a cut's offset to the span that it would break, or an empty one."""


def widened(text: str, spans: Iterable[Span], wholes: Sequence[Whole]) -> Iterator[Span]:
    last = None
    for start, end in spans:
        for whole in wholes:
            start, end = whole(text, start)[0], whole(text, end)[1]
        if (start, end) != last:
            yield (last := (start, end))


def _fixed(text: str, size: int, overlap: int) -> Iterator[Span]:
    for start in range(0, max(len(text) - overlap, 1), size - overlap):
        if _VISIBLE.search(text, start, end := min(start + size, len(text))):
            yield start, end


def _token(text: str, size: int, overlap: int) -> Iterator[Span]:
    words = _WORD.finditer(text)
    window: list[re.Match[str]] = []
    while fresh := list(islice(words, size - len(window))):
        window += fresh
        yield window[0].start(), window[-1].end()
        del window[: size - overlap]


def _recursive(text: str, size: int, overlap: int) -> Iterator[Span]:
    last = len(text.rstrip())
    start = end = 0
    while found := _VISIBLE.search(text, end):
        fresh = found.start()
        # What is repeated begins at a word, unless a word was cut, and leaves room for something new.
        earliest = max(start + 1, end - overlap, fresh - size + 1)
        if word := _WORD_START.search(text, earliest, end):
            start = word.start()
        else:
            start = min(earliest, fresh) if fresh == end else fresh
        end = last if last - start <= size else _cut(text, max(start + overlap, fresh) + 1, start + size)
        end = start + len(text[start:end].rstrip())
        yield start, end


def _cut(text: str, earliest: int, latest: int) -> int:
    for pattern in _BREAKS:
        if found := pattern.match(text, earliest, latest + 1):
            return found.end()
    return latest


_KINDS = {"fixed": _fixed, "token": _token, "recursive": _recursive}
