"""What the audit reads: the whole ledger, in order."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator

from nestguard.ledger import events, runs
from nestguard.ledger.database import Ledger
from nestguard.policy.runs import Run


def trees(ledger: Ledger) -> Iterator[list[Run]]:
    """Each tree's runs, oldest first."""
    rows = ledger.each("SELECT * FROM runs ORDER BY tree, seq")
    for _, tree in itertools.groupby(rows, lambda row: row["tree"]):
        yield [runs.decode(row) for row in tree]


def events_of_kinds(ledger: Ledger, *kinds: str) -> Iterator[events.Event]:
    sql = "SELECT * FROM events WHERE kind IN (SELECT value FROM json_each(?)) ORDER BY seq"
    return map(events.decode, ledger.each(sql, (json.dumps(kinds),)))
