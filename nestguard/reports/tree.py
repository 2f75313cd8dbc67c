"""A tree of runs with their subagents and continuations, as every view of it needs it."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from nestguard.ledger import continuations, events, notices, queries, runs
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import Outcome, one_line
from nestguard.policy.runs import Kind, Run
from nestguard.policy.units import format_seconds, format_usd
from nestguard.reports import activity, savings
from nestguard.reports.activity import Activity
from nestguard.reports.costs import amount
from nestguard.reports.subjects import Subjects, told_apart
from nestguard.reports.terminal import Money, Styled

FIGURES = ("own", "subtree", "time")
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


def all_branches(top: Branch) -> list[Branch]:
    return [branch for part in top.parts for branch in part.walk()]


def describe(ledger: Ledger, top: Branch, subjects: Subjects) -> list[object]:
    """Add what each run is about and is doing. Returns a value that changes when these do."""
    branches = all_branches(top)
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


def reused_by(part: Branch) -> list[int]:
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
    if prices := reused_by(top.parts[-1]):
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


def about_each(top: Branch, room: int) -> dict[str, str]:
    branches = all_branches(top)
    texts = {branch.run.id: branch.about for branch in branches}
    return told_apart([branch.run for branch in branches], texts, room)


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
