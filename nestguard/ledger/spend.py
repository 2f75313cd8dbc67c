"""Booking cost, and the daily and monthly caps on it."""

import json
import time
from collections.abc import Iterator, Sequence

from nestguard.config.settings import Settings
from nestguard.ledger import runs
from nestguard.ledger.database import Ledger
from nestguard.policy.runs import Run
from nestguard.policy.usage import ByModel, Usage, total_cost

QUARTER_SECONDS = 900
EVERYTHING = ""


def book(ledger: Ledger, run: Run, usage: ByModel) -> None:
    """Make `usage` the run's own cost so far."""
    with ledger.write():
        increase = total_cost(usage) - ledger.value(
            "SELECT spent FROM runs WHERE id = ?", (run.id,)
        )
        ledger.rows("DELETE FROM usage WHERE run = ?", (run.id,))
        for model, each in usage.items():
            ledger.rows("INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?)", (run.id, model, *each))
        runs.update(ledger, run, spent=total_cost(usage))
        runs.update_upwards(ledger, run, "subtree_spent = subtree_spent + ?", increase)
        add_to_calendar(ledger, run, cost=increase)


def add_to_calendar(ledger: Ledger, run: Run, *, cost: int = 0, lost: int = 0) -> None:
    """Under the whole ledger, and under the labels of the run and of all above it."""
    ledger.rows(
        """INSERT INTO spend SELECT label, :quarter, :cost, :lost FROM (
            SELECT '' AS label
            UNION SELECT label FROM runs WHERE id IN (SELECT value FROM json_each(:branch))
        ) WHERE true
        ON CONFLICT DO UPDATE SET cost = cost + excluded.cost, lost = lost + excluded.lost""",
        {
            "quarter": int(time.time() // QUARTER_SECONDS),
            "cost": cost,
            "lost": lost,
            "branch": json.dumps([*run.ancestor_ids, run.id]),
        },
    )


def usage_of(ledger: Ledger, run_id: str) -> dict[str, Usage]:
    rows = ledger.rows("SELECT * FROM usage WHERE run = ?", (run_id,))
    return {row["model"]: Usage(*(row[name] for name in Usage._fields)) for row in rows}


def spent_this(
    ledger: Ledger, period: str, label: str = EVERYTHING, *, with_lost: bool = False
) -> int:
    """The spend of the local calendar "day" or "month"."""
    now = time.localtime()
    first_day = now.tm_mday if period == "day" else 1
    start = time.mktime((now.tm_year, now.tm_mon, first_day, 0, 0, 0, 0, 0, -1))
    sql = "SELECT total(cost + lost * ?) FROM spend WHERE label = ? AND quarter >= ?"
    return int(ledger.value(sql, (with_lost, label, int(start // QUARTER_SECONDS))))


def calendar_caps(settings: Settings, labels: Sequence[str]) -> Iterator[tuple[str, str, str, int]]:
    """The label, key, period and amount of each cap on the whole ledger and on these labels."""
    tables = {
        EVERYTHING: settings.limits._asdict(),
        **{name: settings.stated(name) for name in labels},
    }
    for label, table in tables.items():
        for key, period in (("daily_usd", "day"), ("monthly_usd", "month")):
            if (cap := table.get(key)) is not None:
                yield label, key, period, cap
