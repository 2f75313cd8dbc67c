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
from nestguard.reports import costs, periods, terminal, tree
from nestguard.reports.costs import Cap, Costs
from nestguard.reports.periods import Zone
from nestguard.reports.tree import Branch, Failure, Line

MAX_LABELS = 100
# Of one tree. A larger one keeps the lines that did not go well.
MAX_LINES = 200
_BAD_OUTCOMES = (Outcome.FAILED, Outcome.PARTIAL, Outcome.REFUSED)


class Report(NamedTuple):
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
    ledger: Ledger, period: Period, label: str | None, zone: Zone, trees: int, caps: list[Cap]
) -> Report:
    """The latest trees, and the latest of each bad outcome, which good ones must not crowd out."""
    limits = {"day": None, "job": MAX_LABELS, "label": MAX_LABELS, "level": None}
    spend = {by: costs.gather(ledger, by, period, label, zone, most) for by, most in limits.items()}
    tops: dict[str, Run] = {}
    for outcome in (None, *_BAD_OUTCOMES):
        found = queries.latest(ledger, trees, period, label=label, outcome=outcome, roots=not label)
        for run in found:
            top = continuations.latest(ledger, queries.with_wrappers(ledger, run))
            tops[top.id] = top
    latest_first = sorted(tops.values(), key=lambda run: -run.created)
    return Report(spend, caps, [tree.load(ledger, run.id) for run in latest_first], zone)


def as_json(report: Report) -> dict[str, Any]:
    return {
        "costs": {
            by: costs.as_json(found.breakdown(), report.caps) for by, found in report.spend.items()
        },
        "trees": [tree.as_json(top) for top in report.trees],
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
        cost_figures=costs.figures,
        run_figures=tree.figures,
        name=tree.name,
        plain=terminal.safe,
        when=lambda at: periods.format_time(at, report.zone),
    )
    now = time.time()
    return environment.get_template("report.html").render(
        spend=report.spend,
        days=_every_day(report.spend["day"], report.zone),
        caps=report.caps,
        timelines=[_timeline(top, now) for top in report.trees],
        headers=costs.FIGURES,
        zone=report.zone or time.strftime("%Z"),
        now=now,
    )
