"""Finding personal data in text, in JSON and in a stream. Each built-in pattern takes time linear in the text.

It is also the script that masks a long text, so it imports nothing of the host.
"""

import faulthandler
import json
import math
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

_LETTER = r"A-Za-z\u00c0-\u024f\u0370-\u052f"
_LOCAL = rf"{_LETTER}\d_.%+\-"
_DOMAIN = rf"@(?!\dx\.)(?:[{_LETTER}\d-]++\.)+[{_LETTER}]{{2,}}"  # logo@2x.png is a file.
_EMAIL = re.compile(rf"(?<![{_LOCAL}])[{_LOCAL}]++{_DOMAIN}(?:[{_LOCAL}]*+{_DOMAIN})*")

_SIGNS = str.maketrans(
    dict.fromkeys("\xa0\u2007\u2009\u202f\u3000", " ")
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2212\uff0d", "-")
    | {"\uff0b": "+", "\uff08": "(", "\uff09": ")"}
)
"""The patterns for numbers see these as their ASCII twins."""
_START = r"(?=[\d(+])(?<!\d)(?<!\d\.)"  # A match cannot start within a longer number or a fraction.
_YEAR = r"(?:19|20)\d\d"
_NEVER = re.compile(
    r"(?<![\da-fA-F])[\da-fA-F]{8}(?:-[\da-fA-F]{4}){3}-[\da-fA-F]{12}"
    rf"|(?=\d)(?<!\d)(?<!\d[.-])(?:{_YEAR}([-/.])[01]?\d\1[0-3]?\d|[0-3]?\d([-/.])[0-3]?\d\2{_YEAR}"
    rf"|\d\d?:\d\d(?::\d\d(?:\.\d{{1,9}})?)?(?:[+-]\d\d:?\d\d)?|{_YEAR}(?: {_YEAR}){{3}})(?![.-]?\d)"
)
"""UUIDs, dates, times and rows of years."""
_NUMBERS = {
    "card": rf"{_START}(?:\d{{4}}(?:[ .-]?\d{{4}}){{3}}(?:[ -]\d{{4}})*|3[47]\d\d[ .-]?\d{{6}}[ .-]?\d{{5}})(?!\d)",
    "ssn": rf"{_START}\d{{3}}(?:[ -]\d\d[ -]|\.\d\d\.)\d{{4}}(?!\d)",
    "phone": rf"{_START}(?:\+?1[ .-]?)?(?:\(\d{{3}}\)|\d{{3}})[ .-]?\d{{3}}[ .-]?\d{{4}}(?!\d)",
}
_DIALLED = re.compile(rf"{_START}\(?(?:\+ ?\(?)?\d(?:[ ()./-]{{0,3}}\d){{6,17}}(?!\d)")
"""What may begin with a phone number of any country."""
_SIGNED_AMOUNT = re.compile(r"\+(?:\d+\.\d++(?![.-]\d)|\d{1,3}(?:[ .]\d{3})++[.,]\d\d?(?!\d))")
_TIME = re.compile(r"1[4-9]\d{8}|20[0-3]\d(?:0\d|1[0-2])[0-3]\d[0-2]\d")
"""Unix seconds, or a date with its hour."""

CONTEXT = 40
"""How many characters before a number may say what it is."""
_REACH = 300  # A value that a cut would break is sought this far on either side.
_CURRENCY_SIGNS = r"$\xa2-\xa5\u20a0-\u20bf"
_MONEY = rf"[{_CURRENCY_SIGNS}]|(?<![a-z])(?:usd|eur|gbp|jpy|cny|inr|chf|cad|aud|krw|idr|vnd|brl|rub)(?![a-z])"
_UNIT = re.compile(rf"(?:,\d\d)? ?(?:(?:{_MONEY})(?! ?\d)|[%\u5143\u5186]|(?-i:dollars|euros|cents|bytes|ms)\b)", re.I)
_CURRENCY = re.compile(rf"(?:{_MONEY}) ?-?\Z", re.I)
_LABEL = re.compile(
    r"\b(?:(?P<phone>(?<!\bi )(?:tele|télé|cell)?phone(?:number)?|t[eé]l|fax|whatsapp|msisdn|tel[eé]fono?|caller id)"
    r"|(?P<call>call|dial|ring|reach|sms|mobile|cell)|(?P<card>card|visa|mastercard|amex|cc)|(?P<ssn>ssn)"
    r"|(?P<other>id|order|invoice|ticket|ref|reference|tracking|serial|sku|isbn|transaction|build|run|job|version"
    r"|amount|total|sum|price|cost|balance|revenue|count|size|timestamp|epoch|(?:created|updated|expires)(?: at)?)"
    r"(?!s? (?:us|back|at|on|to)\b))"
    r"s?(?: (?:number|no|nr|is|was|of|me|us|him|her|them|back|at|on|to)s?)* ?\Z"
)
_BETWEEN_WORDS = re.compile(r"[^\w\n]+|_+|(?<=[a-z])(?=[A-Z])(?!App)")

_JOINERS = rf" ,:/{_CURRENCY_SIGNS}"
_LAST_BREAK = rf"(?s).*(?:[^{_LOCAL}@(){_JOINERS}]|(?<![\d+])(?<!\d.)(?<!\d..)(?<!\d...)(?<!\d....)[{_JOINERS}])"
"""Up to the last character that no built-in pattern can take or look across."""
_TOKEN = r'("[^"\\]*(?:\\.[^"\\]*)*")(\s*:)?|-?\d[\d.eE+-]*|\}'
_ESCAPE = r'\\(?:u[0-9a-fA-F]{4}|["\\/bfnrt])'


class Masker:
    """`before` is what precedes a text: the earlier part of its stream, or its key in JSON."""

    def __init__(self, kinds: tuple[str, ...], patterns: tuple[str, ...], replacement: str) -> None:
        self._email = "email" in kinds
        self._numbers = {kind: re.compile(_NUMBERS[kind]) for kind in kinds if kind != "email"}
        self._many_digits = re.compile(r"\d(?:\W{0,3}\d){6}").search
        self._own = [re.compile(pattern) for pattern in patterns]
        self._replacement = replacement
        self._deadline = math.inf
        # Nothing is known of a user's pattern except that it stays within a line.
        self.last_break = re.compile(r"(?s).*\n" if patterns else _LAST_BREAK).match

    def briefly(self, method: str, given: Any, before: str = "") -> Any:
        """Raises `TimeoutError` rather than hold up the event loop, as a short text that is dense with numbers can."""
        self._deadline = time.thread_time() + 0.02
        return getattr(self, method)(given, before)

    def text(self, text: str, before: str = "") -> str:
        """Matches that overlap are replaced as one, so that no pattern leaves a piece of another's match behind."""
        pieces: list[str] = []
        done = 0
        for start, end in sorted(self._spans(text, before)):
            if start >= done:
                pieces += text[done:start], self._replacement
            done = max(done, end)
        return "".join(pieces) + text[done:] if pieces else text

    def whole(self, text: str, cut: int) -> tuple[int, int]:
        """The value that a cut here would break, with the label that gives it away. Without one the span is empty."""
        if not 0 < cut < len(text):
            return cut, cut
        offset = max(cut - _REACH, 0)
        near, first, last = text[offset : cut + _REACH], cut - offset, cut - offset
        for start, end in sorted(self._spans(near, "")):
            if end > first and start - CONTEXT < last:
                leads = range(start, max(start - CONTEXT, 0) - 1, -1)
                lead = next((at for at in leads if (start - at, end - at) in self._spans(near[at:end], "")), start)
                if lead < last:
                    first, last = min(first, lead), max(last, end)
        return offset + first, offset + last

    def _spans(self, text: str, before: str) -> Iterator[tuple[int, int]]:
        if self._numbers and self._many_digits(text):
            yield from self._number_spans(text.translate(_SIGNS), before.translate(_SIGNS))
        if self._email and "@" in text:
            yield from (match.span() for match in _EMAIL.finditer(text))
        offset = 0
        for line in text.split("\n") if self._own else ():
            for pattern in self._own:
                matches = (match for match in pattern.finditer(line) if not self._is_masked(match))
                yield from ((offset + match.start(), offset + match.end()) for match in matches)
            offset += len(line) + 1

    def _is_masked(self, match: re.Match[str]) -> bool:
        """A text is masked at several stages, and a pattern may match a part of the replacement itself."""
        length = len(self._replacement)
        around = match.string[max(match.end() - length, 0) : match.start() + length]
        return not match[0] or (length > 0 and self._replacement in around)

    def _number_spans(self, text: str, before: str) -> Iterator[tuple[int, int]]:
        def lead(match: re.Match[str]) -> str:
            if time.thread_time() > self._deadline:
                raise TimeoutError
            return (before + text[max(0, match.start() - CONTEXT) : match.start()])[-CONTEXT:]

        rest = _NEVER.sub(lambda match: "\0" * len(match[0]), text)
        for kind, pattern in self._numbers.items():
            yield from (match.span() for match in pattern.finditer(rest) if _is_personal(kind, match, lead(match)))
        position = 0
        while "phone" in self._numbers and (match := _DIALLED.search(rest, position)):
            if end := _phone_end(match, lead(match)):
                yield match.start(), end
            position = end or match.end()

    def data(self, text: str, before: str = "") -> str:
        """Text that may be JSON, whole or broken. Whole JSON stays valid."""
        escaped = "\\" in text
        if not (escaped or self._own or "@" in text or self._many_digits(text)):
            return text
        if _is_json(text):
            return text if (masked := self._json(text, before)) == text else masked
        if escaped:
            plain = re.sub(_ESCAPE, lambda match: json.loads(f'"{match[0]}"'), text)
            if self.text(plain, before) is not plain:
                masked = self.text(text, before)
                rest = re.sub(_ESCAPE, lambda match: json.loads(f'"{match[0]}"'), masked)
                # The escapes are given up only if they hide a value.
                return masked if self.text(rest, before) is rest else _encodable(self.text(plain, before))
        return self.text(text, before)

    def _json(self, text: str, key: str) -> str:
        def token(match: re.Match[str]) -> str:
            nonlocal key
            string, colon = match.groups("")
            plain = json.loads(string) if string else match[0]
            if plain == "}" and not string:
                key = ""
                return match[0]
            masked = self.data(plain, "" if colon else key) if string else self._number(plain, key)
            key = _as_lead(plain) if colon else key
            return match[0] if masked == plain else _encodable(json.dumps(masked, ensure_ascii=False)) + colon

        return re.sub(_TOKEN, token, text)

    def _number(self, number: str, key: str) -> str:
        """A phone number is seldom stored as a number, and then its key says so."""
        is_quantity = len(number) < 15 and not _label(key) if self._many_digits(number) else False
        return self.text(number, "amount " if is_quantity else key)

    def value(self, value: Any, before: str = "") -> Any:
        if isinstance(value, str):
            return self.data(value, before)
        if isinstance(value, dict):
            return {self.value(key): self.value(member, _as_lead(key)) for key, member in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(item, before) for item in value]
        if type(value) in (int, float) and (masked := self._number(str(value), before)) != str(value):
            return masked
        return value


def _as_lead(key: object) -> str:
    return f"{key}: "[-CONTEXT:]


def _label(lead: str) -> str | None:
    """What the words before a number call it: a kind, `call` if they only hint at a phone, or `other`."""
    found = _LABEL.search(" ".join(filter(None, _BETWEEN_WORDS.split(lead))).lower())
    return found and found.lastgroup


def _is_amount(lead: str, text: str, end: int) -> bool:
    # In "5 EUR 415-555-2671", the currency belongs to the number before it.
    return bool((_CURRENCY.search(lead) and not re.search(r"\d ?\S{1,3} \Z", lead)) or _UNIT.match(text, end))


def _is_personal(kind: str, match: re.Match[str], lead: str) -> bool:
    """Its layout and its validity each speak for a number, and an id's label or letters against it."""
    number, after, label = match[0], match.string[match.end() : match.end() + 2], _label(lead)
    groups = re.findall(r"\d+", number)
    is_laid_out = len(groups) > 2 or "(" in number or (kind == "card" and "." not in number and len(groups) > 1)
    if not is_laid_out and ("." in number or _TIME.fullmatch(number) or _is_amount(lead, match.string, match.end())):
        return label == kind and "." not in number
    if label == kind or (label, kind) == ("call", "phone"):
        return True
    if re.search(r"[A-Z\d]{2}[_-]\Z", lead) or re.match(r"[._-]\d", after):  # It is a part of something longer.
        return False
    is_id = label == "other" or bool(re.search(r"[A-Za-z][_-]?\Z", lead) or re.match(r"[_-]?[A-Za-wyz]|x\D", after))
    if is_laid_out != is_id:
        return is_laid_out
    digits = "".join(groups)
    if kind == "card":
        return _is_card(digits[:16]) or _is_card(digits[-16:])
    return kind == "ssn" or _fit(f"+1{digits[-10:]}") == 2


def _is_card(digits: str) -> bool:
    """By its issuer and Luhn's check digit."""
    total = sum(sum(divmod(int(digit) * (1 + place % 2), 10)) for place, digit in enumerate(reversed(digits)))
    return 22 <= int(digits[:2]) < 70 and total % 10 == 0


def _phone_end(match: re.Match[str], lead: str) -> int | None:
    """Where the phone number ends that the match begins with, if it has a country code or is called one."""
    text, start, label = match.string, match.start(), _label(lead)
    if not ("+" in match[0] or match[0].startswith("00") or label in ("phone", "call")):
        return None  # A table of figures has very many of these.
    numbers = {}
    for group in re.finditer(r"\d+", match[0]):
        number, end = match[0][: group.end()], start + group.end()
        if 7 <= sum(map(str.isdecimal, number.replace("(0)", "").lstrip("0"))) <= 15:
            numbers[end] = number
    if not numbers or (label != "phone" and _SIGNED_AMOUNT.match(text, start)):
        return None
    if "+" not in match[0]:
        if match[0].startswith("00") and label != "other" and not re.search(r"[A-Za-z\d][_-]?\Z", lead):
            valid = [end for end, number in numbers.items() if len(number) > 11 and _fit(f"+{number[2:]}") == 2]
            if valid:
                return valid[-1]
        is_named = label == "phone" or (label == "call" and match[0].lstrip("(")[0] == "0")
        is_american = re.compile(_NUMBERS["phone"]).match(text, start) and match[0].lstrip("(")[0] != "0"
        return max(numbers) if is_named and not is_american and not _is_amount(lead, text, max(numbers)) else None
    fit, end = max((_fit(number), end) for end, number in numbers.items())
    number = numbers[end]
    length = sum(map(str.isdecimal, number))
    if label in ("phone", "call"):
        return end
    if re.fullmatch(r"\+(?:\d+|\d{1,3}(?:[ .]\d{3})+)", number):  # A signed amount is written in the same way.
        is_amount = label == "other" or _is_amount(lead, text, end)
        is_long = length > 10 or (length == 10 and fit == 2 and number[1:].isdecimal())
        return end if fit and is_long and not is_amount else None
    return end if fit == 2 or (length >= 10 - 2 * fit and not _is_amount(lead, text, end)) else None


def _fit(number: str) -> int:
    """2 for a number that its country has assigned, 1 for one of the right length, and otherwise 0."""
    import phonenumbers

    with suppress(phonenumbers.NumberParseException):
        parsed = phonenumbers.parse(re.sub(r"[^+\d]", "", number.replace("(0)", "")))
        if phonenumbers.is_possible_number_with_reason(parsed) == phonenumbers.ValidationResult.IS_POSSIBLE:
            return 1 + phonenumbers.is_valid_number(parsed)
    return 0


def _is_json(text: str) -> bool:
    if not text.lstrip().startswith(("{", "[", '"')):
        return False
    try:
        json.loads(text, parse_int=str)
    except (ValueError, RecursionError):
        return False
    return True


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


class MaskedStream:
    """Passes text on up to the last point that no match can span. Past `long` held characters, it holds all."""

    def __init__(self, masker: Masker, put: Callable[[str], None], long: int) -> None:
        self._masker, self._put, self._long = masker, put, long
        self._held: list[str] = []
        self._size = 0
        self._before = self._last = ""

    def add(self, text: str) -> None:
        recent = self._last + text.translate(_SIGNS)
        if self._size + len(text) <= self._long and (safe := self._masker.last_break(recent, len(self._last))):
            cut = safe.end() - len(self._last)
            ready = "".join(self._held) + text[:cut]
            try:
                masked = self._masker.briefly("text", ready, self._before)
            except TimeoutError:
                self._size = self._long
            else:
                self._held, self._size, self._before, text = [], 0, (self._before + ready)[-CONTEXT:], text[cut:]
                if masked:
                    self._put(masked)
        self._last = recent[-5:]
        self._held.append(text)
        self._size += len(text)

    def take(self) -> tuple[str, str]:
        """What is held, and what came before it. The stream starts afresh."""
        taken = "".join(self._held), self._before
        self._held, self._size, self._before, self._last = [], 0, "", ""
        return taken


def main() -> None:
    """Answer with nothing if there is nothing to hide."""
    sys.path.append(sys.argv[1])  # The phone library lies there.
    (kinds, patterns, replacement), method, given, before, seconds = json.load(sys.stdin)
    faulthandler.dump_traceback_later(seconds, exit=True)  # This watchdog needs no GIL, and outlives the host.
    if (masked := getattr(Masker(kinds, patterns, replacement), method)(given, before)) != given:
        sys.stdout.write(json.dumps(masked))


if __name__ == "__main__":
    main()
