"""The last step of every run, whoever takes it: the record, the STATUS file, and the message."""

import contextlib
import os
from collections.abc import Iterator, Sequence

from nestguard.config import paths
from nestguard.config.settings import Settings
from nestguard.ledger import continuations, events, lifecycle, runs
from nestguard.ledger.database import Ledger, LedgerError
from nestguard.notify import network, targets, traces
from nestguard.policy.outcomes import Cause, UsageError, Verdict
from nestguard.policy.runs import Run, State
from nestguard.supervisor import continue_hint, end_state, inbox, mailbox, repairs, secrets, status
from nestguard.supervisor.log import RunLog


def finalize(
    ledger: Ledger, run: Run, verdict: Verdict, *, exact: bool = True, is_suspended: bool = False
) -> Run:
    """Record the verdict, for a run that may have been refused before it was registered.

    A suspended run leaves its STATUS file and its message to the run that continues it. A skipped
    run has neither.
    """
    if run.started:
        end_state.record(ledger, run, verdict)
    with ledger.write():
        recorded = runs.find(ledger, run.id)
        if recorded is None:
            runs.insert(ledger, run)
        elif recorded.state is State.ENDED:
            return recorded
        elif recorded.worktree:
            verdict = recorded.worktree.named_in(verdict)
        mailbox.drop_pending(ledger, run, "it ended with no further request")
        ended = lifecycle.end(ledger, run.id, verdict, exact=exact)
        # Inside the transaction, so that no newer run can have taken the file over.
        keeps_status = is_suspended or ended.is_skipped
        if not (keeps_status or runs.live_with(ledger, "status_file", run.status_file)):
            status.keep_document(run.status_file, paths.run_folder(ledger.home, run.id))
            status.write_final(run.status_file, verdict)
    inbox.remove(inbox.folder(ledger.home, run.id))
    for name in (run.id, repairs.SOCKET):
        secrets.remove_socket(ledger.home, run.id, name)
    # The ledger has the verdict, so a full disk must not hide it now.
    with contextlib.suppress(LedgerError), contextlib.closing(RunLog(ledger, run.id)) as log:
        log.text("verdict", verdict.line(run.key))
    if not ended.ancestor_ids:
        _announce(ledger, ended, is_suspended)
    return ended


def announce_start(ledger: Ledger, root: Run, settings: Settings) -> None:
    wanted = _targets(ledger.home, root, settings)
    if wanted and wanted.ping_url:
        from nestguard.notify import ping  # most runs have nobody to notify

        with _as_notice(ledger, root, "the ping"):
            ping.start(ledger.home, root, wanted)


def _announce(ledger: Ledger, root: Run, is_suspended: bool) -> None:
    """What goes out once a whole tree has ended."""
    wanted = None
    with _as_notice(ledger, root, "the notification"):
        if not is_suspended:
            settings = runs.settings_of(ledger, root) if root.settings else None
            wanted = _targets(ledger.home, root, settings)
        if wanted and wanted.takes_messages and not root.is_skipped:
            from nestguard.notify.delivery import notify  # most runs have nobody to notify

            notify(ledger, root, wanted, continue_hint.advice(ledger, root))
    with _as_notice(ledger, root, "the ping"):
        if wanted and root.verdict:
            chain = continuations.chain(ledger, root)
            for failure in _ping_end(ledger.home, chain, root.verdict, wanted):
                events.add(ledger, root.id, "notice", text=_undelivered(root, failure))
    with _as_notice(ledger, root, "the spans"):
        _export_spans(ledger, root)


@contextlib.contextmanager
def _as_notice(ledger: Ledger, root: Run, what: str) -> Iterator[None]:
    """No error in sending may change a verdict."""
    try:
        yield
    except Exception as error:
        # The error's own words could repeat a secret address.
        text = f"{root.key}: {what} could not be sent ({type(error).__name__})"
        with contextlib.suppress(LedgerError):
            events.add(ledger, root.id, "notice", text=text)


def _targets(home: str, root: Run, settings: Settings | None) -> targets.Targets | None:
    if os.environ.get(targets.NOTIFYING) == home:
        return None
    if settings and not settings.sets("notify", root.label):
        return None
    files = settings.files if settings else targets.files_around(root.cwd)
    return targets.read(files, [root.label]).get(root.label)


def _ping_end(
    home: str, chain: Sequence[Run], verdict: Verdict, wanted: targets.Targets
) -> list[str]:
    """Returns its failure. After an overlap, the copy that is running reports for the job."""
    if not wanted.ping_url or verdict.cause is Cause.OVERLAP:
        return []
    from nestguard.notify import ping  # most runs have nobody to notify

    error = ping.end(home, chain, verdict.code, wanted)
    return [f"{ping.NAME}: {error}"] if error else []


def _undelivered(root: Run, failure: str) -> str:
    return f"{root.key}: not delivered to {failure}"


def notify_without_ledger(root: Run, verdict: Verdict) -> tuple[str, ...]:
    """For a tree whose end cannot be recorded. Returns notices about what was not delivered."""
    home, failures = paths.state_home(), []
    if (wanted := _targets(home, root, None)) is None:
        return ()
    if wanted.takes_messages and not verdict.by_owner:
        from nestguard.notify import delivery  # most runs have nobody to notify

        failures = delivery.notify_without_ledger(home, root, verdict, wanted)
    failures += _ping_end(home, [root], verdict, wanted)
    return tuple(_undelivered(root, failure) for failure in failures)


def _export_spans(ledger: Ledger, root: Run) -> None:
    job_env = None
    if root.settings:
        with contextlib.suppress(UsageError):  # The file has been broken since.
            job_env = runs.settings_of(ledger, root).secret("env", root.label)
    if traces.is_wanted(env := network.variables(job_env)):
        traces.export(ledger, root, env)
