"""`nestguard costs`."""

import click

from nestguard.cli import diagnostics
from nestguard.cli.common import json_option, settled_ledger
from nestguard.cli.selecting import (
    MAX_ROWS,
    label_option,
    period_options,
    say_nothing_found,
)
from nestguard.config.settings import Settings
from nestguard.ledger import usage_readings
from nestguard.ledger.database import Ledger
from nestguard.ledger.totals import Period
from nestguard.policy.outcomes import Refusal
from nestguard.reports import costs, terminal, trends
from nestguard.reports.periods import Zone

LATEST_TREES = 50


def caps(ledger: Ledger, label: str | None) -> list[costs.Cap]:
    """A broken configuration must not hide what was spent."""
    try:
        return costs.caps(ledger, Settings.for_folder(), label)
    except (Refusal, OSError) as error:
        diagnostics.say("warning", f"the caps are not shown: {error}")
        return []


@click.command("costs")
@click.option(
    "--by",
    type=click.Choice(costs.GROUPINGS, case_sensitive=False),
    default=["key"],
    multiple=True,
    help="What a row is. The default, key, is label@Ln. A job is a root's label with all below "
    "it; by job or tree, --label chooses roots. Repeat it to group by several. "
    "--by job --by week also shows which job is getting more expensive.",
)
@period_options
@label_option
@click.option(
    "--limit",
    type=click.IntRange(0, MAX_ROWS),
    metavar="N",
    help=f"Sum all but N rows into one; 0 shows all. Only trees have a default, {LATEST_TREES}.",
)
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV that is safe in a spreadsheet.")
def costs_command(
    by: tuple[str, ...],
    period: Period,
    zone: Zone,
    label: str | None,
    limit: int | None,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Show what was spent, and what is left of the daily and monthly caps.

    Each run counts once, with its own cost, at the time when it was called. "per start" is the
    mean cost of a run's first response: the fixed price of having that level.
    """
    if as_json and as_csv:
        raise click.UsageError("choose one of --json and --csv")
    by = tuple(dict.fromkeys(by))
    if limit is None and by == ("tree",):
        limit = LATEST_TREES
    with settled_ledger() as ledger:
        found = costs.break_down(ledger, by, period, label, zone, limit or None)
        readings = usage_readings.latest(ledger)
        comparison = None
        if len(by) == 2 and "job" in by and (units := trends.DAYS.keys() & by):
            comparison = trends.compare(ledger, units.pop(), period[1], label, zone)
        if as_csv:
            costs.print_csv(found)
        elif as_json:
            windows = [costs.reading_as_json(each) for each in readings]
            spent = costs.as_json(found, caps(ledger, label))
            if comparison:
                spent["comparison"] = trends.as_json(comparison)
            scope = costs.scope_as_json(period, label, zone)
            terminal.print_json({**scope, **spent, "subscription": windows})
        else:
            if comparison and found.total.runs:
                trends.print_comparison(comparison, zone, limit or None)
                terminal.print_line()
            terminal.print_line(costs.scope(ledger, period, label, zone))
            if comparison and found.total.runs and by[0] == "job":
                history = trends.history(ledger, by[1], period, label, zone)
                trends.print_history(history, [each.job for each in comparison.jobs], limit or None)
            elif found.total.runs:
                costs.print_table(ledger, found, zone)
            elif label and any(each in costs.WHOLE_TREES for each in by):
                terminal.print_line(f"No tree with the root {label} matches; try --by label.")
            else:
                say_nothing_found(ledger)
            for cap in caps(ledger, label):
                if cap.spent or label or not cap.label:
                    terminal.print_line(cap)
            for reading in readings:
                terminal.print_line(f"subscription: {reading}")
