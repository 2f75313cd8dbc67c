"""Waiting for a usage limit to reset: who does, and keeping that time out of all timeouts."""

import time
from collections.abc import Sequence

from nestguard.config.settings import Settings
from nestguard.ledger import runs
from nestguard.ledger.database import Ledger
from nestguard.policy.runs import Kind, Run

_WAITERS = "state != 'ended' AND waits_since IS NOT NULL"
_CREDIT = "deadline = deadline + max(0, ? - max(waited_until, ?)), waited_until = ?"


def is_wanted(settings: Settings, lineage: Sequence[Run]) -> bool:
    """For the last of `lineage`. The nearest job that states `wait_for_reset` decides."""
    for run in reversed(lineage):
        if "wait_for_reset" in settings.stated(run.label):
            return settings.job(run.label).wait_for_reset
    return settings.job(lineage[-1].label).wait_for_reset


def patient_top(settings: Settings, lineage: Sequence[Run]) -> Run | None:
    """The topmost `claude`, if it is to be continued after a reset."""
    for index, run in enumerate(lineage):
        if run.kind is Kind.CLAUDE:
            is_patient = is_wanted(settings, lineage[: index + 1])
            return run if is_patient and not run.work.has_open_stdin else None
    return None


def mark(ledger: Ledger, run: Run, *, is_waiting: bool) -> None:
    with ledger.write():
        credit(ledger)
        since = time.time() if is_waiting else None
        ledger.rows("UPDATE runs SET waits_since = ? WHERE id = ?", (since, run.id))


def credit(ledger: Ledger) -> None:
    """Add the time waited so far to the deadlines of the waiting runs, and of those above them.
    Waits that overlap count once."""
    if not ledger.value(f"SELECT 1 FROM runs WHERE {_WAITERS} LIMIT 1"):
        return
    with ledger.write():
        now = time.time()
        sql = f"SELECT * FROM runs WHERE {_WAITERS} ORDER BY waits_since"
        for row in ledger.rows(sql):
            runs.update_upwards(ledger, runs.decode(row), _CREDIT, now, row["waits_since"], now)
