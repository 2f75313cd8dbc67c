"""`--merge`: OK runs enter their caller's branch one at a time, if their checks pass there too."""

import os
import time
from typing import Any

from nestguard.claude.permissions import is_guarded_by_claude
from nestguard.policy import permissions, rules
from nestguard.policy.outcomes import OK, Cause, RunError, Verdict, failed, worst
from nestguard.policy.runs import Run, Worktree, unresolved
from nestguard.supervisor import parent, run_worktree, sandboxing
from nestguard.supervisor.checks import check_protected, verify
from nestguard.supervisor.fingerprints import snapshot_files
from nestguard.supervisor.git import locks, merging, settling, worktrees
from nestguard.supervisor.git.command import BRANCHES, GitError
from nestguard.supervisor.git.merging import Step
from nestguard.supervisor.monitor import Supervisor
from nestguard.supervisor.recovery import recover_dead
from nestguard.supervisor.resolution import settled_children
from nestguard.supervisor.sweep import Processes
from nestguard.supervisor.verdict import Judgement


def merge_if_ok(supervisor: Supervisor, processes: Processes, judgement: Judgement) -> Judgement:
    worktree = supervisor.run.worktree
    if worktree is None:
        return judgement
    # Its check passing later would say nothing of work that its parent never got.
    judgement = judgement._replace(is_repairable=False)
    if not worktree.tip:
        return judgement  # It has failed, as its work could not be committed.
    if judgement.verdict.cause is Cause.PROTECT:
        _mark(supervisor, is_outdated=True)
        return judgement
    try:
        worktree = run_worktree.clear_after_checks(supervisor, worktree)
        if not judgement.verdict.ok or worktree.tip == worktree.base:
            return judgement
        if not worktree.target:
            supervisor.notice(worktree.whereabouts)
            return judgement
        verdict = _in_turn(supervisor, processes, worktree)
    except (GitError, OSError) as error:
        verdict = failed(Cause.MERGE, str(error))
    if verdict.ok:
        _mark(supervisor, is_merged=True)
        return judgement
    if worktree.target:
        verdict = verdict._replace(reason=f"not merged into {worktree.target}: {verdict.reason}")
    return judgement._replace(verdict=worst([judgement.verdict, supervisor.stop_reason or verdict]))


def _mark(supervisor: Supervisor, **facts: Any) -> None:
    assert supervisor.run.worktree is not None
    supervisor.update(worktree=supervisor.run.worktree._replace(**facts))


def _in_turn(supervisor: Supervisor, processes: Processes, worktree: Worktree) -> Verdict:
    asked = time.monotonic()

    def keeps_waiting() -> bool:
        nonlocal asked
        if (waited := time.monotonic() - asked) > 0.5:
            asked += waited
            supervisor.extend_deadline(waited)
        return not supervisor.check_for_stop()

    subject = f"merges into {worktree.callers_git_dir}"
    with locks.turn(supervisor.ledger.home, subject, keeps_waiting):
        recover_dead(supervisor.ledger)  # The run before this one may have died in its merge.
        # Again whenever somebody has committed during the check.
        while not supervisor.check_for_stop():
            if verdict := _try_merge(supervisor, processes, worktree):
                return verdict
    assert supervisor.stop_reason is not None
    raise RunError(supervisor.stop_reason)


def _try_merge(supervisor: Supervisor, processes: Processes, worktree: Worktree) -> Verdict | None:
    """None if it has to start over."""
    run, source = supervisor.run, worktrees.callers_checkout(worktree)
    old = source.commit_of(BRANCHES + worktree.target)
    if old and source.is_ancestor(worktree.tip, old):
        return OK
    try:
        step = _step(run, worktree, old)
    except GitError as error:
        verdict = failed(Cause.MERGE, str(error))
    else:
        names = [change.name for change in merging.changes(source, step)]
        verdict = _check_permissions(supervisor, worktree, names)
        if verdict.ok and supervisor.plan.checks and step.new != worktree.tip:
            verdict = _check_combined(supervisor, processes, worktree, step.new)
    if supervisor.check_for_stop():
        return None
    if not verdict.ok:
        _mark(supervisor, is_outdated=True)
        return verdict

    def record() -> None:
        supervisor.event(settling.MERGING, **step._asdict())

    return OK if merging.advance(source, step, run.id, record) else None


def _step(run: Run, worktree: Worktree, old: str) -> Step:
    source = worktrees.callers_checkout(worktree)
    if not (old and source.is_ancestor(worktree.base, old)):
        # The merge would bring back what was taken out.
        raise GitError("that branch was rewritten or deleted after the run began")
    message = f"Merge the work of {run.title}\n\nNestguard-Run: {run.id}"
    return Step(worktree.target, old, merging.combined(source, old, worktree.tip, message))


def _check_permissions(supervisor: Supervisor, worktree: Worktree, names: list[str]) -> Verdict:
    """A commit can hold other content than the files that `--protect` has watched."""
    planned, model = supervisor.plan.run, parent.calling_model(supervisor.plan.ancestors)
    paths = {name: os.path.join(worktree.callers_top, name) for name in names}
    if changed := [name for name in names if rules.is_protected(paths[name], planned.protect)]:
        return failed(Cause.PROTECT, f"protected files were changed: {merging.named(changed)}")
    if model and (limits := model.permissions):
        has_shell = permissions.has_all_of_bash(limits) and not sandboxing.is_in_one(model)
        beyond = [
            name
            for name in names
            if not permissions.may_write(limits, paths[name])
            or (is_guarded_by_claude(name) and not has_shell)
        ]
        if beyond:
            return failed(Cause.TOOLS, f"{model.key} may not write {merging.named(beyond)}")
    return OK


def _check_combined(
    supervisor: Supervisor, processes: Processes, worktree: Worktree, commit: str
) -> Verdict:
    """In the run's own worktree, which has whatever it installed or built."""
    run, began = supervisor.run, time.time()
    worktrees.show(worktree, commit)
    os.makedirs(run.cwd, exist_ok=True)
    before = snapshot_files(run.protect)
    verified = verify(supervisor, processes)
    untouched = check_protected(run.protect, before, run.cwd)
    if run_worktree.has_started_runs(supervisor, began):
        checkout = worktrees.own_checkout(worktree)
        if worktrees.changed_files(checkout, worktree) or checkout.commit_of("HEAD") != commit:
            reason = f"runs of its check changed the combined result, which is in {worktree.top}"
            return failed(Cause.MERGE, reason)
    worktrees.show(worktree, worktree.tip)
    if not verified.ok:
        verified = verified._replace(reason=f"the combined result fails: {verified.reason}")
    # A check may start runs.
    below = (each for _, each in unresolved(settled_children(supervisor.ledger, run)))
    return worst([untouched, verified, *below])
