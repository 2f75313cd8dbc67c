"""Lines, tables and JSON on stdout. Any text may be given: it is never read as markup or an escape.

rich and click load only when they are needed: JSON does without rich, and a run without both.
"""

from __future__ import annotations

import functools
import itertools
import json
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from nestguard.policy.units import MICRO

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

# Controls, lone surrogates, and the marks that reorder or break a line.
_UNSAFE = r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069]"
_GAP = "  "
_USUAL_WIDTH = 80
_LEAST_NAME_WIDTH = 8


class Styled(NamedTuple):
    """A cell with a rich style, such as "red" or "dim"."""

    text: str
    style: str = ""
    # Shown in its place where the table is too wide.
    short: str = ""

    def __str__(self) -> str:
        return self.text


class Money(NamedTuple):
    """A cell in micro-dollars, which gets its decimal places from its column."""

    micro: int
    exact: bool = True
    is_change: bool = False
    style: str = ""

    def cell(self, places: int) -> Styled:
        text = f"${round(abs(self.micro), places - 6) / MICRO:,.{places}f}"
        if self.is_change and self.micro:
            text = ("+" if self.micro > 0 else "-") + text
        if self.exact:
            return Styled(text, self.style)
        if self.is_change:
            return Styled(f"about {text}", self.style, f"~{text}")
        if self.micro:
            return Styled(f"at least {text}", self.style, f"≥{text}")
        return Styled("unknown", self.style)


def bold(row: Iterable[object]) -> list[object]:
    return [
        each._replace(style="bold") if isinstance(each, Money) else Styled(safe(each), "bold")
        for each in row
    ]


def cells(rows: Iterable[Sequence[object]]) -> list[list[Styled]]:
    """Safe text. A column's money has cents, or as many places as its smallest amount needs."""
    columns = []
    for column in zip(*rows, strict=True):
        amounts = (abs(each.micro) for each in column if isinstance(each, Money))
        least = min(filter(None, amounts), default=MICRO)
        places = next(count for count in (2, 4, 6) if least * 10**count >= MICRO)
        columns.append(
            [each.cell(places) if isinstance(each, Money) else _cleaned(each) for each in column]
        )
    return [list(row) for row in zip(*columns, strict=True)]


def safe(value: object) -> str:
    """One line that cannot steer a terminal. None is empty."""
    text = "" if value is None else str(value)
    if text.isprintable():
        return text
    return re.sub(_UNSAFE, lambda found: " " if found[0].isspace() else "\ufffd", text)


def safe_lines(text: str) -> str:
    """Like `safe`, but lines and tabs stay."""
    return re.sub(r"[^\n\t]+", lambda found: safe(found[0]), text.replace("\r\n", "\n"))


def safe_json(text: str) -> str:
    """The same JSON, with escapes for all that could steer a terminal."""
    return re.sub(rf"(?!\n){_UNSAFE}", lambda found: f"\\u{ord(found[0]):04x}", text)


def _cleaned(value: object) -> Styled:
    if isinstance(value, Styled):
        return Styled(safe(value), value.style, safe(value.short))
    return Styled(safe(value))


def _echo(text: str) -> None:
    import click

    click.echo(text)


@functools.cache
def console() -> Console:
    from rich.console import Console

    return Console(markup=False, highlight=False, emoji=False)


def print_json(value: object, *, indent: int | None = 2) -> None:
    _echo(safe_json(json.dumps(value, ensure_ascii=False, indent=indent)))


def print_line(*parts: object) -> None:
    """Each part is plain or `Styled`."""
    if sys.stdout.isatty():
        from rich.text import Text

        console().print(Text.assemble(*((each.text, each.style) for each in map(_cleaned, parts))))
    else:
        _echo("".join(map(safe, parts)))


def print_table(
    headers: Sequence[str],
    rows: Iterable[Sequence[object]],
    *,
    right: Collection[str] = (),
    optional: Sequence[str] = (),
    keep: Collection[str] = (),
) -> None:
    table = Table(headers, rows, right=right, optional=optional, keep=keep)
    if sys.stdout.isatty():
        console().print(table.fitted(console().width))
    else:
        _echo(str(table))


class Table:
    """The columns in `right` hold figures. With no headers there is no header row.

    A narrow terminal gets the cells' short forms, drops empty columns, then those in `optional`,
    last first, and then wraps. From 80 columns up, those in `keep` are neither dropped nor wrapped.
    A pipe gets everything, one row on a line. rich's own Table takes a millisecond for each row.
    """

    def __init__(
        self,
        headers: Sequence[str],
        rows: Iterable[Sequence[object]],
        *,
        right: Collection[str] = (),
        optional: Sequence[str] = (),
        keep: Collection[str] = (),
    ) -> None:
        self._rows = cells(rows)
        self._right = {at for at, header in enumerate(headers) if header in right}
        empty = [at for at in range(len(headers)) if not any(row[at].text for row in self._rows)]
        self._kept = {at for at, header in enumerate(headers) if header in keep} - {*empty}
        self._droppable = [*(headers.index(each) for each in optional if each in headers), *empty]
        if headers:
            self._rows.insert(0, [Styled(safe(header), "bold") for header in headers])

    def __str__(self) -> str:
        lines = self._lines(self._widths())
        return "\n".join(_GAP.join(map(str, line)).rstrip() for line in lines)

    def fitted(self, room: int) -> RenderableType:
        from rich.segment import Segment, Segments
        from rich.style import Style

        if not _fit(self._widths(), room):
            self._rows = [
                [Styled(cell.short or cell.text, cell.style) for cell in row] for row in self._rows
            ]
        segments = []
        for line in self._lines(self._widths_within(room)):
            for cell in line:
                segments += [Segment(cell.text, Style.parse(cell.style)), Segment(_GAP)]
            segments[-1] = Segment.line()
        return Segments(segments)

    def _widths(self) -> dict[int, int]:
        columns = enumerate(zip(*self._rows, strict=True))
        return {at: max(text_width(cell.text) for cell in column) for at, column in columns}

    def _widths_within(self, room: int) -> dict[int, int]:
        widths = self._widths()
        kept = {at: widths[at] for at in self._kept} if room >= _USUAL_WIDTH else {}
        for at in reversed(self._droppable):
            if not _fit(widths, room) and len(widths) > 1 and at not in kept:
                widths.pop(at, None)
        if _fit(widths, room):
            return widths
        # The widest column gives way first. Words, such as names, stay whole if there is room.
        words = {
            at: max(text_width(word) for row in self._rows for word in row[at].text.split(" "))
            for at in widths
        }
        folded = {at: min(width, _LEAST_NAME_WIDTH) for at, width in words.items()}
        one_wide_character = dict.fromkeys(widths, 2)
        choices = (words | kept, folded | kept)
        least = next((each for each in choices if _fit(each, room)), one_wide_character)
        widths = {at: min(width, room) for at, width in widths.items()}
        while not _fit(widths, room) and (wide := [at for at in widths if widths[at] > least[at]]):
            widths[max(wide, key=widths.__getitem__)] -= 1
        return widths

    def _lines(self, widths: dict[int, int]) -> Iterator[list[Styled]]:
        for row in self._rows:
            wrapped = [_wrapped(row[at].text, width) for at, width in widths.items()]
            for texts in itertools.zip_longest(*wrapped, fillvalue=""):
                line = []
                for (at, width), text in zip(widths.items(), texts, strict=True):
                    space = " " * (width - text_width(text))
                    padded = space + text if at in self._right else text + space
                    line.append(Styled(padded, row[at].style))
                yield line


def _fit(widths: dict[int, int], room: int) -> bool:
    return sum(widths.values()) + len(_GAP) * (len(widths) - 1) <= room


def text_width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _wrapped(text: str, width: int) -> list[str]:
    if text_width(text) <= width:
        return [text]
    from rich.text import Text

    return [line.plain.rstrip() for line in Text(text).wrap(console(), width, overflow="fold")]
