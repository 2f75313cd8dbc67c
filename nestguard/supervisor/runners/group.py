"""Runs with no process of their own: a map, a `with tree()` block, or a series of attempts."""

import contextlib
import functools
import os
from collections.abc import Callable

from nestguard.config import paths
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import Cause, Outcome, RunError, Verdict
from nestguard.policy.runs import Kind, Run
from nestguard.supervisor import prompt, status
from nestguard.supervisor.monitor import Supervisor
from nestguard.supervisor.plan import Plan, checks_of, with_late_prompt
from nestguard.supervisor.process.spawn import Worker
from nestguard.supervisor.request import Attempt, Listener, Prompt, Request, StopHandle
from nestguard.supervisor.result import Result, spoken_for
from nestguard.supervisor.runners.command import ANSWER_FILE, check_env, rerun_check
from nestguard.supervisor.sweep import Processes
from nestguard.supervisor.verdict import Ending

Supervise = Callable[[Request, StopHandle, Listener], Result]

# Another attempt would meet the same end, or start from files that were tampered with.
_NOT_RETRIED = {
    *(Cause.LEDGER, Cause.LOGIN, Cause.NOT_EXECUTABLE, Cause.NOT_FOUND),
    *(Cause.PROTECT, Cause.STOPPED, Cause.USAGE_LIMIT, Cause.MONEY, Cause.TURNS),
}


def run_group(supervisor: Supervisor, processes: Processes) -> Ending:
    body, handle = supervisor.plan.request.body, StopHandle()
    assert body is not None
    supervisor.guard_against_kill()
    if prepare := supervisor.plan.request.prepare:
        prepare(supervisor.run, functools.partial(_passes_checks, supervisor, processes))
    worker = Worker(lambda: body(supervisor.run, handle))
    try:
        processes.wait_for(worker.done)
    except BaseException as error:
        supervisor.stop(supervisor.verdict_for(error))
        raise
    finally:
        if supervisor.stop_reason:
            handle.request(supervisor.stop_reason)
        try:
            processes.clear()
        finally:
            worker.done.wait()
    verdict = worker.result()
    # A map that was cut short has items that never ran.
    return Ending(verdict, only_children=verdict.speaks_for_child and not handle.verdict)


def _passes_checks(
    supervisor: Supervisor, processes: Processes, member: Request, answer_file: str
) -> bool:
    """No run is started for it, so it costs nothing and does not count for `max_runs`."""
    group = supervisor.run
    env = {**check_env(supervisor), **(member.options.env or {})}
    env[ANSWER_FILE] = paths.without_spaces(answer_file)
    checks = checks_of(supervisor.ledger, member, [*supervisor.plan.ancestors, group])
    passes = all(rerun_check(supervisor, processes, group, check, env) for check in checks)
    if supervisor.stop_reason:
        raise RunError(supervisor.stop_reason)  # A check that was cut off has not failed.
    return passes


def run_attempts(
    ledger: Ledger, plan: Plan, stop: StopHandle, listener: Listener, supervise: Supervise
) -> Result:
    """`--attempts`: runs of one task, inside a group that holds their shared limits."""
    request = plan.request._replace(work=plan.run.work)
    options = request.options._replace(task=plan.run.task)
    home = ledger.home
    tried: list[Result] = []

    def body(group: Run, handle: StopHandle) -> Verdict:
        ready = with_late_prompt(ledger, plan)
        each = request._replace(
            options=options.for_member()._replace(task=ready.run.task),
            work=ready.run.work,
            parent=group.id,
            exclusive=False,
            when=None,
            continues=None,
            grants=None,
        )
        attempt = Attempt(plan.attempts, ready.prompt, [])
        while True:
            last = supervise(each._replace(attempt=attempt), handle, listener)
            if tried and last.outcome is Outcome.REFUSED:
                break  # No money or run is left for a retry, so the failure stands.
            tried.append(last)
            if not _is_worth_retrying(last, plan.attempts) or handle.verdict:
                break
            attempt = attempt._replace(prompt=_told_why(ready.prompt, last), is_retry=True)
        with contextlib.suppress(OSError):
            os.link(paths.answer_file(home, tried[-1].run_id), paths.answer_file(home, group.id))
        return spoken_for(tried[-1])

    group = request._replace(
        kind=Kind.GROUP,
        options=options.for_group(),
        body=body,
        wraps=True,
        holds_attempts=True,
        wrapped=plan.request._replace(read_prompt=plan.prompt),
        save=None,
    )
    whole = supervise(group, stop, Listener())
    if not tried:
        if whole.outcome is Outcome.FAILED:  # Its `when` did, and no attempt will say so.
            status.write_final(plan.run.status_file, spoken_for(whole))
        return whole
    output: tuple[str, ...] = ("attempt", "branch", "kept_summary", "raw", "session_id", "stderr")
    output += ("structured_output", "text")
    return whole._replace(
        **{name: getattr(tried[-1], name) for name in output},
        level=plan.run.level,
        cost_usd=round(sum(each.cost_usd for each in tried), 6),
        verdict=tried[-1].verdict if whole.ok else whole.verdict,
        # Attempts often fail alike.
        other_failures=tuple(line for line in whole.other_failures if line != whole.verdict),
    )


def _is_worth_retrying(last: Result, limit: int) -> bool:
    is_curable = last.outcome is Outcome.FAILED and last.cause not in _NOT_RETRIED
    return is_curable and last.attempt < limit


def _told_why(first: Prompt, last: Result) -> Prompt:
    why = f"Attempt {last.attempt} at this task failed: {last.verdict}\n"
    if last.output:
        why += f"The end of its output:\n{last.output}\n"
    # A check's output is data, in which `@path` must attach no file.
    return prompt.with_data(first, f"{why}Fix the cause; do not repeat it.", gap="\n\n")
