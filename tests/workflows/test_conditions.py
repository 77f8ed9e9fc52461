import random

import pytest

from par_host import ParError
from par_host.testing.workflows.definitions import VALUES
from par_providers.workflows.conditions import holds, references

NAMES = {**VALUES, "odd": "\ud800 x"}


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
    assert holds('odd matches "x$"', NAMES)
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
