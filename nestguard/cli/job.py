"""`job`: running, listing and installing scheduled jobs."""

from __future__ import annotations

import contextlib
import os
import sys

import click

from nestguard.cli import diagnostics
from nestguard.cli.common import json_option, settled_ledger
from nestguard.cli.supervising import supervise
from nestguard.config.load import find_files
from nestguard.config.settings import Settings
from nestguard.jobs import catalog, installing, overview
from nestguard.jobs.scheduler import unit_for
from nestguard.policy.outcomes import Refusal, UsageError
from nestguard.policy.runs import RUN_ID, Kind
from nestguard.reports import terminal
from nestguard.supervisor import parse_request

_scheduler_option = click.option(
    "--scheduler",
    "--format",
    type=click.Choice(["launchd", "systemd"], case_sensitive=False),
    help="By default launchd on macOS, and systemd elsewhere.",
)


@click.group("job")
def job_command() -> None:
    """Import, run, list and install the [jobs.NAME] tables of nestguard.toml."""


@job_command.command("run")
@click.argument("name")
@click.option("--dry-run", is_flag=True, help="Print what would be started, and start nothing.")
def run(name: str, dry_run: bool) -> None:
    """Run a job now, as its scheduler would.

    It runs in its cwd, else in the folder of its file. While it runs, a second `job run` of it
    exits 75. If its `when` exits 1, it is skipped and exits 0.
    """
    try:
        settings = Settings.for_folder()
        request = catalog.prepare(settings, catalog.named(settings, name), dry_run=dry_run)
    except Refusal as refusal:
        # Through the engine, so that it is recorded and the owner hears of it.
        request = parse_request(Kind.CLAUDE, name, ["-p"], {"dry_run": dry_run})
        request = request._replace(verdict=refusal.verdict)
    supervise(request)


@job_command.command("list")
@json_option
def list_jobs(as_json: bool) -> None:
    """Show each job's last outcome and cost, and its next run."""
    settings = Settings.for_folder()
    with settled_ledger() as ledger:
        jobs = overview.statuses(ledger, settings)
    if as_json:
        terminal.print_json({"jobs": [overview.as_json(job) for job in jobs]})
    elif jobs:
        overview.print_table(jobs)
    else:
        click.echo("no jobs; add a [jobs.NAME] table to nestguard.toml (`nestguard init` has one)")


@job_command.command("show")
@click.argument("name")
@_scheduler_option
def show(name: str, scheduler: str | None) -> None:
    """Print the plist or unit that `job install` would write."""
    settings, target = Settings.for_folder(), installing.scheduler(scheduler)
    unit = unit_for(settings, catalog.named(settings, name))
    texts = target.texts(unit)
    with target.reporting_errors():
        target.prepare(unit)
    parts = [f"# {path.name}\n{text}" if len(texts) > 1 else text for path, text in texts.items()]
    click.echo("\n".join(parts).encode(), nl=False)


def _require_a_choice(names: tuple[str, ...], everything: bool) -> None:
    if bool(names) == everything:
        raise click.UsageError("name a job, or give --all")


@job_command.command("import")
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@click.option("--write", is_flag=True, help="Also add the tables to nestguard.toml.")
def import_jobs(paths: tuple[str, ...], write: bool) -> None:
    """Print job tables for launch agents, systemd units and crontab lines.

    By default it reads your own that start claude. A PATH is a file or a folder. Tool lists come
    from the past runs that Claude Code has saved. Secrets are not copied.
    """
    from nestguard.jobs.importing import drafts, finding  # `job run` needs no parser of scripts.

    with contextlib.ExitStack() as stack:
        if write or RUN_ID in os.environ:  # It reads files that a run's tools may not.
            stack.enter_context(settled_ledger(owner_command="job import"))
            stack.enter_context(drafts.lock())
        found = finding.named(paths) if paths else finding.own()
        tables = drafts.tables_for(found, Settings.for_folder())
        texts = [table.text(name) for name, table in tables.items()]
        file = drafts.target_file() if write else None
        if file and texts:
            drafts.append(file, texts)
    click.echo("\n".join(texts).encode(), nl=False)
    for line in (*found.remarks, *drafts.summary(tables, found, file)):
        diagnostics.say("info", line)
    for error in found.errors:
        diagnostics.say("error" if paths else "warning", error)
    if paths and found.errors:
        sys.exit(1 if found.agents else 2)


@job_command.command("install")
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option("--all", "everything", is_flag=True, help="Every job that has a schedule.")
@click.option("--replace", is_flag=True, help="Turn off each job's old plist or unit, and keep it.")
@_scheduler_option
def install(names: tuple[str, ...], everything: bool, replace: bool, scheduler: str | None) -> None:
    """Hand jobs to launchd or systemd. Repeat it after a schedule changes."""
    from nestguard.jobs.importing import finding, origins, replacing

    _require_a_choice(names, everything)
    settings, target = Settings.for_folder(), installing.scheduler(scheduler)
    chosen = [catalog.named(settings, name) for name in names] or catalog.scheduled(settings)
    if not chosen:
        raise UsageError('no job has a schedule; add one, such as schedule = "0 7 * * 3"')
    with settled_ledger(owner_command="job install") as ledger:
        units = installing.checked_units(ledger, settings, chosen, target)
    doubles = origins.Doubles(settings, finding.own().agents)
    replaced = {
        name: [double for double in doubles.of(name) if replace and double.can_be_replaced]
        for name in chosen
    }
    for name in filter(replaced.get, chosen):
        replacing.require_working(settings, name)
    for step in replacing.install(target, units, replaced):
        click.echo(step)
    for name in chosen:
        for double in doubles.of(name):
            if double not in replaced[name]:
                diagnostics.say("warning", f"{name} runs twice: {double.text}; {double.fix}")
    warnings = (text for unit in units for text in installing.missing_variables(settings, unit))
    for text in dict.fromkeys(warnings):
        diagnostics.say("warning", text)


@job_command.command("uninstall")
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option("--all", "everything", is_flag=True, help="Every job installed from these files.")
@_scheduler_option
def uninstall(names: tuple[str, ...], everything: bool, scheduler: str | None) -> None:
    """Take jobs off the schedule, also ones whose tables are gone. Their history stays."""
    _require_a_choice(names, everything)
    target, chosen = installing.scheduler(scheduler), [catalog.label_of(name) for name in names]
    if everything:
        files = find_files(os.getcwd())[0]
        for name, unit in target.installed().items():
            if installing.is_from(unit, files) or not os.path.exists(unit.config):
                chosen.append(name)
            else:
                click.echo(f"left {name}, which is from {unit.config}")
    with settled_ledger(owner_command="job uninstall") as ledger:
        for name in filter(target.found, chosen):
            installing.require_idle(ledger, name)
    for name in chosen:
        click.echo(f"uninstalled {name}" if target.uninstall(name) else f"{name} is not installed")
    if not chosen:
        click.echo("nothing to uninstall")
