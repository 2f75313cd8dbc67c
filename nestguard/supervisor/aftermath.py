"""What goes out when a whole tree has ended. Nothing here may change its verdict."""

from __future__ import annotations

from nestguard.ledger.database import Ledger
from nestguard.policy.runs import Run


def announce(ledger: Ledger, root: Run) -> None:
    """Called once for each tree, by whoever settles its root."""
