"""Which live run a RUN names, for `stop` and `tell`."""

import contextlib
import time
import unicodedata
from collections.abc import Sequence

import click
from click.shell_completion import CompletionItem

from nestguard import supervisor
from nestguard.ledger import queries, runs
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import Cause, Refusal, UsageError
from nestguard.policy.runs import Kind, Run
from nestguard.policy.units import format_seconds
from nestguard.reports import terminal
from nestguard.reports.subjects import Subjects, told_apart

MAX_LISTED = 20
ABOUT_COLUMNS = 40


def within_reach(ledger: Ledger, caller: Run | None) -> list[Run]:
    return runs.live_below(ledger, caller.id) if caller else runs.live(ledger)


def named(ledger: Ledger, name: str, caller: Run | None, hint: str = "") -> Run:
    """The one live run of that name, else the ended one. A map stands for its items, and a series
    for its attempts. `hint` is one more way out where there are several."""
    if not name.strip():
        raise UsageError("RUN is empty; give a label or an id, as `nestguard tree` shows them")
    live, wanted = within_reach(ledger, caller), unicodedata.normalize("NFC", name)
    alike = {run.id: run for run in live if wanted in (run.label, run.key)}
    tops = [
        run
        for run in alike.values()
        if not (run.parent in alike and queries.wraps(alike[run.parent], run))
    ]
    if len(tops) > 1:
        problem = f"{wanted} names {len(tops)} live runs; give the id of one{hint}:"
        raise UsageError(problem + _listing(ledger, tops))
    run = tops[0] if tops else runs.named(ledger, terminal.safe(name))
    if caller and run.ended is None and caller.id not in run.ancestor_ids:
        raise Refusal(Cause.TOOLS, f"{run.key} is not below this run; leave it alone")
    return run


def model_of(ledger: Ledger, run: Run) -> Run:
    """The run itself, or the current one of a series of attempts."""
    if run.kind is Kind.CLAUDE or run.ended:
        return run
    models = [each for each in runs.live_below(ledger, run.id) if each.kind is Kind.CLAUDE]
    is_attempt = models and models[0].parent == run.id and models[0].max_attempts > 1
    if is_attempt and queries.wraps(run, models[0]) and not (run.work.series or run.work.is_block):
        return models[0]
    problem = f"{run.key} ({run.id}) has no model to tell"
    if not models:
        raise UsageError(f"{problem}, and no live run below it has one")
    raise UsageError(f"{problem}; give the id of a run below it:{_listing(ledger, models)}")


def _about(ledger: Ledger, listed: Sequence[Run]) -> dict[str, str]:
    return told_apart(listed, Subjects(ledger.home).of(listed), ABOUT_COLUMNS)


def _listing(ledger: Ledger, listed: Sequence[Run]) -> str:
    """A line for each, after a line break."""
    about, rows = _about(ledger, listed), []
    for run in listed[:MAX_LISTED]:
        path = " > ".join(each.key for each in runs.lineage(ledger, run))
        age = format_seconds(round(max(0, time.time() - run.created)))
        rows.append(["", run.id, path, about[run.id], f"{age} old"])
    hidden = len(listed) - len(rows)
    more = f"\n  and {hidden} more; see `nestguard runs --live --limit 0`" if hidden else ""
    return f"\n{terminal.Table((), rows)}{more}"


def complete(ctx: click.Context, param: click.Parameter, typed: str) -> list[CompletionItem]:
    """The labels and ids of the live runs."""
    with contextlib.suppress(Refusal), Ledger() as ledger:
        live = within_reach(ledger, supervisor.enclosing_run(ledger))
        about = _about(ledger, live)
        helps = {run.label: "" for run in live}
        helps.update((run.id, terminal.safe(f"{run.key} {about[run.id]}")) for run in live)
        return [CompletionItem(w, help=text) for w, text in helps.items() if w.startswith(typed)]
    return []
