import os
import sys
from typing import Any

import click

from nestguard import supervisor
from nestguard.cli import diagnostics
from nestguard.cli.common import json_option
from nestguard.compare import results
from nestguard.config.text import json_lines
from nestguard.ledger.database import Ledger
from nestguard.policy import permissions, units
from nestguard.policy.outcomes import UsageError
from nestguard.policy.runs import Kind
from nestguard.reports import terminal
from nestguard.supervisor import stop_on_signals


@click.command("compare")
@click.argument("suite_file", metavar="[SUITE.toml]", required=False)
@click.option("--from", "source", metavar="FILE", help="Analyse these results, and run nothing.")
@click.option(
    "--budget", metavar="USD", help="For the whole comparison, including what it spent earlier."
)
@click.option(
    "--repeats", metavar="N", help="Trials of each task under each variant: 3 by default."
)
@click.option("--out", metavar="FOLDER", help="For results and answers: SUITE.results by default.")
@click.option("--regrade", is_flag=True, help="Grade the saved answers again, and start no trial.")
@click.option("--first", metavar="VARIANT", help="Compare this variant with the others.")
@json_option
def compare_command(
    suite_file: str | None, source: str | None, first: str | None, as_json: bool, **options: Any
) -> None:
    """Run your own tasks under two or more variants, and say how they differ.

    The same command resumes a comparison that was stopped. Trials that fail are results, so the
    exit code is 0 whenever every trial has one.

    \b
      nestguard compare suite.toml --budget 20
      nestguard compare --from suite.results/results.jsonl --json
    """
    if (suite_file is None) == (source is None):
        raise click.UsageError("give either SUITE.toml or --from FILE")
    if source is not None and (given := [name for name, value in options.items() if value]):
        raise click.UsageError(f"--{given[0]} is for a suite, and --from runs nothing")
    if suite_file is not None:
        sys.exit(_run(suite_file, first, as_json, **options))
    assert source is not None
    supervisor.require_readable(source, "--from")
    rows = results.rows(json_lines(source), source)
    # SciPy is slow to load, so a wrong file is refused first.
    from nestguard.compare.analysis import analyse

    _print(analyse(rows, first), as_json)


def _print(analysis: dict[str, Any], as_json: bool) -> None:
    from nestguard.compare import report

    if as_json:
        terminal.print_json(analysis)
    else:
        report.show(analysis)


def _require_full_bash() -> None:
    """A suite can name any file to read, any folder to copy and any place to write to."""
    with Ledger() as ledger:
        for run in supervisor.ancestors(ledger):
            if run.kind is Kind.CLAUDE and run.permissions:
                permissions.require_all_of_bash(run.permissions, "running a suite")


def _run(
    path: str,
    first: str | None,
    as_json: bool,
    *,
    budget: str | None,
    repeats: str | None,
    out: str | None,
    regrade: bool,
) -> int:
    from nestguard.compare import store, suite
    from nestguard.compare.comparison import Comparison, finish, total_spent

    _require_full_bash()
    if path.lower().endswith((".jsonl", ".json")):
        raise UsageError(f"{path} is no suite; to analyse results, give --from {path}")
    supervisor.parsed("--budget", budget, units.parse_usd)
    supervisor.parsed("--repeats", repeats, units.parse_count)
    given = {"budget_usd": budget, "repeats": repeats}
    wanted = suite.load(path, {key: value for key, value in given.items() if value is not None})
    if first not in (None, *wanted.variants):
        raise UsageError(f"--first: {path} has no variant {first!r}; choose one that it has")
    # Before anything is spent, since this is what refuses to load without SciPy.
    from nestguard.compare.analysis import analyse

    def progress(trial: store.Trial, line: dict[str, Any]) -> None:
        if diagnostics.is_watched():
            ending = "passed" if line["passed"] else f"failed: {line['failures'][0]}"
            done = f"{len(comparison.lines)}/{len(comparison.trials)}"
            diagnostics.say("info", terminal.safe(f"[{done}] {trial} {ending}"), **line)

    folder = store.Store(out or f"{os.path.splitext(path)[0]}.results")
    try:
        with folder.held(), Ledger() as ledger:
            comparison = Comparison(wanted, path, folder, regrade=regrade)
            verdict = finish(ledger, comparison, stop_on_signals(), progress)
            spent = total_spent(ledger, comparison)
    except OSError as error:
        raise UsageError(f"cannot use {error.filename}: {error.strerror}") from None

    lines, total = comparison.results(), len(comparison.trials)
    count = f"{len(lines)} of {total} trials have a result"
    if lines:
        rows = results.rows(enumerate(lines, 1), folder.results)
        analysis = analyse(rows, first if any(row.variant == first for row in rows) else None)
        analysis["notes"][:0] = filter(None, [wanted.note, len(lines) < total and f"Only {count}."])
        about = {"missing": total - len(lines), "results": folder.results}
        _print({**analysis, **about, "spent_usd": units.to_usd(spent)}, as_json)
    money = f"{units.format_usd(spent)} of {units.format_usd(wanted.budget_usd or 0)} is spent"
    if not verdict.ok:
        diagnostics.say("error", verdict.reason)
        diagnostics.say("info", f"{count}, and {money}; the same command resumes")
    elif not as_json:
        terminal.print_line(f"{money}. The results are in {folder.results}")
    return verdict.code
