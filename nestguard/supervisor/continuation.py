"""Matching a call with the earlier run that it continues, and choosing what becomes of that."""

import contextlib
from collections.abc import Mapping, Sequence

from nestguard.ledger import continuations, events, runs
from nestguard.ledger.database import Ledger
from nestguard.ledger.reservations import Account
from nestguard.policy.outcomes import Cause, Refusal, RunError, failed
from nestguard.policy.runs import Action, Kind, Run
from nestguard.supervisor import end_state, steps, stored
from nestguard.supervisor.call import new_run
from nestguard.supervisor.finalize import finalize
from nestguard.supervisor.git.earlier import can_go_on_in, last_worktree
from nestguard.supervisor.mask import Mask
from nestguard.supervisor.monitor import Supervisor
from nestguard.supervisor.plan import make_plan
from nestguard.supervisor.request import Grant, Request, StopHandle
from nestguard.supervisor.result import Result, result_of
from nestguard.supervisor.steps import Step


def begin(supervisor: Supervisor) -> Step | None:
    """For a run that has just been registered. None where its work is new."""
    ledger, plan = supervisor.ledger, supervisor.plan
    request, above = plan.request, plan.ancestors[-1] if plan.ancestors else None
    if plan.prompt.stream_start is not None:
        # Its work is not known yet, so no earlier run can stand for it.
        stored.save_problem(ledger.home, supervisor.run.id, "its prompts came over an open stdin")
        supervisor.update(work=supervisor.run.work._replace(has_open_stdin=True))
        return None
    call = request._replace(read_prompt=plan.prompt) if plan.launch else request
    _store(ledger, supervisor.run, call, above, supervisor.mask, supervisor.env)
    is_inside_one = above and (above.continues or above.work.resumes)
    if not (request.continues or is_inside_one or plan.run.work.resumes):
        return None
    with ledger.write():
        if (earlier := _earlier(supervisor, above)) is None:
            return None
        if not earlier.ended or continuations.latest(ledger, earlier) != earlier:
            raise Refusal(Cause.OVERLAP, f"{earlier.key} is at work already; wait for it")
        supervisor.update(continues=earlier.id)
    _apply_grant(supervisor, earlier)
    if steps.still_tampered(ledger, earlier):
        supervisor.update(action=Action.REFUSE)
        reason = "protected files are still changed; put them back, or start afresh"
        raise RunError(failed(Cause.PROTECT, reason))
    step = _step(supervisor, earlier)
    _take_worktree(supervisor, step, earlier)
    return step


def _step(supervisor: Supervisor, earlier: Run) -> Step:
    work = supervisor.run.work
    if earlier.work.content not in ("", work.content):
        return steps.start_over(earlier, "its task has changed")
    step = steps.step_for(supervisor.ledger, earlier, supervisor.env)
    if step.action is Action.CHECK and step.source.work.checks and not work.checks:
        # Leaving a check out does not pass it.
        return steps.resume_or_restart(step.source, step.why, supervisor.env)
    if step.action is Action.CHECK and (above := supervisor.plan.ancestors):
        # What the owner changed beforehand is a repair. What this tree has changed is new input.
        ends = end_state.EndStates(supervisor.ledger)
        if path := ends.rewritten_input(step.source, above[0].created):
            return steps.start_over(step.source, f"{path} has changed")
    if step.action is Action.KEEP and not supervisor.plan.request.may_be_kept:
        return steps.start_over(step.source, "its result is out of date")
    if bool(step.source.worktree) != bool(supervisor.run.worktree) and step.source.started:
        return steps.start_over(step.source, "it worked in another checkout")
    return step


def _take_worktree(supervisor: Supervisor, step: Step, earlier: Run) -> None:
    """It goes on in the folder that has its work so far, and its session. Work that has been
    merged is in a new worktree too."""
    planned, old = supervisor.run.worktree, last_worktree(supervisor.ledger, earlier)
    if planned and old and can_go_on_in(old) and not step.starts_over:
        supervisor.update(worktree=old._replace(target=planned.target))


def _store(
    ledger: Ledger, run: Run, call: Request, above: Run | None, mask: Mask, env: Mapping[str, str]
) -> None:
    """Only the calls that nestguard may have to make again. A script makes its own."""
    is_ours = above is None or above.kind is Kind.CLAUDE
    if is_ours and not call.continues and (call.kind is not Kind.GROUP or call.wrapped):
        stored.save_call(ledger.home, run, call, mask, env)


def refused(ledger: Ledger, run: Run, call: Request, ancestors: Sequence[Run], mask: Mask) -> Run:
    """For a call that got no plan. It may get its turn later."""
    if (
        call.continues
        and continuations.latest(ledger, runs.get(ledger, call.continues)).id == call.continues
    ):
        return run._replace(continues=call.continues, action=Action.REFUSE)
    if not call.verdict:
        with contextlib.suppress(OSError):  # Its folder is gone.
            env = call.caller.env if call.caller else {}
            _store(ledger, run, call, ancestors[-1] if ancestors else None, mask, env)
    return run


def carry_over(ledger: Ledger, above: Run, earlier: Run, problem: str) -> Result:
    """For a child whose call cannot be made again. A failure stands until its parent retries."""
    assert earlier.verdict is not None
    if earlier.verdict.ok:
        return result_of(earlier, earlier.verdict, ledger.home)
    first = continuations.original(ledger, earlier).verdict or earlier.verdict
    verdict = first._replace(reason=f"{first.reason}; it was not continued, as {problem}")
    run = new_run(earlier.kind, earlier.label, above, earlier.task)._replace(
        cwd=earlier.cwd,
        work=earlier.work._replace(is_replayed=True),
        continues=earlier.id,
        action=Action.REFUSE,
    )
    return result_of(finalize(ledger, run, verdict), verdict, ledger.home)


def _earlier(supervisor: Supervisor, above: Run | None) -> Run | None:
    ledger, run, request = supervisor.ledger, supervisor.run, supervisor.plan.request
    if request.continues:
        return runs.get(ledger, request.continues)
    if above and not (request.attempt and request.attempt.is_retry):
        same = [
            each
            for each in continuations.open_children(ledger, above, run.task)
            if (each.label, each.kind) == (run.label, run.kind)
            # Another task's id has its folder in it.
            and (not run.work.is_named or each.callers_folder == run.cwd)
        ]
        # A failure that a retry made good is passed over. Equal calls match in their first order.
        finished = [each for each in same if each.is_ok and request.may_be_kept]
        if finished:
            return min(finished, key=lambda each: continuations.original(ledger, each).created)
        if same:
            return same[0]
    if run.work.is_block and run.work.resumes:
        last = continuations.last_block(ledger, run)
        return None if last is None or last.is_ok else last
    return None


def _apply_grant(supervisor: Supervisor, earlier: Run) -> None:
    """What the owner has added for this continuation. The root's event has it for each run."""
    ledger, plan = supervisor.ledger, supervisor.plan
    if plan.request.grants:
        supervisor.event(
            "granted", **{key: each._asdict() for key, each in plan.request.grants.items()}
        )
    given = (
        event.data.get(earlier.id) for event in events.of_run(ledger, plan.run.tree, "granted")
    )
    if grant := next(filter(None, given), None):
        read = plan.prompt if plan.launch else None
        request = plan.request._replace(grant=Grant(**grant), read_prompt=read)
        wider = make_plan(ledger, request, plan.ancestors, StopHandle())
        supervisor.plan = plan._replace(launch=wider.launch)
        supervisor.update(permissions=wider.run.permissions, cap=wider.run.cap)
        supervisor.account = Account(ledger, [*plan.ancestors, supervisor.run], plan.settings)
