"""The `calculator` tool: recursive descent over fractions, so that nothing is rounded until it has to be."""

import math
import operator
import re
from collections.abc import Callable
from decimal import Context, Decimal, DecimalException, Inexact, InvalidOperation, Overflow, Underflow
from fractions import Fraction
from typing import Any

from par_host import ParError

MAX_LENGTH = 10_000
MAX_DEPTH = 100
MAX_DIGITS = 4_000
_LIMIT = 10**MAX_DIGITS
_SHOWN, _KEPT = 15, 60  # significant digits of a rounded value, in the answer and on the way to it

_NUMBER = re.compile(r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?")
_TOKEN = re.compile(rf"{_NUMBER.pattern}|\*\*|//|\w+|\S")
_SPELLINGS = str.maketrans({"\N{MULTIPLICATION SIGN}": "*", "\N{DIVISION SIGN}": "/", "\N{MINUS SIGN}": "-"})
_SUMS = {"+": operator.add, "-": operator.sub}
_PRODUCTS = {"*": operator.mul, "/": operator.truediv, "//": operator.floordiv, "%": operator.mod}


def calculator(expression: str) -> str:
    """Evaluate an arithmetic expression, such as (2 + 3) * 4."""
    if len(expression) > MAX_LENGTH:
        raise _error(f"The expression is longer than {MAX_LENGTH} characters.", "Work it out in parts.")
    try:
        return _Evaluation(expression).answer()
    except ZeroDivisionError:
        raise _error("Division by zero.") from None
    except (OverflowError, DecimalException):
        raise _error(f"A number would have more than {MAX_DIGITS} digits.", "Use smaller numbers.") from None


class _Evaluation:
    def __init__(self, expression: str) -> None:
        self._tokens = ["", *reversed(_TOKEN.findall(expression.translate(_SPELLINGS).strip().removesuffix("=")))]
        self._depth = 0
        self._exact = True

    def answer(self) -> str:
        value = self._sum()
        self._expect("")
        if not self._exact:
            return _rounded(value, _SHOWN)
        context = _context(MAX_DIGITS)
        full = context.divide(value.numerator, value.denominator)
        if value.denominator == 1 or (not context.flags[Inexact] and len(f"{full:f}") <= 100):
            return f"{full:f}"
        return _rounded(value, max(_SHOWN, full.adjusted() + 7))  # the whole part is never rounded

    def _sum(self) -> Fraction:
        return self._chain(_SUMS, self._product)

    def _product(self) -> Fraction:
        return self._chain(_PRODUCTS, self._factor)

    def _chain(self, operators: dict[str, Any], operand: Callable[[], Fraction]) -> Fraction:
        value = operand()
        while self._tokens[-1] in operators:
            value = self._bounded(Fraction(operators[self._tokens.pop()](value, operand())))
        return value

    def _factor(self) -> Fraction:
        """A sign binds less tightly than a power, and powers group from the right."""
        if self._depth > MAX_DEPTH:
            raise _error(f"The expression is nested more than {MAX_DEPTH} deep.", "Work it out in parts.")
        self._depth += 1
        if self._tokens[-1] in _SUMS:
            value = -self._factor() if self._tokens.pop() == "-" else self._factor()
        else:
            value = self._atom()
            if self._tokens[-1] in ("**", "^"):
                self._tokens.pop()
                value = self._bounded(self._power(value, self._factor()))
        self._depth -= 1
        return value

    def _atom(self) -> Fraction:
        token = self._tokens.pop()
        if token == "(":
            value = self._sum()
            self._expect(")")
            return value
        if not _NUMBER.fullmatch(token):
            raise _unexpected(token)
        return self._bounded(Fraction(_context(MAX_LENGTH).create_decimal(token.replace(",", ""))))

    def _expect(self, wanted: str) -> None:
        if (token := self._tokens.pop()) != wanted:
            raise _unexpected(token)

    def _power(self, base: Fraction, exponent: Fraction) -> Fraction:
        if base == 0:
            return base ** ((exponent > 0) - (exponent < 0))
        if exponent.denominator == 1:
            if abs(exponent) * Fraction(math.log10(max(abs(base.numerator), base.denominator))) <= MAX_DIGITS:
                return base**exponent.numerator
        elif base < 0:
            raise _error("A negative number has no real fractional power.")
        if abs(exponent) > 10 ** (_KEPT // 2):  # it would magnify the rounding of the base into the answer
            raise OverflowError
        self._exact = False
        return Fraction(_context(_KEPT).power(_decimal(base, _KEPT), _decimal(exponent, _KEPT)))

    def _bounded(self, value: Fraction) -> Fraction:
        if abs(value) >= _LIMIT:
            raise OverflowError
        if value.denominator < _LIMIT:
            return value
        self._exact = False
        return Fraction(_decimal(value, _KEPT))


def _context(digits: int) -> Context:
    return Context(prec=digits, Emin=-MAX_DIGITS, Emax=MAX_DIGITS, traps=[InvalidOperation, Overflow, Underflow])


def _decimal(value: Fraction, digits: int) -> Decimal:
    return _context(digits).divide(value.numerator, value.denominator)


def _rounded(value: Fraction, digits: int) -> str:
    number = _context(digits).normalize(_decimal(value, digits))
    return f"{number:f}" if -10 < number.adjusted() < digits else f"{number:e}"


def _unexpected(token: str) -> ParError:
    message = f"Unexpected {token[:20]!r} in the expression." if token else "The expression ends too early."
    return _error(message, "Use only numbers, + - * / // % ** and matching parentheses.")


def _error(message: str, remedy: str = "") -> ParError:
    return ParError(message, code="invalid_expression", remedy=remedy)
