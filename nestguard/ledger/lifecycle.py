"""The transactions that take a run from waiting to running to ended."""

import contextlib
import os
import time
from collections.abc import Callable

from nestguard.config import paths
from nestguard.config.settings import Settings
from nestguard.ledger import events, holds, reservations, reset_waits, runs
from nestguard.ledger.database import Ledger, LedgerError
from nestguard.ledger.reservations import Account
from nestguard.policy import admission
from nestguard.policy.admission import Wait
from nestguard.policy.budget import FIRST, Limit, Purpose
from nestguard.policy.outcomes import Cause, Refusal, RunError, UsageError, Verdict
from nestguard.policy.runs import TRANSITIONS, Kind, Run, State, is_notice

# How long a stop waits for a locked ledger before it goes on without.
STOP_WAIT_SECONDS = 1.0


def register(ledger: Ledger, run: Run, settings: Settings) -> Run:
    """Record a run as waiting."""
    with ledger.write():
        for other in runs.live_with(ledger, "label", run.label) if run.exclusive else ():
            if other.exclusive:
                raise Refusal(
                    Cause.OVERLAP,
                    f"{run.label} is still running as {other.id}; wait for it, or stop it",
                )
        for other in runs.live_with(ledger, "status_file", run.status_file):
            raise UsageError(
                f"{other.key} is running with the status file {run.status_file}; "
                "give each run a --status-file of its own"
            )
        # An optional branch, such as one trial of a comparison, counts for itself.
        apart = [above.id for above in runs.lineage(ledger, run)[:-1] if above.optional]
        failures = runs.failed_attempts(ledger, run, apart[-1] if apart else run.tree)
        stored = run.settings or runs.store_settings(ledger, settings.values)
        run = run._replace(attempt=failures + 1, settings=stored)
        runs.insert(ledger, run)
    return run


def admit(
    ledger: Ledger,
    run: Run,
    settings: Settings,
    account: Account,
    usage_limit: Callable[[], str | None],
    *,
    is_counted: bool = True,
    may_spend: bool = True,
) -> Run | Wait | Limit:
    """Check every limit, reserve the first request and start the run, in one transaction.

    Returns the started run, else a reason to wait, or the limit on money that is spent.
    `usage_limit` says why the run's subscription has no room for it, if so.
    """
    with ledger.write():
        live = runs.live(ledger)
        spends = may_spend or run.kind is not Kind.CLAUDE
        if stop := next((each.stop for each in live if each.id == run.id), None):
            raise RunError(stop)
        ancestors = [other for other in live if other.id in run.ancestor_ids]
        if len(ancestors) < len(run.ancestor_ids) or any(above.stop for above in ancestors):
            raise Refusal(Cause.ORPHANED, "the parent run is stopping; do not retry")
        require_not_paused(ledger, run)
        if spends and (reason := usage_limit()):
            if not reset_waits.is_wanted(settings, [*ancestors, run]):
                raise Refusal(Cause.USAGE_LIMIT, reason)
            return Wait(Cause.USAGE_LIMIT, "the usage limit has not reset yet")
        is_counted = is_counted and spends and run.kind is not Kind.GROUP
        if is_counted:
            admission.require_run_left(ancestors)
        price = account.decide(Purpose.START, FIRST, 0) if spends and run.kind is Kind.CLAUDE else 0
        if isinstance(price, Limit):
            return price
        needs_slot = run.kind is not Kind.GROUP and run.started is None
        if needs_slot and (wait := admission.wait_for_slot(ancestors, live)):
            return wait
        if isinstance(price, Wait):
            return price
        if price:
            kept = price if account.own.is_firm else 0
            account.own = account.own._replace(in_flight=price, kept=kept)
            account.save()
        if is_counted:
            runs.update_upwards(ledger, run, "subtree_runs = subtree_runs + 1")
        if run.started:
            return runs.update(ledger, run, deadline=run.deadline)
        changes = {"started": time.time(), "deadline": run.deadline, "login": run.login}
        return runs.move(ledger, run, State.RUNNING, {"cap": run.cap}, **changes)


def require_not_paused(ledger: Ledger, run: Run) -> None:
    for hold in holds.standing(ledger):
        if hold.cause is Cause.PAUSE and hold.subject in ("", run.label):
            resume = f"nestguard resume {hold.subject}".strip()
            raise Refusal(Cause.PAUSE, f"{hold}; do not retry. The owner can run `{resume}`")


def request_stop(ledger: Ledger, run_id: str, verdict: Verdict, *, itself: bool = True) -> None:
    """Record why a branch stops, which closes it to new runs. An earlier reason stands.

    A stop never waits long for the ledger. While that cannot be written nothing is admitted, so a
    file in each live run's folder does as well.
    """

    def branch() -> list[Run]:
        found = [runs.find(ledger, run_id) if itself else None, *runs.live_below(ledger, run_id)]
        return [run for run in found if run and State.STOPPING in TRANSITIONS[run.state]]

    try:
        with ledger.write(STOP_WAIT_SECONDS):
            for run in branch():
                runs.move(ledger, run, State.STOPPING, {"reason": verdict.reason}, stop=verdict)
    except LedgerError:
        for run in branch():
            if not os.path.exists(path := _stop_file(ledger, run.id)):
                with contextlib.suppress(OSError):
                    paths.write_atomically(path, str(runs.encode(verdict)).encode())


def stop_reason(ledger: Ledger, run_id: str) -> Verdict | None:
    text = ledger.value("SELECT stop FROM runs WHERE id = ?", (run_id,))
    return runs.decode_verdict(text) if text else unrecorded_stop(ledger, run_id)


def unrecorded_stop(ledger: Ledger, run_id: str) -> Verdict | None:
    """One that was asked for while the ledger could not be written."""
    try:
        with open(_stop_file(ledger, run_id), encoding="utf-8") as file:
            return runs.decode_verdict(file.read())
    except OSError:
        return None


def _stop_file(ledger: Ledger, run_id: str) -> str:
    return os.path.join(paths.run_folder(ledger.home, run_id), "stop.json")


def end(ledger: Ledger, run_id: str, verdict: Verdict, *, exact: bool = True) -> Run:
    """End a run, unless someone else has. Returns it as it now stands."""
    with ledger.write():
        run = runs.get(ledger, run_id)
        if run.state is State.ENDED:
            return run
        note = {"outcome": verdict.outcome, "code": verdict.code, "reason": verdict.reason}
        run = runs.move(
            ledger,
            run,
            State.ENDED,
            note,
            ended=time.time(),
            verdict=verdict,
            exact=exact and run.exact,
        )
        if run.parent and not verdict.ok and is_notice(run):
            text = f"optional {verdict.line(run.key)}" if run.optional else verdict.line(run.key)
            events.add(ledger, run.id, "notice", text=text)
        reservations.close(ledger, run, exact=exact)
        if not run.exact:
            runs.update_upwards(ledger, run, "subtree_exact = 0")
        return runs.get(ledger, run_id)
