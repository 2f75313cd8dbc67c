"""What is looked at once a run's work has ended: its STATUS, `--protect` and `--verify`."""

import contextlib
import os
from collections.abc import Sequence

from nestguard.config import paths
from nestguard.policy.outcomes import OK, Cause, Outcome, Verdict, failed, some_of, worst
from nestguard.policy.runs import Kind
from nestguard.supervisor import status
from nestguard.supervisor.fingerprints import Snapshot, digest_of, snapshot_files
from nestguard.supervisor.monitor import Supervisor
from nestguard.supervisor.runners.command import run_check
from nestguard.supervisor.sweep import Processes
from nestguard.supervisor.verdict import Checks, Ending

MAX_NAMED = 8


def snapshot_protected(supervisor: Supervisor) -> Snapshot:
    before = snapshot_files(supervisor.run.protect)
    if supervisor.run.protect and not before:
        supervisor.notice("--protect matches no file yet")
    if before:
        supervisor.update(work=supervisor.run.work._replace(protected=digest_of(before)))
    return before


def run_checks(
    supervisor: Supervisor, processes: Processes, ending: Ending, before: Snapshot
) -> Checks:
    run, plan = supervisor.run, supervisor.plan
    if run.kind is not Kind.GROUP:
        _save_answer(supervisor, ending.text)
    is_required = plan.require_status and not supervisor.stop_reason
    claim = status.claim(run.status_file, is_required, supervisor.mask.text)
    has_finished = ending.verdict.ok and not supervisor.stop_reason
    if plan.standing and has_finished and not os.path.exists(run.status_file):
        claim = plan.standing
    untouched = check_protected(run.protect, before, run.cwd)
    has_failed = worst([ending.verdict, untouched]).outcome is Outcome.FAILED
    if not plan.checks or supervisor.stop_reason or has_failed:
        return Checks(claim, untouched, None)
    verified = verify(supervisor, processes)
    return Checks(claim, check_protected(run.protect, before, run.cwd), verified)


def verify(supervisor: Supervisor, processes: Processes) -> Verdict:
    if supervisor.cost_is_final:
        supervisor.event("cost_final")  # in case we are killed during the check
    return first_failed_check(supervisor, processes)


def first_failed_check(supervisor: Supervisor, processes: Processes) -> Verdict:
    """OK if all pass. Unlike `verify`, it is safe for a run that may yet spend."""
    verdicts = (run_check(supervisor, processes, command) for command in supervisor.plan.checks)
    return next((verdict for verdict in verdicts if not verdict.ok), OK)


def _save_answer(supervisor: Supervisor, text: str) -> None:
    """A copy for checks, messages and reports. The caller gets the answer in any case."""
    path = paths.answer_file(supervisor.ledger.home, supervisor.run.id)
    with contextlib.suppress(OSError):
        paths.write_atomically(path, supervisor.mask.text(text).encode(errors="replace"))


def check_protected(patterns: Sequence[str], before: Snapshot, cwd: str) -> Verdict:
    changed = sorted({path for path, _ in before.items() ^ snapshot_files(patterns).items()})
    if not changed:
        return OK
    names = some_of([path.removeprefix(f"{cwd}/") for path in changed], MAX_NAMED)
    return failed(Cause.PROTECT, f"protected files were changed: {names}")
