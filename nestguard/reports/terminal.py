"""Tables and JSON on stdout. Any text may be given: it is never read as markup or as an escape.

rich loads only when something is drawn, so JSON output does not pay for it.
"""

from __future__ import annotations

import functools
import json
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import click

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.text import Text

# Controls, lone surrogates, and the marks that reorder or break a line.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069]")
_UNSAFE_IN_JSON = re.compile(rf"(?!\n){_UNSAFE.pattern}")
_GAP = "  "


class Styled(NamedTuple):
    """A cell with a rich style, such as "red" or "dim"."""

    text: str
    style: str = ""

    def __str__(self) -> str:
        return self.text


def safe(value: object) -> str:
    """One line that cannot steer a terminal. None is empty."""
    text = "" if value is None else str(value)
    return _UNSAFE.sub(lambda found: " " if found[0].isspace() else "\ufffd", text)


def _cleaned(value: object) -> Styled:
    return Styled(safe(value), value.style if isinstance(value, Styled) else "")


def print_json(value: object, *, indent: int | None = 2) -> None:
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    click.echo(_UNSAFE_IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", text))


@functools.cache
def console() -> Console:
    from rich.console import Console

    return Console(markup=False, highlight=False, emoji=False, soft_wrap=not sys.stdout.isatty())


def text(*parts: object) -> Text:
    from rich.text import Text

    return Text.assemble(*map(_cleaned, parts))


def print_line(*parts: object) -> None:
    """Each part is plain or `Styled`."""
    if sys.stdout.isatty():
        console().print(text(*parts))
    else:
        click.echo("".join(map(safe, parts)))


def print_table(
    headers: Sequence[str],
    rows: Iterable[Sequence[object]],
    *,
    right: Collection[str] = (),
    optional: Sequence[str] = (),
) -> None:
    """The columns in `right` hold figures. A narrow terminal drops empty columns, then those in
    `optional`, last first, and then wraps; a pipe gets everything, one row on a line."""
    if sys.stdout.isatty():
        console().print(table(headers, rows, console().width, right=right, optional=optional))
    else:
        lines = _aligned(_columns(headers, rows), right)
        click.echo("\n".join(_GAP.join(map(str, line)).rstrip() for line in lines))


def table(
    headers: Sequence[str],
    rows: Iterable[Sequence[object]],
    width: int,
    *,
    right: Collection[str] = (),
    optional: Sequence[str] = (),
) -> RenderableType:
    """What `print_table` draws on a terminal of this width."""
    from rich.segment import Segment, Segments
    from rich.style import Style

    columns = _columns(headers, rows)
    empty = [column.header for column in columns if not any(map(str, column.cells[1:]))]
    expendable = [*optional, *empty]
    while sum(column.width + len(_GAP) for column in columns) - len(_GAP) > width:
        if not expendable:
            return _wrapping(columns, right, width)
        dropped = expendable.pop()
        columns = [column for column in columns if column.header != dropped]
    # rich's own Table takes a millisecond for each row, so it is kept for what must wrap.
    segments = []
    for line in _aligned(columns, right):
        for cell in line:
            segments += [Segment(cell.text, Style.parse(cell.style)), Segment(_GAP)]
        segments[-1] = Segment.line()
    return Segments(segments)


class _Column(NamedTuple):
    header: str
    cells: list[Styled]
    width: int


def _columns(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> list[_Column]:
    from rich.cells import cell_len

    columns = []
    for header, *values in zip(headers, *rows, strict=True):
        cells = [_cleaned(value) for value in (Styled(str(header), "bold"), *values)]
        columns.append(_Column(str(header), cells, max(cell_len(cell.text) for cell in cells)))
    return columns


def _aligned(columns: Sequence[_Column], right: Collection[str]) -> Iterable[Sequence[Styled]]:
    from rich.cells import cell_len

    def padded(column: _Column) -> Iterator[Styled]:
        for words, style in column.cells:
            space = " " * (column.width - cell_len(words))
            yield Styled(space + words if column.header in right else words + space, style)

    return zip(*map(padded, columns), strict=True)


def _wrapping(columns: Sequence[_Column], right: Collection[str], width: int) -> RenderableType:
    from rich.cells import cell_len
    from rich.table import Table

    drawn = Table(box=None, pad_edge=False, show_header=False)
    words = [
        max(cell_len(word) for cell in c.cells for word in cell.text.split(" ")) for c in columns
    ]
    words_fit = sum(words) + len(_GAP) * (len(columns) - 1) <= width
    for column, longest_word in zip(columns, words, strict=True):
        # Short columns, such as ids and amounts, stay whole. So do names, if there is room.
        is_short = column.width + len(_GAP) <= width / len(columns)
        drawn.add_column(
            justify="right" if column.header in right else "left",
            no_wrap=is_short or (words_fit and column.width == longest_word),
            overflow="fold",
        )
    for row in zip(*(column.cells for column in columns), strict=True):
        drawn.add_row(*map(text, row))
    return drawn
