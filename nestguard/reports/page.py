"""The HTML report: one file with no script, which loads nothing."""

from __future__ import annotations

import itertools
import os
import time
from typing import Any, NamedTuple

from nestguard.ledger import continuations, queries
from nestguard.ledger.database import Ledger
from nestguard.ledger.totals import Period, Totals
from nestguard.policy.outcomes import Outcome
from nestguard.policy.runs import Run
from nestguard.reports import (
    attention,
    costs,
    periods,
    terminal,
    tree,
    tree_json,
    trends,
)
from nestguard.reports.attention import Item
from nestguard.reports.costs import Cap, Costs
from nestguard.reports.periods import Zone
from nestguard.reports.tree import Branch, Failure, Line
from nestguard.reports.trends import Change, Comparison, History, Spend

MAX_LABELS = 100
# Of one tree. A larger one keeps the lines that did not go well.
MAX_LINES = 200
_BAD_OUTCOMES = (Outcome.FAILED, Outcome.PARTIAL, Outcome.REFUSED)


class Report(NamedTuple):
    period: Period
    label: str | None
    scope: str
    attention: list[Item]
    comparison: Comparison
    history: History
    spend: dict[str, Costs]
    caps: list[Cap]
    trees: list[Branch]
    zone: Zone


class Bar(NamedTuple):
    """A line's place on its tree's timeline, in percent."""

    line: Line
    left: float
    waited: float
    width: float


class Timeline(NamedTuple):
    top: Run
    status: str
    bars: list[Bar]
    left_out: int
    failures: list[Failure]
    notices: tuple[str, ...]
    cost: str
    reuse: str


def gather(
    ledger: Ledger,
    period: Period,
    label: str | None,
    zone: Zone,
    trees: int,
    caps: list[Cap],
    of_jobs: list[Item],
) -> Report:
    """The latest trees, and the latest of each bad outcome, which good ones must not crowd out."""
    limits = {"day": None, "job": MAX_LABELS, "label": MAX_LABELS, "level": None}
    spend = {by: costs.gather(ledger, by, period, label, zone, most) for by, most in limits.items()}
    tops: dict[str, Run] = {}
    for outcome in (None, *_BAD_OUTCOMES):
        found = queries.latest(
            ledger, trees, period, label=label, outcome=outcome, roots=not label, with_skipped=False
        )
        for run in found:
            top = continuations.latest(ledger, queries.with_wrappers(ledger, run))
            tops[top.id] = top
    latest_first = sorted(tops.values(), key=lambda run: -run.created)
    comparison = trends.compare(ledger, "week", period[1], label, zone)
    items = [
        *attention.held(ledger, label),
        *attention.failures(ledger, period, label, zone),
        *of_jobs,
        *attention.nearly_spent(caps),
        *attention.undelivered(ledger, label),
        *attention.jumps(comparison),
    ]
    return Report(
        period=period,
        label=label,
        scope=costs.scope(ledger, period, label, zone),
        attention=items,
        comparison=comparison,
        history=trends.history(ledger, "week", period, label, zone),
        spend=spend,
        caps=caps,
        trees=[tree.load(ledger, run.id) for run in latest_first],
        zone=zone,
    )


def as_json(report: Report) -> dict[str, Any]:
    return {
        **costs.scope_as_json(report.period, report.label, report.zone),
        "attention": [item._asdict() for item in report.attention],
        "comparison": trends.as_json(report.comparison),
        "costs": {
            by: costs.as_json(found.breakdown(), report.caps) for by, found in report.spend.items()
        },
        "trees": [tree_json.as_json(top) for top in report.trees],
    }


def _timeline(top: Branch, now: float) -> Timeline:
    lines = list(tree.lines(top))
    began = top.parts[0].run.created
    length = max(0.001, max(line.item.ended or now for line in lines) - began)

    def bar(line: Line) -> Bar:
        item = line.item
        called, ended = item.created if isinstance(item, Run) else item.started, item.ended or now
        moments = (began, called, item.started or ended, ended)
        return Bar(line, *(100 * (b - a) / length for a, b in itertools.pairwise(moments)))

    dispensable = [bool(line.guide) and line.status == "ok" for line in lines]
    kept = sorted(range(len(lines)), key=dispensable.__getitem__)[:MAX_LINES]
    bars = [bar(lines[at]) for at in sorted(kept)]
    return Timeline(
        top.run,
        tree.status(top.run),
        bars,
        len(lines) - len(bars),
        tree.failures_in(top),
        tree.notices_in(top),
        tree.total_cost(top),
        tree.reuse_summary(top),
    )


def _every_day(spend: Costs, zone: Zone) -> list[tuple[str, Totals]]:
    """With the days on which nothing ran, so that the chart's axis is time."""
    days = list(spend.rows)
    if not days:
        return []
    used = periods.parse_period(days[0], days[-1], zone)
    return [
        (day, spend.rows.get(day, Totals())) for day in periods.calendar(used, used, "day", zone)
    ]


def _changes(report: Report) -> list[Change]:
    """With the jobs that ran only in the weeks before, such as monthly ones."""
    changes = {each.job: each for each in report.comparison.jobs}
    for jobs in reversed(report.history.columns.values()):
        for job in jobs:
            changes.setdefault(job, Change(job, Spend(), Spend(), is_established=True))
    return list(changes.values())


def _weekly(history: History, job: str) -> list[tuple[str, str, float]]:
    """Each week's name, cost, and height in percent."""
    weeks = {week: jobs.get(job, Totals()) for week, jobs in history.columns.items()}
    most = max((sums.cost for sums in weeks.values()), default=0) or 1
    return [
        (week, costs.amount(sums.cost, not sums.inexact_runs), 100 * sums.cost / most)
        for week, sums in weeks.items()
    ]


def render(report: Report) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(os.path.join(os.path.dirname(__file__), "templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        amount=costs.amount,
        cells=terminal.cells,
        change_figures=trends.figures,
        cost_figures=costs.figures,
        run_figures=tree.figures,
        name=tree.name,
        weekly=lambda job: _weekly(report.history, job),
        plain=terminal.safe,
        when=lambda at: periods.format_minute(at, report.zone),
    )
    now, changes = time.time(), _changes(report)
    return environment.get_template("report.html").render(
        report=report,
        spend=report.spend,
        changes=changes[:MAX_LABELS],
        has_more_jobs=len(changes) > MAX_LABELS,
        change_headers=trends.FIGURES,
        days=_every_day(report.spend["day"], report.zone),
        timelines=[_timeline(top, now) for top in report.trees],
        headers=costs.FIGURES,
        now=now,
    )
