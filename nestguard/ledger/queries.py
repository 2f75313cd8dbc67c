"""Searches of the ledger for lists, reports, the audit and resumed maps."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator

from nestguard.ledger import events, runs
from nestguard.ledger.database import Ledger
from nestguard.ledger.totals import ALL_TIME, Period
from nestguard.policy.runs import Kind, Run

_LATEST = "ORDER BY seq DESC LIMIT 1"
_CAUSE = "ifnull(json_extract(verdict, '$.cause'), '')"
# A skip and a refused overlap say nothing about the work.
_IS_ABOUT_WORK = f"{_CAUSE} NOT IN ('skipped', 'overlap')"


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
    ]
    if live:
        conditions.append("state != 'ended'")
    if roots:
        conditions.append("parent IS NULL")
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


def last_of_label(ledger: Ledger, label: str, *, root: bool) -> Run | None:
    condition = "label = ? AND (+parent IS NULL OR NOT ?)"
    found = runs.select(ledger, f"{condition} AND {_IS_ABOUT_WORK} {_LATEST}", label, root)
    return with_wrappers(ledger, found[0]) if found else None


def last_root(ledger: Ledger) -> Run | None:
    return next(iter(runs.select(ledger, f"+parent IS NULL AND {_IS_ABOUT_WORK} {_LATEST}")), None)


def last_skip(ledger: Ledger, label: str, after: Run | None) -> Run | None:
    condition = "label = ? AND seq > ifnull((SELECT seq FROM runs WHERE id = ?), 0)"
    condition += f" AND {_CAUSE} = 'skipped' {_LATEST}"
    return next(iter(runs.select(ledger, condition, label, after and after.id)), None)


def has_namesake(ledger: Ledger, root: Run) -> bool:
    """Whether another root of this label ran beside or after it, or in another folder."""
    sql = f"""SELECT 1 FROM runs WHERE label = ? AND +parent IS NULL AND id != ?
        AND (ended IS NULL OR ended > ? OR cwd != ?) AND {_IS_ABOUT_WORK} LIMIT 1"""
    return bool(ledger.value(sql, (root.label, root.id, root.created, root.cwd)))


def tree_ended(ledger: Ledger, run_id: str) -> float | None:
    """When the root above a run ended. None while it lives, and for an unknown run."""
    ended: float | None = ledger.value(
        "SELECT ended FROM runs WHERE id = (SELECT tree FROM runs WHERE id = ?)", (run_id,)
    )
    return ended


def damage(ledger: Ledger) -> str | None:
    """The first error that SQLite finds in the file."""
    found = str(ledger.value("PRAGMA quick_check(1)"))
    return None if found == "ok" else found


def trees(ledger: Ledger) -> Iterator[list[Run]]:
    """Each tree's runs, oldest first."""
    rows = ledger.each("SELECT * FROM runs ORDER BY tree, seq")
    for _, tree in itertools.groupby(rows, lambda row: row["tree"]):
        yield [runs.decode(row) for row in tree]


def events_of_kinds(ledger: Ledger, *kinds: str) -> Iterator[events.Event]:
    sql = "SELECT * FROM events WHERE kind IN (SELECT value FROM json_each(?)) ORDER BY seq"
    return map(events.decode, ledger.each(sql, (json.dumps(kinds),)))


def begin_map(ledger: Ledger, group: Run, *, resumes: bool) -> None:
    events.add(ledger, group.id, "map_started", resumes=resumes)
