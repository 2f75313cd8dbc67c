"""One run's life, from its request to its result. `_live()` is the whole of it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from functools import partial

from nestguard.config import paths
from nestguard.ledger import lifecycle, notices
from nestguard.ledger.database import Ledger, LedgerBusy, LedgerError
from nestguard.policy.outcomes import OK, Cause, Refusal, RunError, Verdict, failed, worst
from nestguard.policy.runs import RUN_ID, Kind, Run
from nestguard.supervisor import (
    claude_worktree,
    continuation,
    continue_hint,
    inbox,
    parent,
    repairs,
    resets,
    run_worktree,
    status,
    stored,
    when,
)
from nestguard.supervisor.checks import run_checks, snapshot_protected
from nestguard.supervisor.finalize import announce_start, finalize, notify_without_ledger
from nestguard.supervisor.merge import merge_if_ok
from nestguard.supervisor.monitor import Supervisor
from nestguard.supervisor.plan import Plan, describe, make_plan, refused_run
from nestguard.supervisor.process import descriptors
from nestguard.supervisor.recovery import recover_dead
from nestguard.supervisor.request import Listener, Request, StopHandle
from nestguard.supervisor.resolution import recheck_children, settled_children
from nestguard.supervisor.result import Result, result_of
from nestguard.supervisor.runners.claude import run_claude
from nestguard.supervisor.runners.command import check_env, run_command
from nestguard.supervisor.runners.group import run_attempts, run_group
from nestguard.supervisor.sweep import Processes, process_tree
from nestguard.supervisor.takeover import take_over
from nestguard.supervisor.verdict import Checks, Ending, Judgement, combine


def _live(ledger: Ledger, plan: Plan, stop: StopHandle, listener: Listener) -> Result:
    with _finalized(ledger, plan, stop, listener) as (supervisor, end):
        supervisor.register()
        if not (plan.ancestors or plan.request.is_after_reset):
            announce_start(ledger, supervisor.run, plan.settings)
        when.require_work(supervisor)
        supervisor.prepare_for_work()
        step = continuation.begin(supervisor)
        supervisor.wait_for_admission(may_spend=step is None)
        with run_worktree.entered(supervisor), process_tree(supervisor) as processes:
            protected = snapshot_protected(supervisor)
            supervisor.on_move = partial(claude_worktree.follow, supervisor, protected)
            work = partial(_work, supervisor, processes)
            ending = take_over(supervisor, processes, step, work) if step else work()
            end.ending = ending
            claude_worktree.collect_status(supervisor)
            end.ending = run_worktree.commit(supervisor, ending)
            recheck_children(supervisor, processes, end.ending)
            checks = run_checks(supervisor, processes, end.ending, protected)
            children = settled_children(ledger, plan.run)
            judgement = combine(supervisor.stop_reason, end.ending, checks, children)
            end.judgement = merge_if_ok(supervisor, processes, judgement)
        end.checks = checks
    if end.is_suspended:
        start = partial(_plan_and_run, ledger, stop=stop, listener=listener)
        return resets.go_on(ledger, plan, end.result, stop, start)
    return end.result


def _work(supervisor: Supervisor, processes: Processes) -> Ending:
    match supervisor.run.kind:
        case Kind.CLAUDE:
            return run_claude(supervisor, processes, supervise)
        case Kind.EXEC:
            return run_command(supervisor, processes)
        case Kind.GROUP:
            return run_group(supervisor, processes)


def supervise(
    request: Request, stop: StopHandle | None = None, listener: Listener | None = None
) -> Result:
    """Plan a request, and run it. Every end, a refusal too, is a Result."""
    handle, listener = stop or StopHandle(), listener or Listener()

    def should_give_up(waited: float) -> bool:
        return waited > lifecycle.STOP_WAIT_SECONDS and handle.verdict is not None

    own_parent = request.parent or parent.current_tree.get()
    with descriptors.slot(own_parent, lambda: handle.verdict) as has_slot:
        if not has_slot:
            return result_of(refused_run(None, request, []), handle.verdict or OK, None)
        try:
            shared = request.ledger and contextlib.nullcontext(request.ledger)
            with shared or Ledger(None, should_give_up) as ledger, ledger.giving_up(should_give_up):
                recover_dead(ledger)
                return _plan_and_run(ledger, request, handle, listener)
        except LedgerError as error:
            run, verdict = refused_run(None, request, []), handle.verdict or error.verdict
            if request.options.dry_run:
                return result_of(run, verdict, None)
            if above := inbox.of_caller(own_parent):
                inbox.leave_refusal(above, run, verdict)
            elif RUN_ID not in os.environ:
                status.write_final(run.status_file, verdict)
                if own_parent is None and not handle.verdict:
                    undelivered = notify_without_ledger(run, verdict)
                    return result_of(run, verdict, None)._replace(notices=undelivered)
            return result_of(run, verdict, None)


def _plan_and_run(ledger: Ledger, request: Request, stop: StopHandle, listener: Listener) -> Result:
    ancestors: Sequence[Run] = []
    try:
        ancestors = parent.ancestors(ledger, request.parent, beside_trees=request.opens_tree)
        plan = make_plan(ledger, request, ancestors, stop)
        described = describe(plan) if request.options.dry_run else None
    except (LedgerError, parent.AmbiguousParent):
        raise
    except RunError as error:
        return _refuse(ledger, request, ancestors, error.verdict, listener)
    if request.on_planned:
        request.on_planned(ledger, plan.run)
    if not request.attempt:
        listener.planned(plan.run, parent.calling_model(ancestors) is not None)
    if request.options.dry_run:
        return result_of(plan.run, OK, None)._replace(plan=described, notices=plan.notices)
    if plan.attempts > 1:
        return run_attempts(ledger, plan, stop, listener, partial(_plan_and_run, ledger))
    return _live(ledger, plan, stop, listener)


def _refuse(
    ledger: Ledger, request: Request, ancestors: Sequence[Run], verdict: Verdict, listener: Listener
) -> Result:
    run = refused_run(ledger, request, ancestors)
    mask = request.new_mask()
    mask.add_variables({**os.environ, **(request.options.env or {})})
    missing = tuple(rule for rule in verdict.missing_rules if mask.text(rule) == rule)
    verdict = verdict._replace(reason=mask.text(verdict.reason), missing_rules=missing)
    listener.planned(run, parent.calling_model(ancestors) is not None)
    if request.options.dry_run:
        return result_of(run, verdict, None)
    if request.on_planned:
        request.on_planned(ledger, run)
    run = continuation.refused(ledger, run, request, ancestors, mask)
    with contextlib.suppress(OSError):
        status.keep_copy(run.status_file, paths.run_folder(ledger.home, run.id))
    ended = finalize(ledger, run, verdict)
    command = continue_hint.command(ledger, ended)
    return result_of(ended, verdict, ledger.home)._replace(continue_command=command)


class _End:
    """Filled in as the run gets that far."""

    ending = Ending()
    is_suspended = False
    checks: Checks
    judgement: Judgement
    result: Result


@contextlib.contextmanager
def _finalized(
    ledger: Ledger, plan: Plan, stop: StopHandle, listener: Listener
) -> Iterator[tuple[Supervisor, _End]]:
    """However the block ends, the run is finalized. A RunError becomes its verdict."""
    with contextlib.ExitStack() as resources:
        supervisor, end = Supervisor(ledger, plan, stop, listener, resources), _End()
        try:
            yield supervisor, end
        except BaseException as error:
            end.judgement = Judgement(supervisor.verdict_for(error))
            if not isinstance(error, RunError):
                raise
        finally:
            result = _finalize(supervisor, end)
            raw = end.ending.raw
            end.result = result._replace(
                text=end.ending.text,
                structured_output=(raw or {}).get("structured_output"),
                raw=raw,
                stderr=end.ending.stderr,
                kept_summary=end.ending.kept_summary,
            )
            if plan.launch and end.judgement.has_answer and (plan.ancestors or not result.ok):
                summary = end.ending.kept_summary or result.summary()
                output = stored.Output(raw, end.ending.stderr, summary)
                stored.save_output(
                    ledger.home, result.run_id, output, end.ending.text, supervisor.mask
                )


def _finalize(supervisor: Supervisor, end: _End) -> Result:
    ledger, run, mask = supervisor.ledger, supervisor.run, supervisor.mask.text
    judgement = end.judgement
    with contextlib.suppress(LedgerError):
        end.is_suspended = resets.suspend(supervisor, judgement.verdict)
    saved = OK if end.is_suspended else _save(supervisor, judgement.verdict, end.ending.text)
    if judgement.is_repairable and saved.ok and run.parent:
        _offer_repair(supervisor, end.checks)
    supervisor.servers.close()
    verdict = worst([judgement.verdict, saved])
    verdict = verdict._replace(reason=mask(verdict.reason))
    try:
        exact = supervisor.cost_is_final
        ended = finalize(ledger, run, verdict, exact=exact, is_suspended=end.is_suspended)
        noticed = notices.of_branch(ledger, run.id)
        command = continue_hint.command(ledger, ended)
    except LedgerError as error:
        end.is_suspended = False
        supervisor.stop(verdict := supervisor.verdict_for(error))
        supervisor.leave_to_watchdog()
        if run.parent:
            inbox.leave_refusal(inbox.folder(ledger.home, run.parent), run, verdict)
        status.write_final(run.status_file, verdict)
        unrecorded = run._replace(subtree_spent=run.spent, subtree_exact=run.started is None)
        result = result_of(unrecorded, verdict, None)
        # A stop must not wait, and whoever records it once the ledger is free will notify.
        is_delayed_stop = isinstance(error, LedgerBusy) and verdict.cause is not Cause.LEDGER
        if run.ancestor_ids or is_delayed_stop:
            return result
        return result._replace(notices=notify_without_ledger(unrecorded, verdict))
    verdict = ended.verdict or verdict
    others = (each._replace(speaks_for_child=verdict.speaks_for_child) for each in judgement.others)
    return result_of(ended, verdict, ledger.home)._replace(
        other_failures=notices.at_most(mask(each.line(run.key)) for each in others),
        notices=noticed,
        continue_command=command,
    )


def _offer_repair(supervisor: Supervisor, checks: Checks) -> None:
    repair = repairs.Repair([], {})
    if checks.verify and not checks.verify.ok:
        repair = repairs.Repair(list(supervisor.plan.checks), check_env(supervisor))
    repairs.offer(supervisor.ledger.home, supervisor.run, repair)


def _save(supervisor: Supervisor, verdict: Verdict, answer: str) -> Verdict:
    try:
        if save := supervisor.plan.request.save:
            save(supervisor.ledger, supervisor.run, verdict, answer)
    except Refusal as error:
        return failed(Cause.WORKSPACE, f"its answer was not saved: {error}")
    return OK
