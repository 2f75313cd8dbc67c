"""Clearing and settling a branch, also for a supervisor that died.

`python -m nestguard.supervisor.reaper HOME RUN [DESCRIPTOR]` is what a watchdog becomes.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable

from nestguard.claude import protocol
from nestguard.claude.transcript import Transcript
from nestguard.ledger import events, lifecycle, runs, spend
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import Verdict, signalled
from nestguard.policy.runs import Kind, Run, State
from nestguard.policy.usage import Meter, Usage
from nestguard.supervisor import liveness, settlement
from nestguard.supervisor.process import Worker, chunks

# How long a process gets to end by itself, and how long descendants get to record their end.
GRACE_SECONDS = 1.0
SETTLE_SECONDS = 1.7

KILLED = signalled(signal.SIGKILL, "its supervisor was killed, or the machine went down")


def wait_until(condition: Callable[[], object], deadline: float) -> None:
    """`deadline` is on the monotonic clock."""
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)


def settle_dead(ledger: Ledger, below: str | None = None) -> None:
    """Settle the runs, all or those `below` one, that nobody supervises any more."""
    for run in reversed(runs.live_below(ledger, below) if below else runs.live(ledger)):
        with ledger.reporting_faults():
            lock = liveness.take_lock(ledger.home, run.id)
        if lock is not None:
            try:
                reap(ledger, run.id, KILLED)
            finally:
                os.close(lock)


def await_descendants(ledger: Ledger, run_id: str, deadline: float) -> None:
    def all_ended() -> bool:
        settle_dead(ledger, run_id)
        return not runs.live_below(ledger, run_id)

    wait_until(all_ended, deadline)


def settle_descendants(ledger: Ledger, run_id: str) -> None:
    """For those whose supervisors did not make it in time."""
    for run in reversed(runs.live_below(ledger, run_id)):
        reap(ledger, run.id, run.stop or KILLED, patient=False)


def reap(
    ledger: Ledger, run_id: str, verdict: Verdict, line: int | None = None, patient: bool = True
) -> None:
    """Stop and settle a run in its supervisor's stead. `line` is its stream from `claude`."""
    from nestguard.supervisor.family import Family, is_alive

    run = runs.get(ledger, run_id)
    if run.state is State.ENDED:
        return
    began = time.monotonic()
    family = Family(run.id)
    process = family.add_recorded(run)
    family.refresh()
    swept = threading.Event()
    seen = Transcript(_meter(ledger, run))
    reader = Worker(lambda: None if line is None else _listen(line, swept, seen))
    try:
        lifecycle.request_stop(ledger, run.id, verdict)
        if process and patient:
            with contextlib.suppress(Exception):
                process.send_signal(signal.SIGINT if run.kind is Kind.CLAUDE else signal.SIGTERM)
            wait_until(lambda: not is_alive(process), began + GRACE_SECONDS)
            family.kill(process)
        await_descendants(ledger, run.id, began + SETTLE_SECONDS * patient)
    finally:
        family.sweep()
        swept.set()
    reader.join(GRACE_SECONDS)
    settle_descendants(ledger, run.id)
    final = seen.result is not None and seen.meter.spent >= run.spent
    if final:
        spend.book(ledger, run, seen.meter.own, run.dearest)
    could_spend = run.kind is Kind.CLAUDE and bool(run.billing)
    settlement.settle(ledger, run, verdict, exact=final or not could_spend)


def _meter(ledger: Ledger, run: Run) -> Meter:
    resumed = events.of_run(ledger, run.id, "resumed")
    baseline = resumed[-1].data["baseline"] if resumed else {}
    return Meter({model: Usage(*usage) for model, usage in baseline.items()})


def _listen(line: int, swept: threading.Event, seen: Transcript) -> None:
    for event in map(protocol.decode, protocol.lines(chunks(line, swept))):
        if event is not None:
            seen.feed(event)


if __name__ == "__main__":
    home, dead, *stream = sys.argv[1:]
    with Ledger(home) as shared:
        reap(shared, dead, KILLED, int(stream[0]) if stream else None)
