import random

import pytest

from par_host import ParError
from par_providers.workflows.conditions import holds, references

NAMES = {
    "n": 10,
    "ten": " 10\n",
    "said": "False",
    "text": "Order A-17 is late",
    "none": None,
    "tags": ["a", 2],
    "order": {"total": 9.5, "note": None},
    "json": '{"ok": true, "list": []}',
    "is-new": True,
    "odd": "\ud800 x",
}
TRUE = """
n == 10 and n != 11 and n >= 10 and n <= 1e1 and n > -1
ten == 10 and ten > 9 and ten > "9" and ten != "10"
"2026-01-02" < "2026-02-01"
{{ order.total }} < 10
order.missing.deeper == null and none != 0 and none != false and true != 1
said == false and not said
is-new and json.ok
true or false and false
not (true and false) and not n == 11
"a" in tags and "2" in tags and "b" not in tags and n in [1, n,]
text contains "late" and "Late" not in text and none not in text and 1 not in none
order has "note" and not order has "x" and json has "ok" and not none has "x" and "total" in order
empty(none) and empty(json.list) and empty(" ") and empty("[]") and not empty(0)
len(tags) == 2 and len(text) == 18 and len(none) == 0 and len(json) == 2
text matches "[A-Z]-\\d+" and text matches '(?i)^order' and not text matches "^late" and n matches "^10$"
odd matches "x$"
none == null or none > 1
tags == ["a", 2]
"""


@pytest.mark.parametrize("condition", TRUE.strip().splitlines())
def test_what_holds(condition):
    assert holds(condition, NAMES) is True
    assert holds(f"not ({condition})", NAMES) is False


@pytest.mark.parametrize("condition", ["text > 1", "none < 1", "tags < tags", "true > 0", "len(n)", "1 in n"])
def test_an_ill_typed_condition_fails(condition):
    with pytest.raises(ParError) as raised:
        holds(condition, NAMES)
    assert raised.value.code == "condition_failed"


@pytest.mark.parametrize(
    "condition",
    [
        *("", "n = 1", "n ==", "(n", "n)", "1 < n < 3", "n + 1", "n && n", "'open", "[1 2]", "[", "len", "n not 1"),
        *("print(1)", "1e999", "'{{n}}' == 1", "text matches text", "text matches '('", r"text matches '(a)\1'"),
        *("text matches '(a{1000}){1000}'", "(" * 400 + "n" + ")" * 400, "not " * 33 + "n", "len(" * 300 + "n"),
        *("[" * 900, "n or " * 500 + "n"),
    ],
    ids=lambda text: text[:20],
)
def test_a_malformed_condition_is_refused(condition):
    with pytest.raises(ParError) as raised:
        references(condition)
    assert raised.value.code == "invalid_condition"


def test_the_limits_are_generous():
    assert holds("(" * 32 + "n" + ")" * 32, NAMES)
    assert holds("n and " * 499 + "n", NAMES)


def test_a_pattern_does_not_backtrack():
    assert not holds("x matches '^(a+)+$'", {"x": "a" * 100_000 + "!"})


def test_random_logic_agrees_with_python():
    dice = random.Random(2)

    def made(depth):
        if depth == 0:
            a, b = dice.randint(-2, 2), dice.randint(-2, 2)
            return dice.choice([(f"{a} < {b}", a < b), (f"{a} == '{b}'", a == b), (f"{a} not in [{b}]", a != b)])
        (a, x), (b, y), (c, z) = (made(dice.randrange(depth)) for _ in range(3))
        return dice.choice(
            [(f"({a} or {b} and {c})", x or (y and z)), (f"(not {a} and {b} or {c})", (not x and y) or z)]
        )

    for _ in range(300):
        condition, value = made(4)
        assert holds(condition, {}) is value, condition


def test_any_text_is_decided_or_refused():
    dice, seen = random.Random(3), set()
    values = [*NAMES, "order.total", "1", "'a'", "'\ud800'", "null", "[]", "len(tags)", "9" * 5000]
    signs = ["==", "<", "in", "not in", "has", "contains", "matches", "and", "or", "(", ")", "[", ",", "{{", '"']
    for _ in range(3000):
        words = [dice.choice(signs if at % 2 else values) for at in range(dice.randint(1, 5))]
        try:
            seen.add(holds(" ".join(words), NAMES))
        except ParError as error:
            seen.add(error.code)
    assert seen == {True, False, "invalid_condition", "condition_failed"}
