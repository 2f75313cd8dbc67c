"""Runs and trees as tables in a terminal or a pipe."""

import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence

from nestguard.policy.runs import Run
from nestguard.policy.units import format_seconds
from nestguard.reports import terminal
from nestguard.reports.periods import Zone, time_cell
from nestguard.reports.subjects import Subjects, cut, told_apart
from nestguard.reports.terminal import Styled, text_width
from nestguard.reports.tree import (
    FIGURES,
    Branch,
    Line,
    Subagent,
    about_each,
    all_branches,
    failures_in,
    figures,
    lines,
    name,
    notices_in,
    reuse_summary,
    status,
    styled,
)

_TREE_OPTIONAL = ("time", "id", "own")
_LIST_OPTIONAL = ("subtree", "created", "time", "own")
_KEPT = ("created", "subtree", "time", "id")
# Columns for what a run is about.
MIN_ABOUT, MAX_ABOUT = 12, 60
# A narrower terminal gets no room for a run's own cost, and only the start of each id.
WIDE, SHORT_ID = 110, 8
# Below this, a list has no room for prompts.
NARROW = 60


def _columns() -> int:
    """As with `ps`, COLUMNS shortens the texts in a pipe too."""
    is_set = sys.stdout.isatty() or "COLUMNS" in os.environ
    return terminal.console().width if is_set else sys.maxsize


def _is_wide() -> bool:
    return not sys.stdout.isatty() or _columns() >= WIDE


def _room_beside(rows: Sequence[Sequence[object]]) -> int:
    """The columns that a table of these cells leaves for one more."""
    columns = zip(*terminal.cells(rows), strict=True)
    widths = (max(len(cell.short or cell.text) for cell in column) for column in columns)
    return _columns() - sum(each + 2 for each in widths if each)


def _room_for_about(room: int, names: Iterable[str]) -> int:
    return min(MAX_ABOUT, max(MIN_ABOUT, room - max(map(text_width, names), default=0) - len(": ")))


def _figure_headers() -> Sequence[str]:
    return FIGURES if _is_wide() else FIGURES[1:]


def _cells(item: Run | Subagent, outcome: str, *, is_wide: bool) -> list[object]:
    """The outcome, one for each of `_figure_headers()`, and the id."""
    shown, ident = figures(item), item.id if isinstance(item, Run) else ""
    if not is_wide:
        shown, ident = shown[1:], ident[:SHORT_ID]
    return [styled(outcome), *shown, Styled(ident, "dim")]


def _tree_headers() -> Sequence[str]:
    return ("run", "outcome", *_figure_headers(), "id")


def print_runs(listed: Sequence[Run], zone: Zone, subjects: Subjects) -> None:
    is_wide, rows = _is_wide(), []
    for run in listed:
        *cells, ident = _cells(run, status(run), is_wide=is_wide)
        rows.append([ident, time_cell(run.created, zone), *cells])
    room = _room_beside([["id", "created", "outcome", *_figure_headers()], *rows])
    room = _room_for_about(room, (name(run, "") for run in listed))
    about = told_apart(listed, subjects.of(listed), room)
    for run, row in zip(listed, rows, strict=True):
        row.insert(2, name(run, about[run.id] if _columns() >= NARROW else None))
    headers = ("id", "created", "run", "outcome", *_figure_headers())
    terminal.print_table(headers, rows, right=FIGURES, optional=_LIST_OPTIONAL, keep=_KEPT)


def _tree_rows(top: Branch, shown: Sequence[Line]) -> Iterator[list[object]]:
    """A live run has a second row, for what it is doing."""
    is_wide = _is_wide()
    cells = [_cells(line.item, line.status, is_wide=is_wide) for line in shown]
    room = _room_beside([_tree_headers()[1:], *cells])
    of_runs = (line for line in shown if isinstance(line.item, Run))
    about = about_each(top, _room_for_about(room, (ln.guide + name(ln.item, "") for ln in of_runs)))
    live = {branch.run.id: branch for branch in all_branches(top) if branch.doing}
    for line, rest in zip(shown, cells, strict=True):
        item = line.item
        if isinstance(item, Subagent):
            left = _room_for_about(room, [line.guide + item.key])
            yield [line.guide + name(item, cut(item.subject, left)), *rest]
            continue
        yield [line.guide + name(item, about[item.id]), *rest]
        if (branch := live.get(item.id)) and (doing := branch.doing):
            guide = line.indent + ("│ " if branch.children or branch.subagents else "  ")
            took = f" ({format_seconds(round(max(0, time.time() - doing.since)))})"
            text = cut(doing.text, _room_for_about(room, [guide + took]))
            yield [Styled(f"{guide}» {text}{took}", "cyan"), *[""] * len(rest)]


def print_tree(top: Branch) -> None:
    rows = _tree_rows(top, list(lines(top)))
    terminal.print_table(_tree_headers(), rows, right=FIGURES, optional=_TREE_OPTIONAL, keep=_KEPT)
    found, noticed, summary = failures_in(top), notices_in(top), reuse_summary(top)
    if found or noticed or summary:
        terminal.print_line()
    for failure in found:
        terminal.print_line(styled(failure.status, failure.text))
        for line in failure.output.splitlines():
            terminal.print_line("    ", line)
    print_notices(noticed)
    if summary:
        terminal.print_line(summary)


def print_notices(texts: Iterable[str]) -> None:
    for text in texts:
        terminal.print_line(Styled(f"notice: {text}", "yellow"))


def watch(states: Iterable[Branch]) -> None:
    """A terminal is drawn over. A pipe gets the whole tree at each change."""
    if not sys.stdout.isatty():
        for index, top in enumerate(states):
            if index:
                terminal.print_line()
            print_tree(top)
        return
    from rich.live import Live

    screen = terminal.console()
    with Live(console=screen, auto_refresh=False, transient=True) as live:
        for top in states:
            shown = list(lines(top))
            if len(shown) + sum(line.item.ended is None for line in shown) >= screen.height:
                # What has gone well makes room for what still needs watching.
                shown = [line for line in shown if line.status != "ok"][: screen.height]
            rows = list(_tree_rows(top, shown or [Line(top.run, "")]))
            if len(rows) >= screen.height:
                more = Styled("… more below", "dim")
                rows[max(1, screen.height - 2) :] = [[more, *[""] * (len(rows[0]) - 1)]]
            table = terminal.Table(
                _tree_headers(), rows, right=FIGURES, optional=_TREE_OPTIONAL, keep=_KEPT
            )
            live.update(table.fitted(screen.width), refresh=True)
    print_tree(top)
