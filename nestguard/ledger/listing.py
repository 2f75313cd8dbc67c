"""Finding the latest runs that match a filter, however long the ledger is."""

from __future__ import annotations

from nestguard.ledger import runs
from nestguard.ledger.database import Ledger
from nestguard.ledger.totals import ALL_TIME, Period
from nestguard.policy.runs import Kind, Run


def is_empty(ledger: Ledger) -> bool:
    return ledger.value("SELECT 1 FROM runs LIMIT 1") is None


def latest(
    ledger: Ledger,
    limit: int | None,
    period: Period = ALL_TIME,
    *,
    label: str | None = None,
    level: int | None = None,
    outcome: str | None = None,
    tree: str | None = None,
    live: bool = False,
    roots: bool = False,
) -> list[Run]:
    equal = {"label": label, "level": level, "outcome": outcome, "tree": tree}
    conditions = [
        "created >= :since AND created < :until",
        *(f"{name} = :{name}" for name, value in equal.items() if value is not None),
        *["state != 'ended'"] * live,
        *["parent IS NULL"] * roots,
    ]
    # Without statistics, SQLite cannot tell which condition leaves the fewest rows.
    narrowest_first = {
        "runs_live": live,
        "runs_by_task": tree,
        "runs_by_label_and_time": label,
        "runs_by_outcome_and_time": outcome,
        "runs_by_level_and_time": level is not None,
        "runs_by_time": True,
    }
    index = next(name for name, applies in narrowest_first.items() if applies)
    rows = ledger.each(
        f"""SELECT * FROM runs INDEXED BY {index} WHERE {" AND ".join(conditions)}
        ORDER BY created DESC LIMIT :limit""",
        {**equal, "since": period[0], "until": period[1], "limit": limit or -1},
    )
    return [runs.decode(row) for row in rows]


def with_wrappers(ledger: Ledger, run: Run) -> Run:
    """The whole map or series of attempts that a run is part of, else the run itself."""
    while run.parent and wraps(parent := runs.get(ledger, run.parent), run):
        run = parent
    return run


def wraps(parent: Run, child: Run) -> bool:
    return parent.kind is Kind.GROUP and parent.label == child.label
