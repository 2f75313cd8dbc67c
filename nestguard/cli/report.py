"""`nestguard report`."""

import os

import click

from nestguard import supervisor
from nestguard.cli.common import settled_ledger
from nestguard.cli.costs import caps
from nestguard.cli.selecting import (
    label_option,
    period_options,
    say_nothing_found,
)
from nestguard.config import paths
from nestguard.config.settings import Settings
from nestguard.jobs import overview
from nestguard.ledger.database import Ledger
from nestguard.ledger.totals import Period
from nestguard.policy.outcomes import Refusal, UsageError
from nestguard.reports import attention, page, terminal
from nestguard.reports.periods import Zone

MAX_TREES = 10_000
DEFAULT_FILE = "nestguard-report.html"


@click.command("report")
@click.option(
    "-o",
    "--output",
    "--out",
    type=click.Path(dir_okay=False, allow_dash=True),
    default=DEFAULT_FILE,
    help=f"The file to write, {DEFAULT_FILE} by default; - is stdout.",
)
@period_options
@label_option
@click.option(
    "--trees",
    type=click.IntRange(1, MAX_TREES),
    default=50,
    metavar="N",
    help="Draw the latest N trees, and the latest N of each bad outcome: 50 by default.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the data, and write no file.")
def report_command(
    output: str, period: Period, zone: Zone, label: str | None, trees: int, as_json: bool
) -> None:
    """Write one HTML file with what needs attention, each job's trend, spend, and timelines.

    It loads nothing from the network, and holds no prompts or answers."""
    with settled_ledger() as ledger:
        if output not in ("-", DEFAULT_FILE):
            # A run that may only call nestguard could otherwise replace any file.
            supervisor.require_owner(ledger, "report --output FILE")
        elif output == DEFAULT_FILE and not as_json:
            place = os.path.realpath(output)
            supervisor.require_access(supervisor.ancestors(ledger), place, "Write", "the report")
        overdue = _overdue_jobs(ledger, label, zone)
        report = page.gather(ledger, period, label, zone, trees, caps(ledger, label), overdue)
        if as_json:
            terminal.print_json(page.as_json(report))
        elif output == "-":
            click.echo(page.render(report))
        else:
            _save(output, page.render(report))
            terminal.print_line(f"wrote {os.path.abspath(output)}")
            if not report.trees:
                say_nothing_found(ledger)


def _overdue_jobs(ledger: Ledger, label: str | None, zone: Zone) -> list[attention.Item]:
    try:
        jobs = overview.statuses(ledger, Settings.for_folder())
    except (Refusal, OSError) as error:
        return [attention.unreadable_jobs(str(error))]
    return [
        attention.overdue(job.name, due.timestamp(), zone, is_installed=bool(job.scheduler))
        for job in jobs
        if (due := job.overdue_since) and label in (None, job.name)
    ]


def _save(path: str, html: str) -> None:
    data = html.encode(errors="replace")
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            with open(path, "wb") as device:  # Such as /dev/stdout, which must not be replaced.
                device.write(data)
        else:
            paths.write_atomically(os.path.realpath(path), data, 0o666)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; give another --output") from None
