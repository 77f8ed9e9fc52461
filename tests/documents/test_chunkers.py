import random
from itertools import pairwise

import pytest

from par_host import ParError
from par_plugins.documents.chunkers import chunk

PIECES = [
    "a",
    "word",
    "é😀",
    "x" * 45,
    " ",
    " ",
    " ",
    ". ",
    '?" ',
    "\n",
    "\n\n",
    "\n \n",
    " " * 50,
    "\t",
    "文。",
    "\xa0",
]


def texts(text, *settings):
    return [text[start:end] for start, end in chunk(text, *settings)]


@pytest.mark.parametrize("kind", ["fixed", "token", "recursive"])
def test_chunks_cover_the_text_within_their_size_and_overlap(kind):
    measure = (lambda text: len(text.split())) if kind == "token" else len
    for seed in range(1500):
        rng = random.Random(seed)
        text = "".join(rng.choices(PIECES, k=rng.randrange(40)))
        size = rng.randint(1, 8 if kind == "token" else 60)
        overlap = rng.randrange(size)
        spans = list(chunk(text, kind, size, overlap))
        covered = {index for span in spans for index in range(*span)}
        assert all(index in covered or character.isspace() for index, character in enumerate(text)), seed
        for start, end in spans:
            assert 0 <= start < end <= len(text) and text[start:end].strip() and measure(text[start:end]) <= size, seed
        for (start, end), (next_start, next_end) in pairwise(spans):
            assert start < next_start and end < next_end, seed
            shared = measure(text[next_start:end])
            exact = kind == "token" or (kind == "fixed" and next_start == start + size - overlap)
            assert shared == overlap if exact else shared <= overlap, seed


@pytest.mark.parametrize(
    ("text", "settings", "expected"),
    [
        ("abcdefgh", ("fixed", 4, 1), ["abcd", "defg", "gh"]),
        (" a b\nc  d e ", ("token", 3, 1), ["a b\nc", "c  d e"]),
        ("One.\n\nTwo.\nThree four", ("recursive", 15, 0), ["One.", "Two.\nThree four"]),
        ("One\nTwo. Three four", ("recursive", 15, 0), ["One", "Two. Three four"]),
        ("One. Two three four", ("recursive", 15, 0), ["One.", "Two three four"]),
        ("one two three four", ("recursive", 13, 6), ["one two three", "three four"]),
        ("abcdefgh", ("recursive", 4, 1), ["abcd", "defg", "gh"]),
        ("一二。三四五。六", ("recursive", 5, 0), ["一二。", "三四五。六"]),
    ],
)
def test_where_each_kind_cuts(text, settings, expected):
    assert texts(text, *settings) == expected


@pytest.mark.parametrize(
    ("settings", "code"),
    [(("fixd", 5, 0), "unknown_chunker"), (("fixed", 5, 5), "invalid_chunking"), (("token", 0, 0), "invalid_chunking")],
)
def test_impossible_settings_are_refused(settings, code):
    with pytest.raises(ParError) as caught:
        chunk("text", *settings)
    assert caught.value.code == code
