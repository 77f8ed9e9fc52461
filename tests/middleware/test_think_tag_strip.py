from random import Random

import pytest

from support.guards import shredded, stream


@pytest.mark.parametrize(
    ("options", "given", "text", "reasoning"),
    [
        (True, "<think>a</think>\n\nb <reasoning>c</reasoning>d", "b d", "ac"),
        (True, "b<think>a</thi", "b", "a</thi"),
        (True, "a</think> b", "b", "a"),
        (True, "1 < 2 <thin", "1 < 2 <thin", ""),
        ({"tags": ["x"]}, "<x>a</x><think>", "<think>", "a"),
        ({"keep_reasoning": False}, "a</think>b<think>c", "b", ""),
        (False, "<think>a", "<think>a", ""),
    ],
)
async def test_at_every_split(options, given, text, reasoning):
    cases = [[given[:cut], given[cut:]] for cut in range(len(given))]
    assert {(m.text, m.reasoning) for m, _ in await stream("think_tag_strip", cases, options)} == {(text, reasoning)}


async def test_a_stream_equals_the_whole():
    random, words = Random(1), ["<think>", "</think>", "<reasoning>", "</reasoning>", "<", "</th", "a", " ", "\n"]
    results = await stream("think_tag_strip", [shredded(random, words) for _ in range(1000)])
    assert any(message.reasoning and message.text for message, _ in results)


async def test_only_a_possible_tag_is_held():
    [(_, events)] = await stream("think_tag_strip", [["a <b", " <t", "o"]])
    assert [event.text for event in events] == ["a <b", " ", "<to"]
