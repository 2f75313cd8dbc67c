"""Which faults the owner has heard of, so that a repeating one does not flood."""

from __future__ import annotations

import time
from typing import NamedTuple

from nestguard.ledger.database import Ledger

# Under a day, so that a daily job tells of its fault every day.
QUIET_SECONDS = 12 * 3600
# Models reword their reasons, so new words alone must not open the gate for ever.
MAX_WORDINGS = 3

_EXACTLY = "label = ? AND cause = ? AND gist = ?"


class Fault(NamedTuple):
    label: str
    cause: str
    gist: str


def claim(ledger: Ledger, fault: Fault) -> int | None:
    """None if the owner has heard enough of this; else how many runs have gone untold."""
    now = time.time()
    with ledger.write():
        recent = ledger.rows(
            "SELECT gist FROM told_faults WHERE label = ? AND cause = ? AND at > ?",
            (fault.label, fault.cause, now - QUIET_SECONDS),
        )
        gists = [row["gist"] for row in recent]
        if fault.gist in gists or len(gists) >= MAX_WORDINGS:
            alike = fault._replace(gist=gists[0])
            ledger.rows(f"UPDATE told_faults SET held = held + 1 WHERE {_EXACTLY}", alike)
            return None
        untold = ledger.value("SELECT total(held) FROM told_faults WHERE label = ?", (fault.label,))
        ledger.rows("UPDATE told_faults SET held = 0 WHERE label = ?", (fault.label,))
        ledger.rows(
            "DELETE FROM told_faults WHERE label = ? AND at <= ?",
            (fault.label, now - QUIET_SECONDS),
        )
        ledger.rows("INSERT INTO told_faults VALUES (?, ?, ?, ?, 0)", (*fault, now))
        return int(untold)


def release(ledger: Ledger, fault: Fault) -> None:
    """For a message that reached nobody, so that the next run tries again."""
    with ledger.write():
        ledger.rows(f"DELETE FROM told_faults WHERE {_EXACTLY}", fault)


def forget(ledger: Ledger, label: str) -> None:
    with ledger.write():
        ledger.rows("DELETE FROM told_faults WHERE label = ?", (label,))
