"""Searches of the ledger for lists, reports, the audit and resumed maps."""

from __future__ import annotations

import itertools
import json
import sys
from collections.abc import Collection, Iterator

from nestguard.ledger import events, runs
from nestguard.ledger.database import Ledger
from nestguard.ledger.totals import ALL_TIME, Period
from nestguard.policy.outcomes import Cause
from nestguard.policy.runs import ADOPTED, UNNAMED, Kind, Run
from nestguard.policy.units import MAX_SECONDS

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
    with_skipped: bool = True,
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
    if not with_skipped:
        conditions.append("(+outcome IS NOT 'ok' OR started IS NOT NULL)")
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


def standing_failures(
    ledger: Ledger, period: Period, label: str | None
) -> list[tuple[str, int, float]]:
    """The trees that did not end OK, and whose work has not been done since, latest first.

    Those that ended alike are one: the latest's id, their number, and when the first began.
    An overlap, a pause and the owner's own stop are no news to the owner.
    """
    rows = ledger.rows(
        """WITH roots AS MATERIALIZED (
            SELECT id, created, started, outcome, verdict, label || '@' || CASE
                WHEN label IN (:unnamed, :adopted) THEN task || '@' || cwd
                WHEN json_extract(work, '$.is_named') THEN task ELSE '' END AS piece
            FROM runs WHERE parent IS NULL AND +created >= :since
        ), done AS MATERIALIZED (
            SELECT piece, max(created) AS at FROM roots
            WHERE outcome = 'ok' AND started IS NOT NULL GROUP BY piece
        ), standing AS (
            SELECT id, created, count(*) OVER alike AS times, min(created) OVER alike AS first,
                max(created) OVER alike AS last
            FROM roots LEFT JOIN done USING (piece)
            WHERE outcome != 'ok' AND created > ifnull(at, 0) AND created < :until
            AND json_extract(verdict, '$.cause') NOT IN (:overlap, :pause)
            AND json_extract(verdict, '$.by_owner') IS NOT 1
            AND NOT EXISTS (SELECT 1 FROM runs WHERE continues = roots.id AND continues != '')
            AND (:label IS NULL
                OR EXISTS (SELECT 1 FROM runs WHERE tree = roots.id AND +label = :label))
            WINDOW alike AS (PARTITION BY piece, json_extract(verdict, '$.cause', '$.below'))
        )
        SELECT id, times, first FROM standing WHERE created = last ORDER BY created DESC""",
        {"since": period[0], "until": period[1], "label": label}
        | {"unnamed": UNNAMED, "adopted": ADOPTED, "overlap": Cause.OVERLAP, "pause": Cause.PAUSE},
    )
    return [(ident, times, first) for ident, times, first in rows]


def last_deliveries(ledger: Ledger, since: float) -> list[tuple[str, list[str]]]:
    """Each label that the owner was notified of, with the errors of its last notification."""
    rows = ledger.rows(
        """SELECT label, data, max(events.seq) FROM runs INDEXED BY runs_by_time
        CROSS JOIN events ON run = id AND events.kind = 'notified'
        WHERE created >= ? GROUP BY label""",
        (since,),
    )
    return [(label, json.loads(data)["failures"]) for label, data, _ in rows]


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


def trees(ledger: Ledger, ids: Collection[str] | None = None) -> Iterator[list[Run]]:
    """Each tree's runs, oldest first."""
    chosen = "" if ids is None else "WHERE tree IN (SELECT value FROM json_each(:ids))"
    sql = f"SELECT * FROM runs {chosen} ORDER BY tree, seq"
    rows = ledger.each(sql, {"ids": json.dumps([*(ids or ())])})
    for _, tree in itertools.groupby(rows, lambda row: row["tree"]):
        yield [runs.decode(row) for row in tree]


def trees_on_tasks(ledger: Ledger, tasks: Collection[str], period: Period) -> set[str]:
    """The trees with a run that had one of these tasks at some time in the period."""
    rows = ledger.rows(
        f"""SELECT tree FROM runs INDEXED BY runs_by_time
        WHERE created >= :since - {MAX_SECONDS} AND created <= :until -- No run lives longer.
        AND ifnull(ended, :since) >= :since AND task IN (SELECT value FROM json_each(:tasks))""",
        {"since": period[0], "until": period[1], "tasks": json.dumps([*tasks])},
    )
    return {tree for (tree,) in rows}


def board_tasks_among(ledger: Ledger, tasks: Collection[str]) -> set[str]:
    sql = "SELECT id FROM tasks WHERE id IN (SELECT value FROM json_each(?))"
    return {task for (task,) in ledger.rows(sql, (json.dumps([*tasks]),))}


def events_of_kinds(
    ledger: Ledger, *kinds: str, first: int = 0, last: int = sys.maxsize
) -> Iterator[events.Event]:
    """`first` and `last` are events' numbers."""
    sql = """SELECT * FROM events WHERE kind IN (SELECT value FROM json_each(?))
        AND seq BETWEEN ? AND ? ORDER BY seq"""
    return map(events.decode, ledger.each(sql, (json.dumps(kinds), first, last)))


def begin_map(ledger: Ledger, group: Run, *, resumes: bool) -> None:
    events.add(ledger, group.id, "map_started", resumes=resumes)
