"""The ledger as the lines of a log: one for each run, each stale read and each claim."""

from __future__ import annotations

import collections
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nestguard.audit import log
from nestguard.ledger import events, queries, runs
from nestguard.ledger.database import Ledger
from nestguard.ledger.tasks import TaskState
from nestguard.ledger.totals import ALL_TIME
from nestguard.policy.outcomes import Cause, Outcome, Verdict
from nestguard.policy.runs import Kind, Run, State, unresolved
from nestguard.reports.periods import iso_time

Json = dict[str, Any]
SUCCESS = "success"
# After these, what a run has handed in cannot be trusted, though it ran to its end.
_UNTRUSTED = (Cause.STATUS, Cause.VERIFY, Cause.PROTECT)
_TASK_EVENTS = ("task_claimed", "task_moved", "task_released", "task_conflict", "task_unchanged")
_FILE_EVENTS = ("workspace_read", "workspace_put", State.ENDED)
_STATUS = {TaskState.DONE: "ok", TaskState.REVIEW: "ok", TaskState.FAILED: "failed"}


def export(ledger: Ledger) -> Iterator[Json]:
    stale = _stale_reads(ledger, queries.events_of_kinds(ledger, *_FILE_EVENTS))
    return _lines(ledger, queries.trees(ledger), stale, _claims(ledger))


def _export_tree(ledger: Ledger, root: Run) -> Iterator[Json]:
    """A tree's lines, with the claims on its tasks, and other runs that had them meanwhile."""
    own = events.of_branch(ledger, root.id)
    tasks = {run.task for run in runs.branch(ledger, root.id)}
    on_board = queries.board_tasks_among(ledger, tasks)
    on_board |= {event.data["task"] for event in own if event.kind in _TASK_EVENTS}
    # No index finds the board's events, so only a tree that used the board has them read.
    claims = [claim for claim in _claims(ledger) if claim.task in on_board] if on_board else []
    ids = queries.trees_on_tasks(ledger, tasks, (root.created, root.ended or ALL_TIME[1]))
    if claims:
        ids |= queries.trees_on_tasks(ledger, on_board, (claims[0].started, ALL_TIME[1]))
    first, last = (own[0].seq, own[-1].seq) if own else (0, 0)
    meanwhile = queries.events_of_kinds(ledger, *_FILE_EVENTS, first=first, last=last)
    lines = _lines(ledger, queries.trees(ledger, ids), _stale_reads(ledger, meanwhile), claims)
    wanted = tasks | on_board
    return (line for line in lines if line["task_id"] in wanted)


def _lines(
    ledger: Ledger,
    trees: Iterable[list[Run]],
    stale: Mapping[str, dict[str, StaleRead]],
    claims: Sequence[Claim],
) -> Iterator[Json]:
    on_task: dict[str, list[Run]] = {claim.task: [] for claim in claims}
    for tree in trees:
        by_id = {run.id: run for run in tree}
        hidden = _hidden(tree)
        for run in tree:
            is_worker = run.kind is not Kind.GROUP and run.started is not None
            if is_worker and run.task in on_task:
                on_task[run.task].append(run)
            if is_worker or run.id in stale or run.id in hidden:
                line = _run_line(run, _scope(run, by_id), is_hidden=run.id in hidden)
                yield from [
                    {**line, "based_on_version": old, "current_version": new, "file": file}
                    for file, old, new in stale.get(run.id, {}).values()
                ] or [line]
    held = collections.Counter(claim.run for claim in claims)
    for claim in claims:
        worker = _worker(ledger, claim, on_task[claim.task], held[claim.run] == 1)
        yield _claim_line(claim, worker)


def ledger_lines(ledger: Ledger, root: Run | None = None) -> Iterator[log.Line]:
    exported = _export_tree(ledger, root) if root else export(ledger)
    return (log.parse(fields["source"], fields) for fields in exported)


def _hidden(tree: Sequence[Run]) -> set[str]:
    """The runs that ended badly, unresolved, under a parent that is OK nevertheless."""
    children: dict[str | None, list[Run]] = {r.id: [] for r in tree if r.is_ok}
    for run in sorted(tree, key=lambda run: -(run.ended or 0)):
        children.get(run.parent, []).append(run)
    return {child.id for siblings in children.values() for child, _ in unresolved(siblings)}


def _scope(run: Run, tree: Mapping[str, Run]) -> str:
    """Where another run of this task would be the same work."""
    if run.kind is Kind.GROUP:
        return f"run {run.id}"
    above = [tree[ident] for ident in run.ancestor_ids if ident in tree]
    for ancestor in reversed(above):
        # To hand one's own task down is not to double it, and optional branches stand apart.
        if ancestor.optional or (ancestor.task == run.task and ancestor.kind is not Kind.GROUP):
            return f"run {ancestor.id}"
    if not re.fullmatch(r"-([0-9a-f]{8}){1,2}", run.task.removeprefix(run.label)):
        return (above[0] if above else run).cwd
    # The same words mean other work in another folder, and any worker may run the same check.
    return f"{run.cwd} {run.parent}" if run.kind is Kind.EXEC and run.parent else run.cwd


def _run_line(run: Run, scope: str, *, is_hidden: bool) -> Json:
    verdict = run.verdict
    is_success = is_hidden or (verdict is not None and verdict.ok)
    counted_as = "resolved" if run.resolution else verdict and verdict.outcome
    return {
        "task_id": run.task,
        "agent_id": f"{run.label}/{run.id}",
        "attempt": run.attempt,
        "status": verdict.outcome if verdict else "running",
        "stop_reason": verdict.cause or None if verdict else None,
        "counted_as": SUCCESS if is_success else counted_as,
        "based_on_version": None,
        "current_version": None,
        "max_attempts": run.max_attempts or None,
        "started_at": iso_time(run.started),
        "ended_at": iso_time(run.ended),
        "source": f"run {run.id}",
        log.SCOPE: scope,
    }


def _worker(ledger: Ledger, claim: Claim, on_task: Sequence[Run], is_sole: bool) -> Run | None:
    """The run whose verdict is a verdict on this claim. Of many claims it says nothing."""
    if not (claim.counts and claim.ended):
        return None
    during = [r for r in on_task if claim.started <= r.created <= claim.ended or r.id == claim.run]
    if during:
        return max(during, key=lambda run: run.created)
    return runs.find(ledger, claim.run) if claim.run and is_sole else None


def _contradicts(claim: Claim, worker: Run, verdict: Verdict) -> bool:
    if worker.resolution:
        return False
    if worker.task == claim.task:
        return not verdict.ok
    return verdict.outcome is Outcome.PARTIAL or verdict.cause in _UNTRUSTED


def _claim_line(claim: Claim, worker: Run | None) -> Json:
    line = {
        "task_id": claim.task,
        "agent_id": claim.agent,
        "attempt": claim.attempt,
        "status": claim.status,
        "stop_reason": None,
        "counted_as": SUCCESS if claim.counts else None,
        "based_on_version": None,
        "current_version": None,
        "started_at": iso_time(claim.started),
        "ended_at": iso_time(claim.ended),
        "source": f"board {claim.board}",
        log.SCOPE: f"board {claim.board}",
    }
    if worker and (verdict := worker.verdict) and _contradicts(claim, worker, verdict):
        source = f"board {claim.board}, run {worker.id}"
        line |= {"status": verdict.outcome, "stop_reason": verdict.cause, "source": source}
    return line


@dataclass(slots=True)
class Claim:
    board: str
    task: str
    agent: str
    run: str | None
    attempt: int
    started: float
    ended: float | None = None
    status: str = "running"
    # Whether the task stands as done on the strength of this claim.
    counts: bool = False


def _claims(ledger: Ledger) -> list[Claim]:
    """The board's claims, from its events."""
    every: list[Claim] = []
    latest: dict[tuple[str, str], Claim] = {}
    # Ended by somebody else, so the holder may have worked on.
    taken_away: dict[tuple[str, str, str], Claim] = {}
    for _, run, at, kind, data in queries.events_of_kinds(ledger, *_TASK_EVENTS):
        board, task, agent = key = data["board"], data["task"], data["agent"]
        claim = latest.get((board, task))
        if kind == "task_claimed":
            every.append(Claim(board, task, agent, run, data["attempt"], at))
            latest[board, task] = every[-1]
            taken_away.pop(key, None)
        elif "wanted" in data:
            if _STATUS.get(data["wanted"]) == "ok" and key in taken_away:
                late = taken_away.pop(key)
                late.ended, late.status = at, "ok"
        elif claim:
            if claim.ended is None:
                claim.ended, claim.status = at, _STATUS.get(data["state"], "released")
                if agent != claim.agent:
                    taken_away[board, task, claim.agent] = claim
            claim.counts = data["state"] == TaskState.DONE and claim.status == "ok"
    return every


class StaleRead(NamedTuple):
    file: str
    based_on: int
    current: int


class _Versions:
    """Which runs went on from a workspace file that somebody else had replaced."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        # By file, the version that each live run has read, until it or its branch replaces that.
        self._readers: dict[str, dict[str, int]] = {}
        self._files_of: dict[str, set[str]] = {}
        # By run and file: reads that have been overtaken, and those that work was then based on.
        self._overtaken: dict[str, dict[str, StaleRead]] = {}
        self.used: dict[str, dict[str, StaleRead]] = {}

    def read(self, run: str, file: str, version: int) -> None:
        overtaken = self._overtaken.get(run, {})
        if file in overtaken and version >= overtaken[file].current:
            del overtaken[file]
        self._readers.setdefault(file, {})[run] = version
        self._files_of.setdefault(run, set()).add(file)

    def put(self, run: str | None, file: str, version: int) -> None:
        writer = runs.find(self._ledger, run) if run else None
        if writer:
            self._use(writer.id)
        readers = self._readers.get(file, {})
        for reader, known in list(readers.items()):
            if writer and writer.within(reader):
                del readers[reader]
                self._overtaken.get(reader, {}).pop(file, None)
            elif known < version:
                self._overtaken.setdefault(reader, {})[file] = StaleRead(file, known, version)

    def end(self, run: str, outcome: str) -> None:
        if outcome == Outcome.OK:
            self._use(run)
        self._overtaken.pop(run, None)
        for file in self._files_of.pop(run, ()):
            self._readers[file].pop(run, None)

    def _use(self, run: str) -> None:
        for file, read in self._overtaken.pop(run, {}).items():
            self.used.setdefault(run, {}).setdefault(file, read)


def _stale_reads(
    ledger: Ledger, happened: Iterable[events.Event]
) -> dict[str, dict[str, StaleRead]]:
    """By run and file: it wrote, or ended OK, without having read the newer version."""
    versions = _Versions(ledger)
    for event in happened:
        if event.kind == State.ENDED:
            versions.end(event.run or "", event.data["outcome"])
            continue
        file = os.path.join(event.data["workspace"], event.data["name"])
        if event.kind == "workspace_put":
            versions.put(event.run, file, event.data["version"])
        elif event.run:
            versions.read(event.run, file, event.data["version"])
    return versions.used
