"""Sums of cost over any period, from the blocks that `schema/v1/30-costs.sql` keeps."""

from __future__ import annotations

import contextlib
import json
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from nestguard.ledger.database import Ledger
from nestguard.policy.units import MAX_SECONDS

# From its first moment up to, but without, its second.
Period = tuple[float, float]
ALL_TIME: Period = (0, 2**36)


class Totals(NamedTuple):
    runs: int = 0
    failed_runs: int = 0
    inexact_runs: int = 0
    cost: int = 0
    failed_cost: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    # The runs that had a first response, and what those responses cost.
    starts: int = 0
    start_cost: int = 0

    @classmethod
    def of(cls, parts: Iterable[Totals]) -> Totals:
        return cls(*map(sum, zip(*parts, strict=True)))

    def without(self, part: Totals) -> Totals:
        return Totals(*map(operator.sub, self, part))


_SUMS = ", ".join(f"sum({name}) AS {name}" for name in Totals._fields)
_KEYS = {
    "period": "period",
    "job": "c.job",
    "label": "c.label",
    "level": "'L' || c.level",
    "key": "c.label || '@L' || c.level",
    "model": "c.model",
}
_TREE_KEY = "(SELECT label || '@L' || level || ' ' || id FROM runs WHERE id = c.tree)"


@contextlib.contextmanager
def snapshot(ledger: Ledger) -> Iterator[None]:
    """Reads that agree with each other, and hold up no writer."""
    ledger.rows("BEGIN")
    try:
        yield
    finally:
        ledger.rows("ROLLBACK")


def _blocks(start: float, end: float, spans: Sequence[int]) -> Iterator[tuple[int, float, float]]:
    """Cover a period with the largest blocks that fit. Span 0 is a remainder that none does."""
    if start >= end:
        return
    if not spans:
        yield 0, start, end
        return
    span, *smaller = spans
    first, last = math.ceil(start / span) * span, math.floor(end / span) * span
    if first < last:
        yield from _blocks(start, first, smaller)
        yield span, first, last
        start = last
    yield from _blocks(start, end, smaller)


def grouped(
    ledger: Ledger, by: str, periods: Mapping[str, Period], label: str | None = None
) -> dict[str, Totals]:
    """The runs created in these periods, by job, label, level, key, model or the period's name.

    A job is its root's label, and by job that is what `label` chooses.
    """
    spans = [span for (span,) in ledger.rows("SELECT span FROM cost_spans ORDER BY span DESC")]
    pieces = [
        (name, *block) for name, period in periods.items() for block in _blocks(*period, spans)
    ]
    view, model = ("model_costs", "model != ''") if by == "model" else ("run_costs", "model = ''")
    of_label = ("job" if by == "job" else "label") + (" = :label" if label else " != ''")
    series = "label = ''" if by == "period" and not label else of_label
    if by != "job":
        series += " AND job = ''"
    # A unary plus keeps SQLite from indexing that column, which would read every run.
    select = f"SELECT {_KEYS[by]} AS key, {_SUMS} FROM"
    rows = ledger.rows(
        f"""WITH pieces(period, size, since, until) AS MATERIALIZED (
            SELECT {", ".join(f"json_extract(value, '$[{n}]')" for n in range(4))}
            FROM json_each(:pieces)
        ), series AS MATERIALIZED (
            SELECT DISTINCT job, label, model FROM cost_blocks
            WHERE span = :top AND {series} AND {model}
        ), live AS MATERIALIZED (
            SELECT * FROM {view} WHERE state != 'ended' AND +{of_label}
        )
        SELECT key, {_SUMS} FROM (
            {select} series CROSS JOIN pieces CROSS JOIN cost_blocks AS c USING (job, label, model)
            WHERE span = size AND start >= since AND start < until GROUP BY key
            UNION ALL {select} pieces CROSS JOIN {view} AS c
            WHERE size = 0 AND created >= since AND created < until AND +state = 'ended'
            AND {of_label} GROUP BY key
            UNION ALL {select} live AS c CROSS JOIN pieces
            WHERE created >= since AND created < until GROUP BY key
        ) GROUP BY key HAVING sum(runs) > 0""",
        {"pieces": json.dumps(pieces), "top": spans[0], "label": label},
    )
    return {key: Totals(*sums) for key, *sums in rows}


def crossed(
    ledger: Ledger, by: Sequence[str], period: Period, label: str | None, of_roots: bool
) -> dict[tuple[str, ...], Totals]:
    """By keys that no block holds together, so every run of the period is read."""
    keys = ", ".join(_TREE_KEY if each == "tree" else _KEYS[each] for each in by)
    view = "model_costs" if "model" in by else "run_costs"
    rows = ledger.rows(
        f"""SELECT {keys}, {_SUMS} FROM {view} AS c WHERE created >= :since AND created < :until
        AND (:label IS NULL OR c.{"job" if of_roots else "label"} = :label) GROUP BY {keys}""",
        {"since": period[0], "until": period[1], "label": label},
    )
    return {tuple(row[: len(by)]): Totals(*row[len(by) :]) for row in rows}


def of_latest_trees(
    ledger: Ledger, period: Period, label: str | None, limit: int | None
) -> dict[str, Totals]:
    """The same runs by their root's `label@Ln` and id, latest first. `label` chooses roots."""
    values = {"since": period[0], "until": period[1], "label": label, "limit": limit or -1}
    chosen = "{0}created >= :since AND {0}created < :until"
    trees = f"SELECT DISTINCT tree FROM run_costs WHERE {chosen.format('')}"
    if label:
        trees = f"""SELECT tree FROM runs AS top INDEXED BY runs_by_label_and_time
            WHERE label = :label AND parent IS NULL AND created < :until
            AND created >= :since - {MAX_SECONDS} -- No tree lives longer.
            AND EXISTS (SELECT 1 FROM run_costs WHERE tree = top.id AND {chosen.format("+")})"""
    rows = ledger.rows(
        f"""WITH latest AS MATERIALIZED (
            {trees} ORDER BY created DESC LIMIT :limit
        ), sums AS (
            SELECT tree, {_SUMS} FROM latest CROSS JOIN run_costs USING (tree)
            WHERE {chosen.format("+")} GROUP BY tree
        )
        SELECT root.label || '@L' || root.level || ' ' || root.id, sums.*
        FROM sums CROSS JOIN runs AS root ON root.id = sums.tree ORDER BY root.created DESC""",
        values,
    )
    return {key: Totals(*sums) for key, _, *sums in rows}


def creation_times(ledger: Ledger, tree_keys: Iterable[str]) -> dict[str, float]:
    """For the keys of rows by tree, which end with the root's id."""
    keys = {key.rpartition(" ")[2]: key for key in tree_keys}
    sql = "SELECT id, created FROM runs WHERE id IN (SELECT value FROM json_each(?))"
    return {keys[ident]: at for ident, at in ledger.rows(sql, (json.dumps([*keys]),))}


def trees_by_job(ledger: Ledger, period: Period) -> dict[str, int]:
    """How often each job began. A refusal, a skip and a continuation are no beginning."""
    rows = ledger.rows(
        """SELECT label, count(*) AS trees FROM runs INDEXED BY runs_by_time
        WHERE created >= ? AND created < ? AND parent IS NULL AND continues = ''
        AND started IS NOT NULL AND outcome IS NOT 'refused' GROUP BY label""",
        period,
    )
    return {row["label"]: row["trees"] for row in rows}


def used_part(ledger: Ledger, period: Period) -> Period | None:
    """From the first run in a period to just after its last."""
    inside = "FROM runs WHERE created >= :since AND created < :until"
    ((first, last),) = ledger.rows(
        f"SELECT (SELECT min(created) {inside}), (SELECT max(created) {inside})",
        {"since": period[0], "until": period[1]},
    )
    return None if first is None else (first, math.nextafter(last, math.inf))
