"""What a branch did: all its runs' logs and ledger events, merged in time order."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from datetime import datetime
from typing import Any, NamedTuple

from nestguard import supervisor
from nestguard.claude import log_format
from nestguard.ledger import events, runs
from nestguard.ledger.database import Ledger
from nestguard.ledger.events import Event
from nestguard.policy.runs import Kind, Run, State
from nestguard.policy.units import format_usd
from nestguard.reports import terminal
from nestguard.reports.costs import amount
from nestguard.reports.periods import iso_time
from nestguard.reports.subjects import told_apart
from nestguard.reports.terminal import Styled
from nestguard.reports.tree import styled
from nestguard.reports.tree_text import SHORT_ID

BRIEF_CHARS, BRIEF_LINES = 600, 6
TAG_COLUMNS = 24
_STYLES = {
    "prompt": "bold",
    "message": "bold",
    "denial": "red",
    "error": "red",
    "notice": "yellow",
    "result": "dim",
}


class Entry(NamedTuple):
    at: float
    run: Run
    kind: str
    text: str
    # The number, within its run, of the subagent that it is by or about.
    subagent: int | None = None
    # The run's key, and what tells it from others with that key.
    name: str = ""


class Reader:
    """Each `read()` gives what is new since the one before."""

    def __init__(self, ledger: Ledger, run_id: str, *, full: bool) -> None:
        self._ledger, self._top, self._full = ledger, run_id, full
        self._last_event = 0
        self._logs: dict[str, supervisor.LogReader] = {}
        self._subagents: dict[str, log_format.Subagents] = defaultdict(log_format.Subagents)
        self._finished: set[str] = set()

    def read(self) -> list[Entry]:
        # Events first, so that the runs read next include every run that they name.
        news = events.of_branch(self._ledger, self._top, after=self._last_event)
        branch = {run.id: run for run in runs.branch(self._ledger, self._top)}
        entries: list[Entry] = []
        for run in branch.values():
            if run.id not in self._finished:
                entries += map(self._shortened, self._logged(run))
            if run.state is State.ENDED:
                self._finished.add(run.id)
        for event in news:
            self._last_event, run = event.seq, branch[event.run or ""]
            if described := _describe(event, run):
                number = self._subagents[run.id].by_task.get(event.data.get("id", ""))
                entries.append(Entry(round(event.at, 3), run, *described, number))
        names = _names(branch.values()) if entries else {}
        entries = [entry._replace(name=names[entry.run.id]) for entry in entries]
        # Times are in whole milliseconds, so a start can tie with its run's first lines.
        return sorted(entries, key=lambda entry: (entry.at, entry.kind != "start"))

    def _shortened(self, entry: Entry) -> Entry:
        if self._full:
            return entry
        kept = "\n".join(entry.text[:BRIEF_CHARS].split("\n")[:BRIEF_LINES])
        if cut := len(entry.text) - len(kept):
            kept += f" … ({cut:,} more characters)"
        return entry._replace(text=kept)

    def _logged(self, run: Run) -> Iterator[Entry]:
        log = self._logs.setdefault(run.id, supervisor.LogReader(self._ledger.home, run.id))
        try:
            for record in log.read():
                yield from _entries(run, self._subagents[run.id], *record)
        except OSError as error:
            if run.started and run.ended and run.kind is not Kind.GROUP:
                gone = isinstance(error, FileNotFoundError)
                why = "was pruned or deleted" if gone else f"cannot be read: {error.strerror}"
                yield Entry(run.ended - 0.002, run, "notice", f"its log {why}")


def _names(branch: Collection[Run]) -> dict[str, str]:
    """By id. Runs that share a key add their item or task, and their id if that is not enough."""
    tags = told_apart(list(branch), {run.id: run.subject for run in branch}, TAG_COLUMNS)
    keys, tagged = Counter(run.key for run in branch), Counter((r.key, tags[r.id]) for r in branch)
    names = {}
    for run in branch:
        tag = tags[run.id]
        if not tag or tagged[run.key, tag] > 1:
            tag = f"{tag} {run.id[:SHORT_ID]}".lstrip()
        names[run.id] = f"{run.key} ({tag})" if keys[run.key] > 1 else run.key
    return names


def _entries(
    run: Run, subagents: log_format.Subagents, at: float, kind: str, data: Any
) -> Iterator[Entry]:
    if kind == "damaged":
        yield Entry(run.created, run, "notice", "a line of its log is damaged")
    elif kind == "claude":
        author = subagents.author_of(data)
        for step in log_format.steps(data):
            yield Entry(at, run, *step, author)
    elif kind != "verdict":  # The ledger has that, also after `prune`.
        yield Entry(at, run, kind, str(data).rstrip())


def _describe(event: Event, run: Run) -> tuple[str, str] | None:
    data = event.data
    match event.kind:
        case "running":
            return (
                "start",
                f"run {run.id}, cap {format_usd(run.cap)}" if run.cap else f"run {run.id}",
            )
        case "waiting" | "stopping":
            return event.kind, data["reason"]
        case "notice":
            return "notice", data["text"].removeprefix(f"{run.key}: ")
        case "continued":
            why = f": {data['why']}" if data["why"] else ""
            return "continued", f"run {run.continues} is {data['action']}{why}"
        case "kept":
            return "continued", f"finished items that are kept: {len(data['runs']):,}"
        case "message_sent":
            return "tell", f"message {data['number']} was sent by {data['sender']}"
        case "message_delivered":
            return "tell", f"message {data['number']} was delivered"
        case "denial":
            return "denial", data["call"]
        case "verified":
            return "verify", f"{data['command']} exited {data['code']}"
        case "subagent_started":
            return "subagent", f"{data['name']} started: {data['description']}"
        case "subagent_ended":
            return "subagent", f"{data['status']}: {data['reason']}".removesuffix(": ")
        case "ended" if run.verdict:
            has_cost = run.started or run.subtree_spent
            cost = f" ({amount(run.subtree_spent, run.subtree_exact)})" if has_cost else ""
            return "verdict", run.verdict.line(run.key) + cost
    return None


def as_json(entry: Entry) -> dict[str, Any]:
    run = entry.run
    place = {"run": run.id, "key": run.key, "level": run.level}
    by_subagent = entry.subagent is not None and entry.kind != "subagent"
    return {**entry._asdict(), "at": iso_time(entry.at), "by_subagent": by_subagent, **place}


def print_entry(entry: Entry) -> None:
    """Later lines of a text are marked, so that a model cannot forge an entry."""
    run, style = entry.run, _STYLES.get(entry.kind, "")
    if entry.kind == "verdict" and run.verdict:
        style = styled(run.verdict.outcome).style
    clock = datetime.fromtimestamp(entry.at).strftime("%H:%M:%S.%f")[:-3]
    indent = " " + "  " * len(run.ancestor_ids)
    who = f"{entry.name} (subagent {entry.subagent})" if entry.subagent else entry.name
    first, *rest = entry.text.splitlines() or [""]
    head = (Styled(clock, "dim"), indent, Styled(who, "cyan"))
    terminal.print_line(*head, Styled(f" {entry.kind}: {first}", style))
    for line in rest:
        terminal.print_line(" " * len(clock), indent, Styled("  | ", "dim"), Styled(line, style))
