"""The commands that show runs: `runs`, `tree` and `logs`."""

import os
import sys
import time
from collections.abc import Iterator
from typing import Any

import click

from nestguard import supervisor
from nestguard.cli.common import json_option, settled_ledger
from nestguard.cli.selecting import (
    MAX_ROWS,
    chosen_run,
    label_option,
    period_options,
    run_argument,
    say_nothing_found,
)
from nestguard.config import paths
from nestguard.ledger import continuations, queries, runs
from nestguard.ledger.database import Ledger
from nestguard.ledger.totals import Period
from nestguard.policy.outcomes import Outcome
from nestguard.policy.runs import Run, State
from nestguard.reports import logs, terminal, tree, tree_json, tree_text
from nestguard.reports.periods import Zone
from nestguard.reports.subjects import readable_subjects

POLL_SECONDS = 0.25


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


@click.command("runs")
@label_option
@click.option("--level", type=click.IntRange(0, 100), metavar="N", help="Only runs at this level.")
@click.option(
    "--outcome",
    "--status",
    type=click.Choice([outcome.value for outcome in Outcome], case_sensitive=False),
    help="Only runs with this outcome.",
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
            terminal.print_json(tree_json.list_as_json(found, readable_subjects(ledger)))
        elif found:
            tree_text.print_runs(found, zone, readable_subjects(ledger))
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
                terminal.print_json(tree_json.as_json(state), indent=None)
        elif watch:
            tree_text.watch(states)
        elif as_json:
            terminal.print_json(tree_json.as_json(next(states)))
        else:
            tree_text.print_tree(next(states))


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
