"""Pauses and reached usage limits: standing reasons to start nothing."""

import time
from typing import NamedTuple

from nestguard.ledger import events
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import Cause


class Hold(NamedTuple):
    cause: Cause
    # For a pause the label, or "" for everything. For a usage limit the login.
    subject: str
    until: float | None


def place(ledger: Ledger, hold: Hold) -> None:
    with ledger.write():
        ledger.rows("INSERT OR REPLACE INTO holds VALUES (?, ?, ?)", hold)
        events.add(ledger, None, "hold_placed", **hold._asdict())


def lift(ledger: Ledger, hold: Hold) -> None:
    with ledger.write():
        ledger.rows("DELETE FROM holds WHERE kind = ? AND subject = ?", hold[:2])
        events.add(ledger, None, "hold_lifted", **hold._asdict())


def standing(ledger: Ledger) -> list[Hold]:
    rows = ledger.rows("SELECT * FROM holds WHERE until IS NULL OR until > ?", (time.time(),))
    return [Hold(Cause(kind), subject, until) for kind, subject, until in rows]
