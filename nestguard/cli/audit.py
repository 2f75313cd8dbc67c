"""`nestguard audit`."""

import functools
import sys

import click

from nestguard import supervisor
from nestguard.audit import checks
from nestguard.audit.export import export, ledger_lines
from nestguard.audit.log import read_log
from nestguard.board.board import DEFAULT_ATTEMPTS
from nestguard.cli import diagnostics
from nestguard.cli.common import json_option, settled_ledger
from nestguard.cli.selecting import (
    chosen_run,
    run_argument,
    since_option,
)
from nestguard.ledger import queries, runs
from nestguard.reports import periods, terminal


@click.command("audit")
@run_argument
@click.option("--log", metavar="FILE", help="Read this JSON Lines log, not the ledger; - is stdin.")
@click.option(
    "--max-attempts",
    metavar="N",
    type=click.IntRange(1),
    help="Allow so many attempts at a task, or fewer where a run's own limit was lower. "
    f"A task in a --log that states no limit gets {DEFAULT_ATTEMPTS}.",
)
@since_option
@json_option
@click.option(
    "--export", "as_log", is_flag=True, help="Print the ledger in the form that --log reads."
)
def audit_command(
    name: str | None,
    log: str | None,
    max_attempts: int | None,
    since: str | None,
    as_json: bool,
    as_log: bool,
) -> None:
    """Find a task done by two agents, attempts over the limit, a partial counted as a success,
    and work based on a stale version.

    Prints only findings, each with its evidence, and exits 1 if there are any. What could not be
    checked is said on stderr. With RUN, a label or an id, it checks only the tasks of that run's
    tree, which is quick on a large ledger.
    """
    if name and log is not None:
        raise click.UsageError("RUN is a run on the ledger; give either it or --log")
    if as_log:
        if name or log is not None or max_attempts or since:
            raise click.UsageError("--export prints the whole ledger; give it alone")
        with settled_ledger() as ledger:
            for line in export(ledger):
                terminal.print_json(line, indent=None)
        return
    earliest, _ = periods.parse_period(since, None, None)
    if log is None:
        with settled_ledger() as ledger:
            named = None if name is None else chosen_run(ledger, name)
            root = runs.get(ledger, named.tree) if named else None
            found = list(checks.findings(ledger_lines(ledger, root), max_attempts))
            if queries.is_empty(ledger) and not any(export(ledger)):
                diagnostics.say("info", f"nothing to audit: no runs or claims in {ledger.home}")
    else:
        supervisor.require_readable(log, "--log")
        lines = read_log(log, functools.partial(diagnostics.say, "warning"))
        found = list(checks.findings(lines, max_attempts))
    found = [each for each in found if since is None or each.at is None or each.at >= earliest]
    if as_json:
        listed = [{**each._asdict(), "at": periods.iso_time(each.at)} for each in found]
        terminal.print_json({"findings": listed})
    else:
        for finding in found:
            checks.print_finding(finding)
    sys.exit(1 if found else 0)
