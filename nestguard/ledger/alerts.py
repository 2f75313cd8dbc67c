"""Which failures the owner has heard of, so that a repeating one does not flood."""

import time
from typing import NamedTuple

from nestguard.ledger.database import Ledger

# Under a day, so that a daily job tells of its alert every day.
QUIET_SECONDS = 12 * 3600
# Models reword their reasons, so new words alone must not open the gate for ever.
MAX_WORDINGS = 3

_EXACTLY = "label = ? AND cause = ? AND fingerprint = ?"


class Alert(NamedTuple):
    label: str
    cause: str
    fingerprint: str


def claim(ledger: Ledger, alert: Alert) -> int | None:
    """None if the owner has heard enough of this; else how many runs have gone untold."""
    now = time.time()
    with ledger.write():
        recent = ledger.rows(
            "SELECT fingerprint FROM sent_alerts WHERE label = ? AND cause = ? AND at > ?",
            (alert.label, alert.cause, now - QUIET_SECONDS),
        )
        fingerprints = [row["fingerprint"] for row in recent]
        if alert.fingerprint in fingerprints or len(fingerprints) >= MAX_WORDINGS:
            alike = alert._replace(fingerprint=fingerprints[0])
            ledger.rows(f"UPDATE sent_alerts SET held = held + 1 WHERE {_EXACTLY}", alike)
            return None
        untold = ledger.value("SELECT total(held) FROM sent_alerts WHERE label = ?", (alert.label,))
        ledger.rows("UPDATE sent_alerts SET held = 0 WHERE label = ?", (alert.label,))
        ledger.rows(
            "DELETE FROM sent_alerts WHERE label = ? AND at <= ?",
            (alert.label, now - QUIET_SECONDS),
        )
        ledger.rows("INSERT INTO sent_alerts VALUES (?, ?, ?, ?, 0)", (*alert, now))
        return int(untold)


def release(ledger: Ledger, alert: Alert) -> None:
    """For a message that reached nobody, so that the next run tries again."""
    with ledger.write():
        ledger.rows(f"DELETE FROM sent_alerts WHERE {_EXACTLY}", alert)


def forget(ledger: Ledger, label: str) -> None:
    with ledger.write():
        ledger.rows("DELETE FROM sent_alerts WHERE label = ?", (label,))
