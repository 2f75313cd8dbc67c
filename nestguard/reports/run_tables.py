"""Runs on the terminal: as a list, as a tree, and as a tree that keeps itself up to date."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Sequence

from nestguard.policy.outcomes import one_line
from nestguard.policy.runs import Kind, Run
from nestguard.policy.units import format_seconds
from nestguard.reports import terminal, tree
from nestguard.reports.costs import amount
from nestguard.reports.periods import Zone, format_time
from nestguard.reports.terminal import Styled
from nestguard.reports.tree import Branch, Line, Subagent

FIGURES = ("own", "subtree", "time")
_TREE_HEADERS = ("run", "outcome", *FIGURES, "id")
_TREE_OPTIONAL = ("own", "time", "id")
_LIST_OPTIONAL = ("own", "subtree", "created", "time")
_STYLES = {
    "ok": "green",
    "partial": "yellow",
    "refused": "yellow",
    "running": "cyan",
    "waiting": "dim",
}


def styled(status: str, text: str | None = None) -> Styled:
    return Styled(text or status, _STYLES.get(status, "red"))


def figures(item: Run | Subagent) -> list[str]:
    """One for each of FIGURES. A subagent's cost is part of its run's own, and a group has none."""
    if (seconds := tree.seconds(item)) is None:
        return ["-", "-", "-"]
    if isinstance(item, Subagent):
        return ["", "", format_seconds(seconds)]
    own, subtree = amount(item.spent, item.exact), amount(item.subtree_spent, item.subtree_exact)
    return ["" if item.kind is Kind.GROUP else own, subtree, format_seconds(seconds)]


def name(item: Run | Subagent) -> str:
    if isinstance(item, Subagent):
        return _about(item.key, "" if item.description == item.name else item.description)
    if item.kind is Kind.GROUP:
        return f"{item.key} (group)"
    return _about(item.key, _subject(item)) + f" (attempt {item.attempt})" * (item.attempt > 1)


def _about(key: str, subject: str) -> str:
    return f"{key}: {one_line(subject, 40)}" if subject else key


def _subject(run: Run) -> str:
    """What tells namesakes apart: a given task or a map's item, but not a prompt's digest."""
    made_up = re.fullmatch(rf"{re.escape(run.label)}(?:(?:-(.+))?-[0-9a-f]{{8}})?", run.task)
    return made_up[1] or "" if made_up else run.task


def print_runs(runs: Sequence[Run], zone: Zone) -> None:
    rows = (
        [run.id, format_time(run.created, zone), name(run), styled(tree.status(run)), *figures(run)]
        for run in runs
    )
    headers = ("id", "created", "run", "outcome", *FIGURES)
    terminal.print_table(headers, rows, right=FIGURES, optional=_LIST_OPTIONAL)


def _tree_row(line: Line) -> list[object]:
    ident = line.item.id if isinstance(line.item, Run) else ""
    title = line.guide + name(line.item)
    return [title, styled(line.status), *figures(line.item), Styled(ident, "dim")]


def print_tree(top: Branch) -> None:
    lines = list(tree.lines(top))
    rows = map(_tree_row, lines)
    terminal.print_table(_TREE_HEADERS, rows, right=FIGURES, optional=_TREE_OPTIONAL)
    if failures := tree.failures(lines):
        terminal.print_line()
    for failure in failures:
        terminal.print_line(styled(*failure))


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
            lines = list(tree.lines(top))
            if len(lines) >= screen.height:
                # What has gone well makes room for what still needs watching.
                lines = [line for line in lines if line.status != "ok"][: screen.height]
            rows = [_tree_row(line) for line in lines]
            drawn = terminal.table(
                _TREE_HEADERS, rows, screen.width, right=FIGURES, optional=_TREE_OPTIONAL
            )
            live.update(drawn, refresh=True)
    print_tree(top)
