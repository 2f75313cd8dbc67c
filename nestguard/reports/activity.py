"""What a live run is doing or waiting for, from its events and the end of its log."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from nestguard import supervisor
from nestguard.claude import log_format
from nestguard.claude.log_format import Phase
from nestguard.config import paths
from nestguard.ledger import events, reservations
from nestguard.ledger.database import Ledger
from nestguard.ledger.events import Event
from nestguard.policy.outcomes import Cause, one_line
from nestguard.policy.runs import Kind, Run, State

TAIL_BYTES = 2**18
MAX_CHARS = 200
_WAITS = {
    Cause.RUNS: ("slot", "waiting for a free slot"),
    Cause.MONEY: ("money", "waiting for money held by others"),
    Cause.USAGE_LIMIT: ("usage_reset", "waiting for a usage reset"),
}
_PHASES = {
    Phase.MODEL: "waiting for the model",
    Phase.RETRY: "retrying the API",
    Phase.SUBAGENTS: "waiting for subagents",
    Phase.IDLE: "waiting for background work",
}
_STEPS = ("waiting", "running", "stopping", "committed", "cost_final", "verified", "merging")


class Activity(NamedTuple):
    kind: str
    text: str
    since: float


def of_run(
    ledger: Ledger, run: Run, children: Sequence[Run], *, has_subagents: bool, may_read: bool
) -> Activity:
    """`children` are its live ones. `may_read` is for its log."""
    steps = events.of_run(ledger, run.id, *_STEPS)
    if found := steps and _outside_its_work(run, steps):
        return found
    began = run.started or run.created
    if run.kind is Kind.CLAUDE and run.billing and may_read:
        own = _of_model(ledger, run, has_subagents)
    elif run.started is None or (run.kind is Kind.CLAUDE and not run.billing):
        own = Activity("starting", "starting", began)
    else:
        own = Activity("working", "working", began)
    if children and own.kind not in (Phase.MODEL, Phase.RETRY, "money"):
        count = "1 child" if len(children) == 1 else f"{len(children)} children"
        return Activity("children", f"waiting for {count}", min(each.created for each in children))
    return own


def _outside_its_work(run: Run, steps: Sequence[Event]) -> Activity | None:
    last = steps[-1]
    if run.state is State.STOPPING:
        asked = next((step.at for step in steps if step.kind == "stopping"), last.at)
        return Activity("stopping", "stopping", asked)
    if last.kind == "waiting" and not run.billing:
        kind, text = _WAITS.get(last.data.get("cause", ""), ("queue", last.data["reason"]))
        return Activity(kind, text, last.at)
    if last.kind in ("waiting", "running"):
        return None
    if checking := [step for step in steps if step.kind == "cost_final"]:
        done = sum(step.kind == "verified" and step.seq > checking[-1].seq for step in steps)
        if done < len(run.work.checks) or last.kind == "cost_final":
            return Activity("check", "running its check", last.at)
    if run.worktree and run.worktree.target:
        return Activity("merge", f"merging into {run.worktree.target}", last.at)
    return Activity("ending", "ending", last.at)


def _of_model(ledger: Ledger, run: Run, has_subagents: bool) -> Activity:
    path, written = paths.log_file(ledger.home, run.id), run.started or run.created
    with contextlib.suppress(OSError):
        written = os.stat(path).st_mtime
    if reservations.is_held(ledger, run.id):
        return Activity(*_WAITS[Cause.MONEY], written)
    unknown = (Phase.SUBAGENTS if has_subagents else Phase.MODEL, "", written)
    phase, detail, since = log_format.latest_phase(_events_backwards(path)) or unknown
    if phase is Phase.IDLE and has_subagents:
        phase = Phase.SUBAGENTS
    elif phase is Phase.IDLE and run.work.has_open_stdin:
        return Activity(phase, "waiting for its next prompt", since)
    text = ": ".join(filter(None, [_PHASES.get(phase), detail]))
    return Activity(phase, one_line(text, MAX_CHARS), since)


def _events_backwards(path: str) -> Iterator[tuple[float, dict[str, Any]]]:
    tail = b""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - TAIL_BYTES))
        tail = file.read(TAIL_BYTES)
    for line in reversed(tail.split(b"\n")):
        at, kind, data = supervisor.parse_line(line)
        if kind == "claude":
            yield at, data
