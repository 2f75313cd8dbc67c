"""The commands that show the ledger: `costs`, `runs`, `tree`, `logs`, `report` and `audit`."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import click

from nestguard import supervisor
from nestguard.audit import checks
from nestguard.audit.export import export, ledger_lines
from nestguard.audit.log import read_log
from nestguard.board.board import DEFAULT_ATTEMPTS
from nestguard.cli import diagnostics
from nestguard.cli.common import json_option, settled_ledger
from nestguard.config import paths
from nestguard.config.settings import Settings
from nestguard.jobs import overview
from nestguard.ledger import continuations, queries, runs, usage_readings
from nestguard.ledger.database import Ledger
from nestguard.ledger.totals import Period
from nestguard.policy.outcomes import Outcome, Refusal, UsageError
from nestguard.policy.runs import Run, State
from nestguard.policy.units import parse_label
from nestguard.reports import attention, costs, logs, page, periods, terminal, tree, trends
from nestguard.reports.periods import Zone
from nestguard.reports.subjects import readable_subjects

POLL_SECONDS = 0.25
MAX_ROWS = 10**9
LATEST_TREES = 50
MAX_TREES = 10_000
DEFAULT_FILE = "nestguard-report.html"

run_argument = click.argument("name", required=False, metavar="[RUN]")
label_option = click.option(
    "--label", metavar="NAME", type=parse_label, help="Only runs with this label."
)
since_option = click.option(
    "--since", metavar="TIME", help="From then: 2026-03-01, '2026-03-01 09:30', today or 30d."
)


def period_options(command: Callable[..., None]) -> Callable[..., None]:
    """Calls the command with a `period` and a `zone`."""

    @since_option
    @click.option("--until", metavar="TIME", help="Up to then. A day or a month is included whole.")
    @click.option(
        "--timezone", metavar="ZONE", help="Such as Asia/Tokyo or UTC; by default the machine's."
    )
    @functools.wraps(command)
    def with_period(
        since: str | None, until: str | None, timezone: str | None, **rest: Any
    ) -> None:
        zone = periods.parse_zone(timezone)
        command(period=periods.parse_period(since, until, zone), zone=zone, **rest)

    return with_period


def say_nothing_found(ledger: Ledger, *, as_json: bool = False, empty: object = None) -> None:
    if as_json:
        terminal.print_json(empty)
    elif queries.is_empty(ledger):
        terminal.print_line(
            f"No runs yet in {ledger.home}. Start one with `nestguard run`, "
            "or try `nestguard demo`, which is free."
        )
    else:
        terminal.print_line("No runs match. `nestguard runs` lists the latest.")


def chosen_run(ledger: Ledger, name: str | None) -> Run | None:
    """None when no name is given and there is no run at all."""
    if name is None and queries.is_empty(ledger):
        return None
    run = runs.named(ledger, name and terminal.safe(name))
    is_by_id = name is not None and run.id.startswith(name.lower()) and run.label != name
    return run if is_by_id else queries.with_wrappers(ledger, run)


def caps(ledger: Ledger, label: str | None) -> list[costs.Cap]:
    """A broken configuration must not hide what was spent."""
    try:
        return costs.caps(ledger, Settings.for_folder(), label)
    except (Refusal, OSError) as error:
        diagnostics.say("warning", f"the caps are not shown: {error}")
        return []


def until_ended(ledger: Ledger, run_id: str) -> Iterator[None]:
    """Yields now, then a few times a second, and last when the run has ended."""
    while True:
        began, ended = time.thread_time(), runs.get(ledger, run_id).state is State.ENDED
        yield
        if ended:
            return
        # Watching a very large tree must not take the processor from it.
        time.sleep(max(POLL_SECONDS, 2 * (time.thread_time() - began)))
        supervisor.recover_dead(ledger)


def tree_states(ledger: Ledger, run: Run, *, changes_only: bool) -> Iterator[tree.Branch]:
    """The tree now, and again until it has ended."""
    subjects, loaded, shown = readable_subjects(ledger), None, None
    for _ in until_ended(ledger, continuations.latest(ledger, run).id):
        if (version := (ledger.changes_by_others(), runs.live_ids(ledger))) != loaded:
            top, loaded = tree.load(ledger, run.id), version
        state = (version, tree.describe(ledger, top, subjects))
        if state != shown or not changes_only:
            yield top
        shown = state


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
                costs.print_table(found)
            elif label and any(each in costs.WHOLE_TREES for each in by):
                terminal.print_line(f"No tree with the root {label} matches; try --by label.")
            else:
                say_nothing_found(ledger)
            for cap in caps(ledger, label):
                if cap.spent or label or not cap.label:
                    terminal.print_line(cap)
            for reading in readings:
                terminal.print_line(f"subscription: {reading}")


@click.command("runs")
@label_option
@click.option("--level", type=click.IntRange(0, 100), metavar="N", help="Only runs at this level.")
@click.option(
    "--outcome",
    "--status",
    type=click.Choice([outcome.value for outcome in Outcome], case_sensitive=False),
    help="Only runs that ended so.",
)
@click.option("--live", is_flag=True, help="Only runs that wait or run now.")
@click.option("--roots", is_flag=True, help="Only the top of each tree.")
@click.option("--tree", "member", metavar="RUN", help="Only runs in the same tree as this one.")
@period_options
@click.option(
    "--limit",
    type=click.IntRange(0, MAX_ROWS),
    default=20,
    metavar="N",
    help="How many: 20 by default, and 0 for all.",
)
@json_option
def runs_command(
    member: str | None, period: Period, zone: Zone, limit: int, as_json: bool, **filters: Any
) -> None:
    """List runs, latest first."""
    with settled_ledger() as ledger:
        named = chosen_run(ledger, member) if member else None
        found = queries.latest(ledger, limit, period, tree=named.tree if named else None, **filters)
        if as_json:
            terminal.print_json(tree.list_as_json(found, readable_subjects(ledger)))
        elif found:
            tree.print_runs(found, zone, readable_subjects(ledger))
        else:
            say_nothing_found(ledger)


@click.command("tree")
@run_argument
@click.option("--watch", is_flag=True, help="Keep it up to date until the run ends.")
@json_option
def tree_command(name: str | None, watch: bool, as_json: bool) -> None:
    """Show a run and all below it: what each is about and is doing, outcomes, costs and times.

    RUN is the start of a run's id, or a label for its latest run; without it, the latest tree.
    With --watch, --json prints one line for each change.
    """
    with settled_ledger() as ledger:
        if (run := chosen_run(ledger, name)) is None:
            say_nothing_found(ledger, as_json=as_json)
            return
        # Only a screen has a clock to keep moving.
        states = tree_states(ledger, run, changes_only=as_json or not sys.stdout.isatty())
        if watch and as_json:
            for state in states:
                terminal.print_json(tree.as_json(state), indent=None)
        elif watch:
            tree.watch(states)
        elif as_json:
            terminal.print_json(tree.as_json(next(states)))
        else:
            tree.print_tree(next(states))


@click.command("logs")
@run_argument
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the run ends.")
@click.option("--full", is_flag=True, help="Do not shorten long texts. JSON never does.")
@json_option
def logs_command(name: str | None, follow: bool, full: bool, as_json: bool) -> None:
    """Show the prompts, tool calls, denials and verdicts of a run and all below it, in time order.

    RUN is the start of a run's id, or a label for its latest run; without it, the latest tree.
    With --follow, --json prints one entry on each line.
    """
    with settled_ledger() as ledger:
        if (run := chosen_run(ledger, name)) is None:
            say_nothing_found(ledger, as_json=as_json, empty=[])
            return
        above = supervisor.ancestors(ledger)
        if above and not run.within((supervisor.calling_model(above) or above[-1]).id):
            # Another branch's log holds whatever that branch's tools could read.
            log = os.path.realpath(paths.log_file(ledger.home, run.id))
            supervisor.require_access(above, log, "Read", "another branch's log")
        # A run has been cleared for this branch alone, and not for other trees.
        parts = [run] if above else continuations.whole(ledger, run)
        readers = [logs.Reader(ledger, part.id, full=full or as_json) for part in parts]

        def news() -> list[logs.Entry]:
            return [entry for reader in readers for entry in reader.read()]

        if as_json and not follow:
            terminal.print_json([logs.as_json(entry) for entry in news()])
            return
        for _ in until_ended(ledger, parts[-1].id) if follow else [None]:
            for entry in news():
                if as_json:
                    terminal.print_json(logs.as_json(entry), indent=None)
                else:
                    logs.print_entry(entry)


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
