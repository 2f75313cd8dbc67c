"""Tables and JSON on stdout. Any text may be given: it is never read as markup or as an escape.

rich loads only when something is drawn, so JSON output does not pay for it.
"""

from __future__ import annotations

import functools
import json
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import click

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table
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


def print_json(value: object, *, indent: int | None = 2) -> None:
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    click.echo(_UNSAFE_IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", text))


@functools.cache
def console() -> Console:
    from rich.console import Console

    return Console(markup=False, highlight=False, emoji=False, soft_wrap=not sys.stdout.isatty())


def text(*parts: object) -> Text:
    from rich.text import Text

    return Text.assemble(*((safe(part), getattr(part, "style", "")) for part in parts))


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
    """The columns in `right` hold figures. A narrow terminal drops those in `optional`, last
    first, and then wraps; a pipe gets everything, one row on a line."""
    cells = [headers, *rows]
    if sys.stdout.isatty():
        screen = console()
        screen.print(table(headers, cells[1:], screen.width, right=right, optional=optional))
        return
    from rich.cells import cell_len

    def padded(header: str, cell: str, width: int) -> str:
        space = " " * (width - cell_len(cell))
        return space + cell if header in right else cell + space

    widths = _widths(cells)
    lines = (_GAP.join(map(padded, headers, map(safe, row), widths)).rstrip() for row in cells)
    click.echo("\n".join(lines))


def table(
    headers: Sequence[str],
    rows: Sequence[Sequence[object]],
    width: int,
    *,
    right: Collection[str] = (),
    optional: Sequence[str] = (),
) -> Table:
    """What `print_table` draws on a terminal of this width."""
    from rich.table import Table

    shown = dict(enumerate(_widths([headers, *rows])))
    for header in reversed(optional):
        if sum(shown.values()) + len(_GAP) * (len(shown) - 1) > width:
            del shown[headers.index(header)]
    drawn = Table(box=None, pad_edge=False)
    for header in (headers[index] for index in shown):
        is_figure = header in right
        drawn.add_column(
            text(header),
            justify="right" if is_figure else "left",
            no_wrap=is_figure,
            overflow="fold",
        )
    for row in rows:
        drawn.add_row(*(text(row[index]) for index in shown))
    return drawn


def _widths(rows: Iterable[Sequence[object]]) -> list[int]:
    from rich.cells import cell_len

    return [max(cell_len(safe(cell)) for cell in column) for column in zip(*rows, strict=True)]
