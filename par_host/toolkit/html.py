"""From HTML to what a reader sees, in plain text that keeps the meaning of tables, forms, scripts and struck words."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, takewhile

import turbohtml
from turbohtml import Document, Element, Node, Text
from turbohtml.cssom import StyleDeclaration, StyleSheet

from par_host.arguments import explained
from par_host.errors import ParError

MAX_ELEMENTS = 1_000_000
MAX_REPEATED = 20_000_000
"""How many characters merged cells may add to a page."""
_MAX_DEPTH = 40  # Tables, scripts and formulas that are nested deeper are read as ordinary text.
_MAX_RULES = 1000
_UNSEEN = "script, style, noscript, template, svg, title, datalist, rp, annotation, annotation-xml, mphantom"
_SECOND_COPY = ".katex-html, img[aria-hidden=true]"  # These draw a formula that is also there as MathML.
_BLOCK = re.compile(
    r"address|article|aside|blockquote|br|button|caption|center|d[dlt]|details|div|fieldset|figcaption|figure|footer"
    r"|form|h[1-6r]|header|legend|li|main|nav|[ou]l|p|pre|section|summary|table|t[dhr]"
)
# Noncharacters stand in for the whitespace of `pre` while all other whitespace is collapsed.
_KEPT, _RESTORED = str.maketrans(" \t\n", "\ufdd0\ufdd1\ufdd2"), str.maketrans("\ufdd0\ufdd1\ufdd2", " \t\n", "\xad")
_LOWERED = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")
_PHRASE = re.compile(r"\S+(?: \S+){0,11}")  # Long struck text is marked in pieces, since a chunker may cut it.
_FORMULAS = {
    "mfrac": "{}/{}",
    "mroot": "{}^(1/{})",
    **dict.fromkeys(("msup", "mover"), "{}^{}"),
    **dict.fromkeys(("msub", "munder"), "{}_{}"),
    **dict.fromkeys(("msubsup", "munderover"), "{}_{}^{}"),
}
_LISTS = {"msqrt": ("√(", "", ")"), "mfenced": ("(", ", ", ")"), "mtable": ("[", "; ", "]"), "mtr": ("", ", ", "")}


@explained
def html_to_text(html: str, *, without: str = "", paragraphs: bool = False, header_every: int = 0) -> tuple[str, str]:
    """The title and the text, `without` what a CSS selector matches. `paragraphs` sets blocks a blank line apart.

    With `header_every`, a long table is cut into pieces of about that many characters, each under its header.
    """
    if html.count("<") - html.count("</") > MAX_ELEMENTS:
        raise ParError(f"It has over {MAX_ELEMENTS:,} elements.", code="expands_too_far", remedy="Split it.")
    page = turbohtml.parse(html, positions=False, scripting=True, allow_declarative_shadow_roots=False)
    title = page.select_one("title:not(svg *)")
    text = _Reader(page, without, header_every).read(page, False, 0)
    lines = filter(None, (" ".join(line.split()) for line in text.split("\n")))
    text = ("\n\n" if paragraphs else "\n").join(lines).translate(_RESTORED)
    return " ".join(title.text.split()) if title is not None else "", text


class _Reader:
    def __init__(self, page: Document, without: str, header_every: int) -> None:
        self._header_every = header_every
        self._unseen = set(page.select(f"{_UNSEEN}, {_SECOND_COPY}"))
        try:
            self._unseen.update(page.select(without) if without else ())
        except ValueError as error:
            remedy = 'Give a CSS selector, such as "nav, .ad".'
            raise ParError(f"`without` cannot be used: {str(error)[:300]!a}.", remedy=remedy) from None
        self._struck = _styled(page, "text-decoration", "line-through", "del, s, strike, [class~=line-through]")
        self._raised = _styled(page, "vertical-align", r"(super|[2-9]\d%)", "sup")
        self._raised |= _styled(page, "font-variant-position", "super")
        self._raised |= _styled(page, "top", r"-0?\.[3-6]\d*em") & _styled(page, "position", "relative")
        self._lowered = _styled(page, "vertical-align", r"(sub|-[1-9]\d%)", "sub")
        self._lowered |= _styled(page, "font-variant-position", "sub")
        self._numbers = dict(pair for each in page.select("ol") for pair in _numbered(each))
        self._room = MAX_REPEATED

    def read(self, parent: Node, struck: bool, depth: int) -> str:
        """The text within. It keeps its own stack, since unclosed tags nest a page deeper than Python recurses."""
        pieces = []
        stack: list[tuple[Node | str, bool, bool]] = [(child, struck, False) for child in reversed(parent.children)]
        while stack:
            node, struck, verbatim = stack.pop()
            if isinstance(node, str):
                pieces.append(node)
            elif isinstance(node, Text):
                text = node.text.translate(_KEPT) if verbatim else re.sub(r"\s+", " ", node.text)
                pieces.append(_PHRASE.sub(r"~~\g<0>~~", text) if struck else text)
            elif isinstance(node, Element) and node not in self._unseen:
                struck = struck or node in self._struck
                if (whole := self._whole(node, struck, depth + 1)) is not None:
                    pieces.append(whole)
                    continue
                if _BLOCK.fullmatch(node.tag):
                    pieces.append("\n")
                    stack.append(("\n", False, False))
                stack += [(child, struck, verbatim or node.tag == "pre") for child in reversed(node.children)]
                if node in self._numbers:
                    pieces.append(f"{self._numbers[node]}.\ufdd3")  # This joins the number to the item's first block.
        return re.sub("\ufdd3\\s*", " ", "".join(pieces)).replace("\ufdd2\n", "\n")

    def _whole(self, element: Element, struck: bool, depth: int) -> str | None:
        """The text of an element that is more than what it holds. None for any other."""
        tag = element.tag
        if depth > _MAX_DEPTH:
            return None
        if element in self._raised or element in self._lowered:
            return _script(self.read(element, struck, depth), element in self._raised)
        if tag == "table":
            return self._table(element, struck, depth)
        if tag in _FORMULAS or tag in _LISTS:
            parts = [each for each in element.children if isinstance(each, Element)]
            return _formula(tag, [self._whole(p, struck, depth + 1) or self.read(p, struck, depth) for p in parts])
        if tag == "img":
            return f" [picture: {alt}] " if (alt := " ".join((element.attr("alt") or "").split())) else ""
        return _field(element) if tag in ("input", "select", "textarea") else None

    def _table(self, table: Element, struck: bool, depth: int) -> str:
        """A row is a line with bars between cells. In a cell of another table, it is in brackets."""
        captions = [self.read(each, struck, depth) for each in _children(table, "caption")]
        groups = _children(table, "thead", "tbody", "tfoot")
        rows = [
            row for group in groups for row in self._rows(group, struck or group in self._struck, depth) if any(row)
        ]
        if all(len(row) == 1 for row in rows):  # It only lays the page out.
            return "\n".join(["", *captions, *(row[0] for row in rows), ""])
        rows = [[" ".join(cell.translate(_RESTORED).split()).replace("|", "\\|") for cell in row] for row in rows]
        if depth > 1:
            return "\n".join(["", *captions, "[{}]\n".format("; ".join(" / ".join(row) for row in rows))])
        lines = [" | ".join(row).strip() for row in rows]
        if self._header_every and (height := _header_height(groups[0], rows)):
            lines = list(_under_headers("\ufdd2".join(lines[:height]), lines[height:], self._header_every))
        return "\n".join(["", *captions, "\ufdd2".join(lines), ""])

    def _rows(self, group: Element, struck: bool, depth: int) -> Iterator[list[str]]:
        """A merged cell's text stands in each place that it covers."""
        above: dict[int, tuple[str, float]] = {}
        for number, row in enumerate(_children(group, "tr")):
            above = {column: held for column, held in above.items() if held[1] > number}
            texts = {column: text for column, (text, _) in above.items()}
            cells, column = _children(row, "td", "th"), 0
            for cell in cells:
                while column in texts:
                    column += 1
                text = self.read(cell, struck or row in self._struck or cell in self._struck, depth).strip()
                across, down = min(_number(cell, "colspan", 1), 1000) or 1, _number(cell, "rowspan", 1) or float("inf")
                again = text if len(text) <= 200 else f"{text[:200]}…"
                for place in range(column, column + (1 if len(cells) == 1 == down and not above else across)):
                    texts[place] = text if place == column else again
                    if down > 1:
                        above[place] = again, number + down
                self._spend((across - 1) * (len(again) + 8))
            self._spend(sum(len(text) + 8 for text, _ in above.values()) + 8 * max(above, default=0))
            yield [texts.get(place, "") for place in range(max(texts, default=-1) + 1)]

    def _spend(self, characters: int) -> None:
        self._room -= characters
        if self._room < 0:
            cause = f"Its merged cells would add over {MAX_REPEATED:,} characters."
            raise ParError(cause, code="expands_too_far", remedy="Split it, or merge fewer cells.")


def _header_height(first: Element, rows: list[list[str]]) -> int:
    """How many rows are the header: those marked as such, or else a row of words above a column of figures."""
    marked = takewhile(lambda row: first.tag == "thead" or not _children(row, "td"), _children(first, "tr"))
    if height := len(list(marked)):
        return height
    figures = [[bool(re.search(r"\d", cell)) for cell in row] for row in rows[:20]]
    return int(any(not top and all(below) for top, *below in zip(*figures, strict=False)))


def _under_headers(header: str, lines: list[str], size: int) -> Iterator[str]:
    yield header
    used, room = 0, max(size - len(header), len(header))
    for line in lines:
        if used and used + len(line) >= room:
            yield "\ufdd2" + header
            used = 0
        used += len(line) + 1
        yield line


def _styled(page: Document, name: str, value: str, by_default: str = "") -> set[Element]:
    """The elements whose CSS property matches a pattern. A later rule wins, and an element's own style comes last."""
    found = set(page.select(by_default) if by_default else ())

    def apply(style: StyleDeclaration, elements: list[Element]) -> None:
        if given := style.get(f"{name}-line") or style.get(name):
            holds = any(re.fullmatch(value, word) for word in given.lower().split())
            (found.update if holds else found.difference_update)(elements)

    sheets = [sheet.text for sheet in page.select("style")]
    if any(re.search(rf"{name}[^;}}]{{0,60}}{value}", sheet, re.IGNORECASE) for sheet in sheets):
        rules = (rule for sheet in sheets for rule in StyleSheet(sheet).rules if name in rule.style.text)
        for rule in islice(rules, _MAX_RULES):
            with suppress(turbohtml.SelectorSyntaxError):
                apply(rule.style, page.select(rule.selector_text))
    for element in page.select(f'[style*="{name}" i]'):
        apply(StyleDeclaration.parse(element.attr("style") or ""), [element])
    return found


def _script(text: str, raised: bool) -> str:
    """As in 10^6, x^(n+1), H₂O and x_i. A search for "H2O" finds the third."""
    core = text.strip()
    if not core or core in ("st", "nd", "rd", "th", "®", "™", "©") or re.fullmatch(r"\[[^\]]*\]", core):
        return text
    if not raised and core.isascii() and core.isdigit():
        return text.translate(_LOWERED)
    return text.replace(core, f"{'^' if raised else '_'}{_grouped(core)}")


def _formula(tag: str, parts: list[str]) -> str:
    if tag in _LISTS:
        before, between, after = _LISTS[tag]
        return before + between.join(parts) + after
    return f" {_FORMULAS[tag].format(*(_grouped(part.strip()) for part in [*parts, '', '', '']))} "


def _grouped(text: str) -> str:
    return text if re.fullmatch(r"[-+\u2212]?\d+(\.\d+)?|.", text) else f"({text})"


def _field(element: Element) -> str:
    kind = (element.attr("type") or "").lower()
    if kind in ("checkbox", "radio"):
        return " ☐ " if element.attr("checked") is None else " ☒ "
    if element.tag == "select":
        first = element.select("option")[:1] if element.attr("multiple") is None else []
        value = ", ".join(option.text for option in element.select("option[selected]") or first)
    else:
        value = element.text if element.tag == "textarea" else element.attr("value") or ""
    shown = value.strip() and kind not in ("hidden", "password", "submit", "reset", "button", "image")
    return f" [{' '.join(value.split())}] " if shown else " "


def _numbered(items: Element) -> Iterator[tuple[Element, str]]:
    found, kind = _children(items, "li"), items.attr("type")
    step = 1 if items.attr("reversed") is None else -1
    number = _number(items, "start", 1 if step == 1 else len(found))
    for item in found:
        number = _number(item, "value", number)
        yield item, chr(ord(kind) + number - 1) if kind in ("a", "A") and 0 < number <= 26 else str(number)
        number += step


def _number(element: Element, name: str, default: int) -> int:
    found = re.match(r"\s*([0-9]{1,9})", element.attr(name) or "")
    return int(found[1]) if found else default


def _children(parent: Element, *tags: str) -> list[Element]:
    return [child for child in parent.children if isinstance(child, Element) and child.tag in tags]
