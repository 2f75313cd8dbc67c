"""Taking over an earlier run's work: keeping it, checking it again, or going on with it."""

import contextlib
import os
from collections.abc import Callable

from nestguard.config import paths
from nestguard.ledger import continuations, runs
from nestguard.policy.outcomes import OK, Cause, RunError, Verdict, failed
from nestguard.policy.runs import UNNAMED, Action, Kind, Run, unresolved
from nestguard.supervisor import end_state, prompt, steps, stored
from nestguard.supervisor.checks import first_failed_check
from nestguard.supervisor.monitor import Supervisor
from nestguard.supervisor.process.env import PYTHON
from nestguard.supervisor.process.spawn import CHUNK_BYTES, Worker
from nestguard.supervisor.runners.command import run_helper
from nestguard.supervisor.steps import Step
from nestguard.supervisor.sweep import Processes
from nestguard.supervisor.verdict import Ending

_GO_ON = (
    "Finish the task without repeating what is done, and then give your whole answer, "
    "since an earlier one is not kept."
)
_CHILDREN_REPORT = (
    "Your children have been continued, but not the shell lines around them. Where you saved or "
    "piped a child's output, run that line again: a finished child costs nothing. They now report:"
)


def take_over(
    supervisor: Supervisor, processes: Processes, step: Step, work: Callable[[], Ending]
) -> Ending:
    """`work` does the run's work by the supervisor's plan, which this may change first."""
    if supervisor.run.kind is not Kind.CLAUDE:
        _note(supervisor, step._replace(action=Action.RERUN))
        ending = work()
        if ending.verdict.ok and not supervisor.run.work.series:
            _note_skipped_failures(supervisor)
        return ending
    if step.action in (Action.KEEP, Action.CHECK):
        saved = _saved_ending(supervisor, step)
        if (verdict := _check(supervisor, processes, saved)).ok:
            _note(supervisor, step)
            _replay_events(supervisor, processes, step.source)
            return saved
        why = f"its check fails now: {verdict.reason}\n{verdict.output}".strip()
        step = steps.resume_or_restart(step.source, why, supervisor.env)
        if step.source.is_ok:
            step = steps.start_over(step.source, why)
    report = "" if step.starts_over else _replay_children(supervisor, processes)
    supervisor.wait_for_admission()
    return _go_on(supervisor, step, report, work)


def _note_skipped_failures(supervisor: Supervisor) -> None:
    """A script may take the file that a failed child left for finished work, and skip the call."""
    ledger, run = supervisor.ledger, supervisor.run
    children = (each for each in runs.branch(ledger, run.id) if each.parent == run.id)
    # A job whose `when` now finds nothing has not taken its failed work up again.
    called = {each.label for each in children if not each.is_skipped}
    for child, _ in unresolved(continuations.open_children(ledger, run)):
        if child.label not in called and child.label != UNNAMED:
            called.add(child.label)
            supervisor.notice(f"{child.key} was not OK, and was not called again; check its work")


def _note(supervisor: Supervisor, step: Step) -> None:
    ledger, why = supervisor.ledger, supervisor.mask.text(step.why.partition("\n")[0])
    with ledger.write():
        supervisor.update(action=step.action)
        supervisor.event("continued", action=step.action, why=why)
        if step.action in (Action.KEEP, Action.CHECK, Action.RESUME):
            supervisor.update(session_id=step.source.session_id)
            # Its result goes on depending on them.
            read, written = end_state.files_of(ledger, step.source.id)
            supervisor.event("files", read=sorted(read), written=sorted(written))
        elif step.action is Action.RESTART and step.source.billing:
            supervisor.notice(f"started afresh, as {why}")


def _saved_ending(supervisor: Supervisor, step: Step) -> Ending:
    home = supervisor.ledger.home
    output = stored.output_of(home, step.source.id) or stored.Output()
    with supervisor.ledger.reporting_errors():
        with open(paths.answer_file(home, step.source.id), "rb") as file:
            answer = file.read()
        paths.write_atomically(paths.answer_file(home, supervisor.run.id), answer)
    summary = output.summary if step.action is Action.KEEP else None
    return Ending(OK, answer.decode(), output.raw, output.stderr, kept_summary=summary)


def _check(supervisor: Supervisor, processes: Processes, saved: Ending) -> Verdict:
    """Once they pass, the run has neither a check nor a report left to give."""
    plan = supervisor.plan
    assert plan.launch is not None
    if plan.launch.line.has("--json-schema"):
        if not saved.raw or "structured_output" not in saved.raw:
            return failed(Cause.VERIFY, "no structured output is saved")
        if not (verdict := plan.request.check_output(saved.raw["structured_output"])).ok:
            return verdict
    verdict = first_failed_check(supervisor, processes)
    if supervisor.stop_reason:
        raise RunError(supervisor.stop_reason)
    if verdict.ok:
        # A merge runs them again, on the combined result.
        checks = plan.checks if supervisor.run.worktree else ()
        supervisor.plan = plan._replace(checks=checks, require_status=False)
    return verdict


def _replay_events(supervisor: Supervisor, processes: Processes, source: Run) -> None:
    home, sink = supervisor.ledger.home, supervisor.listener.events
    path = stored.path_of(home, supervisor.run.id, stored.EVENTS_FILE)

    def replay() -> None:
        with contextlib.suppress(OSError):
            os.link(stored.path_of(home, source.id, stored.EVENTS_FILE), path)
            with open(path, "rb", CHUNK_BYTES) as file:
                while sink and (line := file.readline()):
                    sink(line)

    processes.wait_for(Worker(replay).done)  # The sink may block.


def _replay_children(supervisor: Supervisor, processes: Processes) -> str:
    """What they now report. They are called as from the model's shell, from a process of the
    run's, since a map or a workspace needs more than this package."""
    if not steps.children_to_replay(supervisor.ledger, supervisor.run):
        return ""
    report = run_helper(supervisor, processes, [*PYTHON, "nestguard.continuing"])
    if supervisor.stop_reason:
        raise RunError(supervisor.stop_reason)
    return f"{_CHILDREN_REPORT}\n\n{report}"


def _go_on(supervisor: Supervisor, step: Step, report: str, work: Callable[[], Ending]) -> Ending:
    plan = supervisor.plan
    assert plan.launch is not None
    line = plan.launch.line
    # Later prompts of a stream may never have been sent.
    if step.action is Action.RESUME and len(plan.prompt.messages) == 1:
        resuming = line.resuming(step.source.session_id)
        told = prompt.of_text(f"nestguard: this run was interrupted, and goes on now. {_GO_ON}")
        # Saying "I still cannot" must not pass for success.
        standing = _standing_denial(supervisor, step) or _standing_claim(supervisor, step)
        must_report = plan.require_status or standing is not None
        supervisor.plan = plan._replace(
            launch=plan.launch._replace(line=resuming, requires_status=must_report),
            prompt=prompt.with_data(told, f"How it ended: {step.why}\n\n{report}".strip(), "\n\n"),
            standing=standing,
        )
        _note(supervisor, step)
        ending = work()
        if supervisor.run.billing or supervisor.stop_reason or ending.verdict.ok:
            return ending
        step = step._replace(why=f"its session cannot be resumed: {ending.verdict.reason}")
    supervisor.plan = plan._replace(
        launch=plan.launch._replace(line=line.for_another_start()),
        prompt=prompt.with_data(plan.prompt, report, "\n\n"),
    )
    _note(supervisor, step._replace(action=Action.RESTART))
    return work()


def _standing_claim(supervisor: Supervisor, step: Step) -> Verdict | None:
    """Its own last word, if that was not OK."""
    for run in continuations.since_ok(supervisor.ledger, step.source):
        if run.verdict and run.verdict.cause is Cause.STATUS:
            return _own_part(run, run.verdict)
    return None


def _own_part(run: Run, verdict: Verdict) -> Verdict:
    """Without the place of its work, which the next verdict names anew."""
    where = f"; {run.worktree.whereabouts}" if run.worktree else ""
    return verdict._replace(reason=verdict.reason.removesuffix(where))


def _standing_denial(supervisor: Supervisor, step: Step) -> Verdict | None:
    """The denial that it failed for, if it has the same tools again and no check."""
    old, now = steps.last_denied(supervisor.ledger, step.source), supervisor.run.permissions
    if not (old and old.verdict and old.permissions and now) or supervisor.plan.checks:
        return None
    stands = old.verdict.cause is Cause.TOOLS and old.permissions.tools == now.tools
    return _own_part(old, old.verdict) if stands else None
