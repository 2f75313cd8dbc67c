"""Runs as a list, as a tree with their built-in subagents, and as JSON."""

from __future__ import annotations

import os
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nestguard.ledger import continuations, events, notices, queries, runs
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import Outcome, one_line
from nestguard.policy.runs import Kind, Run
from nestguard.policy.units import format_seconds, format_usd, to_usd
from nestguard.reports import activity, savings, terminal
from nestguard.reports.activity import Activity
from nestguard.reports.costs import amount
from nestguard.reports.periods import Zone, iso_time, time_cell
from nestguard.reports.subjects import Subjects, cut, told_apart
from nestguard.reports.terminal import Money, Styled, text_width

FIGURES = ("own", "subtree", "time")
_TREE_OPTIONAL = ("time", "id", "own")
_LIST_OPTIONAL = ("subtree", "created", "time", "own")
_KEPT = ("created", "subtree", "time", "id")
# Columns for what a run is about, and the most in JSON.
MIN_ABOUT, MAX_ABOUT, JSON_ABOUT = 12, 60, 200
# A narrower terminal gets no room for a run's own cost, and only the start of each id.
WIDE, SHORT_ID = 110, 8
# Below this, a list has no room for prompts.
NARROW = 60
_STYLES = {
    "ok": "green",
    "resolved": "green",
    "partial": "yellow",
    "refused": "yellow",
    "running": "cyan",
    "waiting": "dim",
    "skipped": "dim",
}


@dataclass
class Subagent:
    name: str
    description: str
    started: float
    ended: float | None
    # Its own end, or "stopped" when its run ended first.
    status: str
    reason: str = ""

    @property
    def key(self) -> str:
        return f"subagent {self.name}"

    @property
    def subject(self) -> str:
        return "" if self.description == self.name else self.description

    @property
    def failed(self) -> bool:
        return self.status not in ("ok", "running")


@dataclass
class Branch:
    run: Run
    children: list[Branch] = field(default_factory=list)
    subagents: list[Subagent] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    # By id, what was paid for the finished runs that this one reuses: one, or a map's items.
    reused: dict[str, int] = field(default_factory=dict)
    # For the top only, oldest first: the runs that it continues, and those that continue it.
    earlier: list[Branch] = field(default_factory=list)
    later: list[Branch] = field(default_factory=list)
    # Set by `describe`, since the HTML report must hold no prompts.
    about: str = ""
    doing: Activity | None = None

    @property
    def parts(self) -> list[Branch]:
        """The whole piece of work."""
        return [*self.earlier, self, *self.later]

    def walk(self) -> Iterator[Branch]:
        yield self
        for child in self.children:
            yield from child.walk()


@dataclass
class Line:
    """A run or a subagent at its place in the drawing."""

    item: Run | Subagent
    guide: str
    # The keys on the way to it, as a verdict would name them.
    above: tuple[str, ...] = ()
    parent: Run | None = None
    # The guide of the lines below it.
    indent: str = ""

    @property
    def status(self) -> str:
        return status(self.item) if isinstance(self.item, Run) else self.item.status

    @property
    def failure(self) -> str | None:
        """The path to this line and its reason, if the failure began here."""
        item = self.item
        if isinstance(item, Subagent):
            reason = item.reason if item.failed else None
        else:
            reason = _own_reason(item, self.parent)
        path = " > ".join((*self.above, item.title if isinstance(item, Run) else item.key))
        return None if reason is None else f"{path}: {self.status.upper()}: {reason}"

    @property
    def output(self) -> str:
        """The end of what its failed check or command printed."""
        item = self.item
        return (
            item.verdict.output
            if isinstance(item, Run) and item.verdict and not item.resolution
            else ""
        )


class Failure(NamedTuple):
    status: str
    text: str
    output: str


def _own_reason(run: Run, parent: Run | None) -> str | None:
    """None for a verdict that was only passed up from a child, or down with a stop."""
    verdict = run.verdict
    if verdict is None or verdict.ok or verdict.origin:
        return None
    return None if parent and parent.verdict == run.stop == verdict else verdict.reason


def failures(drawn: Iterable[Line]) -> list[Failure]:
    """Each once, though attempts and a map's items often end alike."""
    counts = Counter((line.status, text, line.output) for line in drawn if (text := line.failure))
    return [
        Failure(outcome, f"{text} ({count:,} times)" if count > 1 else text, output)
        for (outcome, text, output), count in counts.items()
    ]


def notices_in(top: Branch) -> tuple[str, ...]:
    return notices.at_most(text for branch in top.parts[-1].walk() for text in branch.notices)


def load(ledger: Ledger, run_id: str) -> Branch:
    top = _load_part(ledger, run_id)
    side = top.earlier
    for run in continuations.whole(ledger, top.run):
        if run.id == run_id:
            side = top.later
        else:
            side.append(_load_part(ledger, run.id))
    return top


def _load_part(ledger: Ledger, run_id: str) -> Branch:
    branches = {run.id: Branch(run) for run in runs.branch(ledger, run_id)}
    for branch in branches.values():
        if branch.run.parent in branches:
            branches[branch.run.parent].children.append(branch)
        if branch.run.action in savings.REUSED:
            branch.reused[branch.run.continues] = savings.price_of(ledger, branch.run)
    for event in events.of_branch(ledger, run_id, "kept"):
        if group := branches.get(event.run or ""):
            items = filter(None, (runs.find(ledger, ident) for ident in event.data["runs"]))
            group.reused = {item.id: savings.price_of(ledger, item) for item in items}
    for ident, text in notices.by_run(ledger, run_id):
        if ident in branches:
            branches[ident].notices.append(text)
    subagents: dict[tuple[str, str], Subagent] = {}
    for event in events.of_branch(ledger, run_id, "subagent_started", "subagent_ended"):
        if (owner := branches.get(event.run or "")) is None:
            continue  # It was created between the two reads.
        data, end = event.data, owner.run.ended
        if event.kind == "subagent_started":
            so_far = ("stopped", "its run ended first") if end else ("running", "")
            started = Subagent(data["name"], data["description"], event.at, end, *so_far)
            owner.subagents.append(started)
            subagents[owner.run.id, data["id"]] = started
        elif ended := subagents.get((owner.run.id, data["id"])):
            ended.ended, ended.reason = event.at, data["reason"]
            ended.status = Outcome.OK if data["status"] == "completed" else data["status"]
    return branches[run_id]


def _branches(top: Branch) -> list[Branch]:
    return [branch for part in top.parts for branch in part.walk()]


def describe(ledger: Ledger, top: Branch, subjects: Subjects) -> list[object]:
    """Add what each run is about and is doing. Returns a value that changes when these do."""
    branches = _branches(top)
    about, live = subjects.of([branch.run for branch in branches]), []
    for branch in branches:
        run, branch.about = branch.run, about[branch.run.id]
        if run.ended is None:
            branch.doing = activity.of_run(
                ledger,
                run,
                [child.run for child in branch.children if child.run.ended is None],
                has_subagents=any(each.ended is None for each in branch.subagents),
                may_read=subjects.may_read(run),
            )
            live.append(branch)
    return [(branch.about, branch.doing and branch.doing.text) for branch in live]


def lines(top: Branch) -> Iterator[Line]:
    """The original and then each continuation: depth first, and siblings in time order."""
    for part in top.parts:
        yield from _lines_of_part(part)


def _lines_of_part(part: Branch) -> Iterator[Line]:
    return _lines(part, Line(part.run, ""))


def failures_in(top: Branch) -> list[Failure]:
    """Those of the run that was asked for, and those that still stand."""
    return failures(line for part in (top, *top.later[-1:]) for line in _lines_of_part(part))


def _reused_by(part: Branch) -> list[int]:
    return [price for branch in part.walk() for price in branch.reused.values()]


def total_cost(top: Branch) -> str:
    every = [part.run for part in top.parts]
    return amount(sum(run.subtree_spent for run in every), all(run.subtree_exact for run in every))


def reuse_summary(top: Branch) -> str:
    """Empty for work that was neither continued nor resumed."""
    sentences = []
    if again := len(top.parts) - 1:
        times = "once" if again == 1 else f"{again} times"
        sentences.append(f"Continued {times}, for {total_cost(top)} in all.")
    if prices := _reused_by(top.parts[-1]):
        count = "1 finished run" if len(prices) == 1 else f"{len(prices):,} finished runs"
        sentences.append(f"Reusing {count} saved {format_usd(sum(prices))}.")
    return " ".join(sentences)


def _lines(branch: Branch, line: Line) -> Iterator[Line]:
    yield line
    run, indent, path = branch.run, line.indent, (*line.above, branch.run.key)
    below: list[Branch | Subagent] = [*branch.subagents, *branch.children]
    below.sort(key=lambda n: n.started if isinstance(n, Subagent) else n.run.created)
    for node in below:
        fork, stem = ("└─ ", "   ") if node is below[-1] else ("├─ ", "│  ")
        if isinstance(node, Subagent):
            yield Line(node, indent + fork, path)
        else:
            above = line.above if queries.wraps(run, node.run) else path
            yield from _lines(node, Line(node.run, indent + fork, above, run, indent + stem))


def status(run: Run) -> str:
    if run.resolution:
        return "resolved"
    return run.verdict.word if run.verdict else run.state


def seconds(item: Run | Subagent) -> float | None:
    return None if item.started is None else max(0, (item.ended or time.time()) - item.started)


def run_record(run: Run) -> dict[str, Any]:
    verdict = run.verdict
    return {
        **{name: getattr(run, name) for name in ("id", "key", "label", "level", "kind")},
        **{name: getattr(run, name) for name in ("parent", "tree", "task", "attempt", "state")},
        "outcome": verdict and verdict.outcome,
        "exit_code": verdict and verdict.code,
        "cause": verdict and verdict.cause,
        "reason": verdict and verdict.reason,
        "output": verdict and verdict.output,
        "resolution": run.resolution or None,
        "cost_usd": to_usd(run.spent),
        "cost_exact": run.exact,
        "subtree_cost_usd": to_usd(run.subtree_spent),
        "subtree_cost_exact": run.subtree_exact,
        **{name: iso_time(getattr(run, name)) for name in ("created", "started", "ended")},
        "seconds": seconds(run),
        "session_id": run.session_id or None,
        "continues": run.continues or None,
        "action": run.action or None,
    }


def list_as_json(listed: Sequence[Run], subjects: Subjects) -> list[dict[str, Any]]:
    about = told_apart(listed, subjects.of(listed), JSON_ABOUT)
    return [{**run_record(run), "about": about[run.id] or None} for run in listed]


def _about(top: Branch, room: int) -> dict[str, str]:
    branches = _branches(top)
    texts = {branch.run.id: branch.about for branch in branches}
    return told_apart([branch.run for branch in branches], texts, room)


def as_json(top: Branch) -> dict[str, Any]:
    about = _about(top, JSON_ABOUT)
    return {
        **_branch_record(top, about),
        "earlier": [_branch_record(part, about) for part in top.earlier],
        "later": [_branch_record(part, about) for part in top.later],
        "total_cost_usd": to_usd(sum(part.run.subtree_spent for part in top.parts)),
        "saved_usd": to_usd(sum(_reused_by(top.parts[-1]))),
    }


def _branch_record(branch: Branch, about: dict[str, str]) -> dict[str, Any]:
    doing = branch.doing
    return {
        **run_record(branch.run),
        "about": about[branch.run.id] or None,
        "doing": doing and {**doing._asdict(), "since": iso_time(doing.since)},
        "reused": [{"id": id_, "cost_usd": to_usd(paid)} for id_, paid in branch.reused.items()],
        "notices": branch.notices,
        "subagents": [
            {
                **vars(each),
                "started": iso_time(each.started),
                "ended": iso_time(each.ended),
                "seconds": seconds(each),
            }
            for each in branch.subagents
        ],
        "children": [_branch_record(child, about) for child in branch.children],
    }


def styled(status: str, text: str | None = None) -> Styled:
    return Styled(text or status, _STYLES.get(status, "red"))


def figures(item: Run | Subagent) -> list[object]:
    """One for each of FIGURES. A subagent's cost is part of its run's own, and a group has none."""
    if (took := seconds(item)) is None:
        # A job's `when` may have paid for children, though the job never started.
        if isinstance(item, Run) and item.subtree_spent:
            return ["-", Money(item.subtree_spent, item.subtree_exact), "-"]
        return ["-", "-", "-"]
    if isinstance(item, Subagent):
        return ["", "", format_seconds(took)]
    own, subtree = Money(item.spent, item.exact), Money(item.subtree_spent, item.subtree_exact)
    return ["" if item.kind is Kind.GROUP else own, subtree, format_seconds(took)]


def name(item: Run | Subagent, about: str | None = None) -> str:
    if about is None:
        about = one_line(item.subject, 40)
    title = f"{item.key}: {about}" if about else item.key
    if isinstance(item, Subagent):
        return title
    action = f" ({item.action})" if item.action else ""
    if item.kind is Kind.GROUP:
        return f"{item.key} (group){action}"
    return title + (f" (attempt {item.attempt})" if item.attempt > 1 else "") + action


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
    about = _about(top, _room_for_about(room, (ln.guide + name(ln.item, "") for ln in of_runs)))
    live = {branch.run.id: branch for branch in _branches(top) if branch.doing}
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
