"""What the owner should look at, each with the command to run."""

from __future__ import annotations

import os
import shlex
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nestguard import supervisor
from nestguard.continuing.replay import call_of
from nestguard.ledger import holds, queries, runs
from nestguard.ledger.database import Ledger
from nestguard.ledger.totals import Period
from nestguard.notify import outbox
from nestguard.policy.outcomes import Cause, one_line
from nestguard.policy.runs import Run
from nestguard.policy.units import MICRO
from nestguard.reports.costs import Cap, amount
from nestguard.reports.periods import Zone, format_minute
from nestguard.reports.trends import Comparison

MAX_FAILURES = 20
MAX_JUMPS = 5
MAX_REASON_CHARS = 200
NEARLY_SPENT = 0.8
# A jump is both.
JUMP_SHARE, JUMP_AMOUNT = 0.5, MICRO


class Item(NamedTuple):
    kind: str
    subject: str
    text: str
    advice: str
    command: str


def _command(*words: str) -> str:
    return shlex.join(["nestguard", *words])


def _command_here(*words: str) -> str:
    """For a command that reads this folder's configuration."""
    return f"cd {shlex.quote(os.getcwd())} && {_command(*words)}"


def failures(ledger: Ledger, period: Period, label: str | None, zone: Zone) -> Iterator[Item]:
    standing = queries.standing_failures(ledger, period, label)
    for ident, count, first in standing[:MAX_FAILURES]:
        root = runs.get(ledger, ident)
        assert root.verdict is not None
        when = format_minute(root.created, zone)
        if count > 1:
            when = f"{count:,} times since {format_minute(first, zone)}, last on {when}"
        path = " > ".join(root.verdict.below)
        reason = one_line(root.verdict.reason, MAX_REASON_CHARS)
        text = f"{when}, in {path}: {reason}" if path else f"{when}: {reason}"
        yield Item(root.verdict.outcome, root.label, text, *_next_step(ledger, root))
    if (more := len(standing) - MAX_FAILURES) > 0:
        command = _command("runs", "--roots", "--limit", "0")
        yield Item("failed", f"{more:,} more", "They are older.", "List every tree", command)


def _next_step(ledger: Ledger, root: Run) -> tuple[str, str]:
    # By id, since the label may name another tree by the time that this is read.
    command = supervisor.continue_command(ledger, root, by_id=True)
    if command is None:
        return "See what happened", _command("logs", root.id)
    if call_of(ledger, root).reads_stdin:
        return "Pipe the same input into this, to finish the work", command
    return "Finish the work", command


def overdue(job: str, since: float, zone: Zone, *, is_installed: bool) -> Item:
    text = f"It was due on {format_minute(since, zone)}, and did not run."
    verb, advice = ("run", "Run it now") if is_installed else ("install", "Install its schedule")
    names = ["--", job] if job.startswith("-") else [job]
    return Item("overdue", job, text, advice, _command_here("job", verb, *names))


def unreadable_jobs(error: str) -> Item:
    advice = "Correct it, and check again"
    return Item("configuration", "", error, advice, _command_here("doctor"))


def held(ledger: Ledger, label: str | None) -> Iterator[Item]:
    for hold in holds.standing(ledger):
        if hold.cause is not Cause.PAUSE:
            advice = "Wait for it to reset, or lift it and every pause"
            yield Item("usage limit", hold.family, str(hold), advice, _command("resume"))
        elif not (label and hold.subject) or hold.subject == label:
            chosen = ["--label", hold.subject] if hold.subject else ["--all"]
            command = _command("resume", *chosen)
            subject = hold.subject or "everything"
            yield Item("paused", subject, "New runs are refused.", "Let them start", command)


def nearly_spent(caps: Sequence[Cap]) -> Iterator[Item]:
    for cap in caps:
        if cap.spent and cap.spent >= NEARLY_SPENT * cap.amount:
            kind = "cap nearly spent" if cap.left else "cap spent"
            table = "the job's table" if cap.label else "[limits]"
            advice = f"Raise it in {table}, or see where the money went"
            text = f"{amount(cap.spent)} of {amount(cap.amount)} is spent ({cap.key})."
            since = "today" if cap.key == "daily_usd" else time.strftime("%Y-%m")
            command = _command("costs", "--by", "job", "--since", since)
            yield Item(kind, cap.label, text, advice, command)


def undelivered(ledger: Ledger, label: str | None) -> Iterator[Item]:
    """One for each error, since one wrong address fails for every job."""
    labels_with: dict[str, list[str]] = {}
    for name, errors in queries.last_deliveries(ledger, time.time() - outbox.KEEP_SECONDS):
        for error in errors if label in (None, name) else ():
            labels_with.setdefault(error, []).append(name)
    for error, names in list(labels_with.items())[:MAX_FAILURES]:
        subject = names[0] if len(names) == 1 else f"{len(names):,} jobs"
        text = f"The last notification did not reach {error}."
        advice = "Correct the notify table, and check it"
        yield Item("not delivered", subject, text, advice, _command_here("doctor"))


def jumps(comparison: Comparison) -> Iterator[Item]:
    jumped = [
        each
        for each in comparison.jobs
        if each.amount >= JUMP_AMOUNT
        # A job that began in the previous period has more runs now, which is no news.
        and ((each.share if each.is_established else each.share_per_run) or 0) >= JUMP_SHARE
    ]
    for each in jumped[:MAX_JUMPS]:
        old, new = (amount(part.cost, part.exact) for part in (each.previous, each.latest))
        text = f"In {comparison.days} days it cost {new}, up from {old} ({each.remark})."
        command = _command("runs", "--roots", "--label", each.job)
        yield Item("cost jumped", each.job, text, "See which runs cost more", command)
