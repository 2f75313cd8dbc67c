"""The command that continues a tree, with the options that remove the cause of its end."""

import math
import shlex
from collections.abc import Iterator, Sequence

from nestguard.ledger import continuations, events, queries, runs
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import Cause, Outcome, UsageError
from nestguard.policy.runs import ADOPTED, UNNAMED, Run, unresolved
from nestguard.policy.units import MAX_SECONDS, MICRO, format_seconds
from nestguard.supervisor import steps, stored

# A limit that was met is suggested this many times as large. The first run's counts where it is
# the larger, since a run that goes on after a usage limit has only what was left.
RAISE_BY = 2
# The same call would be refused again, or another run is doing its work.
_FINAL_REFUSALS = (Cause.CALL, Cause.TOOLS, Cause.OVERLAP)


def advice(ledger: Ledger, root: Run) -> str | None:
    """For a notification. A block has no command, since only its program can make its calls."""
    if root.work.is_block and _is_wanted(root):
        return "run the program again, with resume=True in its tree()"
    return command(ledger, root)


def command(ledger: Ledger, root: Run, *, by_id: bool = False) -> str | None:
    if not _is_wanted(root) or root.work.is_block or not _has_call(ledger, root):
        return None
    unfinished = list(_unfinished(ledger, root))
    words = ["nestguard", "continue", root.id if by_id else _name(ledger, root)]
    for rule in dict.fromkeys(_missing_rules(ledger, unfinished)):
        words += ["--allow", rule]
    return shlex.join([*words, *_money(ledger, root, unfinished), *_time(ledger, root, unfinished)])


def _is_wanted(run: Run) -> bool:
    verdict = run.verdict
    if run.ancestor_ids or verdict is None or verdict.ok or verdict.by_owner:
        return False
    return not (verdict.outcome is Outcome.REFUSED and verdict.cause in _FINAL_REFUSALS)


def _has_call(ledger: Ledger, root: Run) -> bool:
    try:
        return stored.call_of(ledger.home, continuations.original(ledger, root)) is not None
    except UsageError:
        return False


def _name(ledger: Ledger, root: Run) -> str:
    is_unusable = root.label in (UNNAMED, ADOPTED) or root.label.startswith("-")
    return root.id if is_unusable or queries.has_namesake(ledger, root) else root.label


def _unfinished(ledger: Ledger, run: Run) -> Iterator[Run]:
    yield run
    for child, _ in unresolved(runs.ended_children(ledger, run.id)):
        yield from _unfinished(ledger, child)


def _missing_rules(ledger: Ledger, unfinished: Sequence[Run]) -> Iterator[str]:
    """Also those of earlier trees, since a grant lasts for one continuation."""
    for run in unfinished:
        if steps.last_denied(ledger, run) is None:
            continue
        for each in continuations.since_ok(ledger, run):
            if each.verdict and each.verdict.cause is Cause.TOOLS:
                yield from each.verdict.missing_rules
                for denial in events.of_run(ledger, each.id, "denial"):
                    yield from denial.data.get("rules", ())


def _money(ledger: Ledger, root: Run, unfinished: Sequence[Run]) -> list[str]:
    """No option raises a daily cap, or the budget of a branch."""
    first, budget, cap = continuations.original(ledger, root), 0, 0
    for run in unfinished:
        for event in events.of_run(ledger, run.id, "out_of_money"):
            met = event.data
            if met.get("setting") != "--tree-budget":
                if met["owner"] == run.id:
                    own = max(run.cap, continuations.original(ledger, run).cap)
                    # The option sets the root's cap too, and must not lower it.
                    cap = max(cap, RAISE_BY * own, first.cap)
            elif met["owner"] == root.id:
                budget = RAISE_BY * max(root.budget or 0, first.budget or 0)
    words = []
    for option, amount in (("--tree-budget", budget), ("--max-budget-usd", cap)):
        if amount:
            words += [option, f"{amount / MICRO:f}".rstrip("0").rstrip(".")]
    return words


def _time(ledger: Ledger, root: Run, unfinished: Sequence[Run]) -> list[str]:
    """Only for the tree's own timeout, which is all that the option changes."""
    ends = (end for run in unfinished for end in (run.stop, run.verdict) if end)
    if (root.ended or 0) < root.deadline or all(end.cause is not Cause.TIMEOUT for end in ends):
        return []
    had = max(run.deadline - run.created for run in (root, continuations.original(ledger, root)))
    seconds = math.ceil(RAISE_BY * round(had, 3))
    return ["--timeout", format_seconds(min(seconds, MAX_SECONDS))]
