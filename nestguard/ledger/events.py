"""The append-only record of what happened."""

import json
import time
from typing import Any, NamedTuple

from nestguard.ledger.database import Ledger

# Selects a run and its descendants as `branch(id)`, given the parameter `:run`.
BRANCH = """WITH RECURSIVE branch(id) AS (
    VALUES (:run) UNION ALL SELECT runs.id FROM branch JOIN runs ON runs.parent = branch.id
)"""


class Event(NamedTuple):
    seq: int
    run: str | None
    at: float
    kind: str
    data: dict[str, Any]


def add(ledger: Ledger, run: str | None, kind: str, /, **data: object) -> None:
    with ledger.write():
        ledger.rows(
            "INSERT INTO events (run, at, kind, data) VALUES (?, ?, ?, ?)",
            (run, time.time(), kind, json.dumps(data)),
        )


def of_run(ledger: Ledger, run: str, *kinds: str) -> list[Event]:
    sql = f"SELECT * FROM events WHERE run = ? AND kind IN ({', '.join('?' * len(kinds))})"
    return [decode(row) for row in ledger.rows(f"{sql} ORDER BY seq", (run, *kinds))]


def of_branch(ledger: Ledger, run: str, *kinds: str, after: int = 0) -> list[Event]:
    """The events of a run and its descendants, oldest first; with no `kinds`, all of them."""
    rows = ledger.rows(
        f"""{BRANCH} SELECT events.* FROM branch CROSS JOIN events ON events.run = branch.id
        WHERE events.seq > :after
        AND (:kinds = '[]' OR events.kind IN (SELECT value FROM json_each(:kinds)))
        ORDER BY events.seq""",
        {"run": run, "kinds": json.dumps(kinds), "after": after},
    )
    return [decode(row) for row in rows]


def decode(row: Any) -> Event:
    return Event(row["seq"], row["run"], row["at"], row["kind"], json.loads(row["data"]))


def last_number(ledger: Ledger) -> int:
    return int(ledger.value("SELECT coalesce(max(seq), 0) FROM events"))


def since(ledger: Ledger, number: int) -> list[Event]:
    """Of all runs."""
    rows = ledger.rows("SELECT * FROM events WHERE seq > ? ORDER BY seq", (number,))
    return [decode(row) for row in rows]
