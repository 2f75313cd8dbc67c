"""What `job list`, `doctor` and `prune` ask of the ledger."""

from __future__ import annotations

from nestguard.ledger import listing, runs
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import Cause
from nestguard.policy.runs import Run


def latest(ledger: Ledger, label: str, *, root: bool) -> Run | None:
    """Passes over a refused overlap, which says nothing about the work."""
    rows = ledger.rows(
        "SELECT * FROM runs WHERE label = ? AND (+parent IS NULL OR NOT ?) "
        "AND json_extract(verdict, '$[2]') IS NOT ? ORDER BY seq DESC LIMIT 1",
        (label, root, Cause.OVERLAP),
    )
    return listing.with_wrappers(ledger, runs.decode(rows[0])) if rows else None


def tree_ended(ledger: Ledger, run_id: str) -> float | None:
    """When the root above a run ended. None while it lives, and for an unknown run."""
    ended: float | None = ledger.value(
        "SELECT ended FROM runs WHERE id = (SELECT tree FROM runs WHERE id = ?)", (run_id,)
    )
    return ended


def damage(ledger: Ledger) -> str | None:
    """The first fault that SQLite finds in the file."""
    found = str(ledger.value("PRAGMA quick_check(1)"))
    return None if found == "ok" else found
