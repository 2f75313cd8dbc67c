"""Stopping and settling a run in its supervisor's stead.

`python -m nestguard.supervisor.takeover HOME RUN [DESCRIPTOR]` is what a watchdog becomes.
"""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
import time

from nestguard.claude import protocol
from nestguard.claude.transcript import Transcript
from nestguard.ledger import events, lifecycle, runs, spend
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import Verdict
from nestguard.policy.runs import Kind, Run, State
from nestguard.policy.usage import Meter, Usage
from nestguard.supervisor import reaper, settlement
from nestguard.supervisor.family import Family, is_alive
from nestguard.supervisor.process import Worker, chunks


def take_over(
    ledger: Ledger, run_id: str, verdict: Verdict, line: int | None = None, patient: bool = True
) -> None:
    """`line` is the run's stream from `claude`."""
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
            reaper.wait_until(lambda: not is_alive(process), began + reaper.GRACE_SECONDS)
            family.kill(process)
        reaper.await_descendants(ledger, run.id, began + reaper.SETTLE_SECONDS * patient)
    finally:
        family.sweep()
        swept.set()
    reader.join(reaper.GRACE_SECONDS)
    reaper.settle_descendants(ledger, run.id)
    final = seen.result is not None and seen.meter.spent >= run.spent
    if final:
        spend.book(ledger, run, seen.meter.own, run.dearest)
    # The billing route is recorded just before the prompt is sent.
    could_spend = run.billing and not events.of_run(ledger, run.id, "cost_final")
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
        take_over(shared, dead, reaper.KILLED, int(stream[0]) if stream else None)
