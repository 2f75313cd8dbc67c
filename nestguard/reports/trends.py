"""Which job is getting more expensive: its latest days beside as many before them."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from nestguard.ledger import totals
from nestguard.ledger.database import Ledger
from nestguard.ledger.totals import ALL_TIME, Period, Totals
from nestguard.policy.units import MICRO, to_usd
from nestguard.reports import costs, periods, terminal
from nestguard.reports.periods import Zone
from nestguard.reports.terminal import Money, Styled

# Counted back from the period's end, since a week that has just begun would look cheap.
DAYS = {"day": 1, "week": 7, "month": 30}
MAX_COLUMNS = 8
CENT = MICRO // 100
FIGURES = ("previous", "latest", "change", "%", "runs", "per run")
# A smaller change in the cost of a run gets no remark.
_NOTABLE_SHARE = 0.1


class Spend(NamedTuple):
    """Of one job in one period. Here a run is a whole tree."""

    runs: int = 0
    cost: int = 0
    exact: bool = True

    @property
    def per_run(self) -> float:
        return self.cost / self.runs if self.runs else 0


class Change(NamedTuple):
    job: str
    previous: Spend
    latest: Spend
    # Whether it ran before both periods, so that the previous one is a whole one for it.
    is_established: bool

    @property
    def amount(self) -> int:
        return self.latest.cost - self.previous.cost

    @property
    def share(self) -> float | None:
        return self.amount / self.previous.cost if self.previous.cost else None

    @property
    def share_per_run(self) -> float | None:
        old, new = self.previous.per_run, self.latest.per_run
        return new / old - 1 if old and self.latest.runs else None

    @property
    def remark(self) -> str:
        old, new = self.previous, self.latest
        if new == Spend():
            return "did not run"
        if old == Spend():
            return "ran again" if self.is_established else "new"
        per_run = self.share_per_run or 0
        # Cheaper runs do not explain a rise.
        if per_run >= _NOTABLE_SHARE or (per_run <= -_NOTABLE_SHARE and self.amount <= 0):
            return f"{per_run:+.0%} per run"
        if new.runs == old.runs:
            return ""
        return "more runs" if new.runs > old.runs else "fewer runs"


class Comparison(NamedTuple):
    days: int
    previous: Period
    latest: Period
    # The largest rise first.
    jobs: list[Change]

    def describe(self, zone: Zone) -> list[str]:
        length = "1 day" if self.days == 1 else f"{self.days} days"
        return [
            f"Latest: {length}, {periods.describe(self.latest, zone)}.",
            f"Previous: the {length} before.",
        ]


class History(NamedTuple):
    """Each job's cost in the latest days, weeks or months, oldest first."""

    columns: dict[str, dict[str, Totals]]
    # The columns of which the period, or the time so far, holds only a part.
    incomplete: list[str]
    total: dict[str, Totals]


def compare(ledger: Ledger, unit: str, until: float, label: str | None, zone: Zone) -> Comparison:
    end = min(until, time.time())
    middle, start = (periods.days_before(end, n * DAYS[unit], zone) for n in (1, 2))
    previous, latest = (start, middle), (middle, end)
    with totals.snapshot(ledger):
        old, new = (_spend(ledger, period, label) for period in (previous, latest))
        established = totals.grouped(ledger, "job", {"": (ALL_TIME[0], start)}, label)
    jobs = [
        Change(job, old.get(job, Spend()), new.get(job, Spend()), job in established)
        for job in sorted({*old, *new})
    ]
    # A job with nothing to compare to has not become more expensive, whatever it costs.
    jobs.sort(key=lambda each: ((each.share or 0) <= 0, -each.amount))
    return Comparison(DAYS[unit], previous, latest, jobs)


def _spend(ledger: Ledger, period: Period, label: str | None) -> dict[str, Spend]:
    counts = totals.trees_by_job(ledger, period)
    return {
        job: Spend(counts.get(job, 0), sums.cost, not sums.inexact_runs)
        for job, sums in totals.grouped(ledger, "job", {"": period}, label).items()
    }


def history(ledger: Ledger, unit: str, period: Period, label: str | None, zone: Zone) -> History:
    with totals.snapshot(ledger):
        used = totals.used_part(ledger, period)
        whole = periods.calendar(used, ALL_TIME, unit, zone) if used else {}
        columns, incomplete = {}, []
        for name, (start, end) in list(whole.items())[-MAX_COLUMNS:]:
            part = max(start, period[0]), min(end, period[1])
            columns[name] = totals.grouped(ledger, "job", {"": part}, label)
            if part != (start, end) or end > time.time():
                incomplete.append(name)
        return History(columns, incomplete, totals.grouped(ledger, "job", {"": period}, label))


def figures(changes: Sequence[Change]) -> list[list[object]]:
    """For each job, one for each of FIGURES."""
    # Between the amounts as they are shown, or a change of half a cent would widen the column.
    shown = [
        costs.rounded(each.latest.cost) - costs.rounded(each.previous.cost) for each in changes
    ]
    if any(amount % CENT for amount in shown):
        shown = [each.amount for each in changes]  # It is wide anyway, so its digits must be true.
    return list(map(_figures, changes, shown))


def _figures(change: Change, shown: int) -> list[object]:
    old, new = change.previous, change.latest
    return [
        Money(old.cost, old.exact),
        Money(new.cost, new.exact),
        Money(shown, old.exact and new.exact, is_change=True) if shown else "-",
        "-" if change.share is None else f"{change.share:+,.0%}",
        f"{old.runs:,} → {new.runs:,}",
        Money(round(new.per_run), new.exact) if new.runs else "-",
    ]


def as_json(comparison: Comparison) -> dict[str, Any]:
    def record(spend: Spend) -> dict[str, Any]:
        return {"runs": spend.runs, "cost_usd": to_usd(spend.cost), "exact": spend.exact}

    return {
        "previous": periods.as_json(comparison.previous),
        "latest": periods.as_json(comparison.latest),
        "jobs": [
            {
                "job": each.job,
                "previous": record(each.previous),
                "latest": record(each.latest),
                "change_usd": to_usd(each.amount),
                "remark": each.remark or None,
            }
            for each in comparison.jobs
        ],
    }


def print_comparison(comparison: Comparison, zone: Zone, limit: int | None) -> None:
    for line in comparison.describe(zone):
        terminal.print_line(line)
    jobs = comparison.jobs[:limit]
    rows = [[each.job, *row, each.remark] for each, row in zip(jobs, figures(jobs), strict=True)]
    if rows:
        headers, optional = ("job", *FIGURES, "remark"), ("previous", "runs", "%", "per run")
        kept = ("previous", "latest", "change", "runs", "remark")
        terminal.print_table(headers, rows, right=FIGURES, optional=optional, keep=kept)
    else:
        terminal.print_line("No job ran in either.")


def print_history(found: History, first: list[str], limit: int | None) -> None:
    """The latest column first, since a narrow terminal drops the last. `first` orders the jobs."""
    jobs = [job for job in dict.fromkeys([*first, *found.total]) if job in found.total]
    columns = dict(reversed(found.columns.items()))

    def row(name: str, summed: list[str]) -> list[object]:
        total, *parts = (
            Totals.of(column[job] for job in summed if job in column)
            for column in (found.total, *columns.values())
        )
        every = (total, *parts, total.without(Totals.of(parts)))
        return [name, *(Money(s.cost, not s.inexact_runs) if s.runs else "-" for s in every)]

    rows = [row(job, [job]) for job in jobs[:limit]]
    if rest := jobs[len(rows) :]:
        rows.append(row(costs.OTHERS, rest))
    rows.append(terminal.bold(row("total", jobs)))
    names = [f"{name}*" if name in found.incomplete else name for name in columns]
    if len(names) == MAX_COLUMNS:
        names.append("earlier")
    headers = ["job", "total", *names]
    shown = [each[: len(headers)] for each in rows]
    terminal.print_table(headers, shown, right=headers[1:], optional=names[1:], keep=headers[1:6])
    if found.incomplete:
        terminal.print_line(Styled("* Only a part of it.", "dim"))
