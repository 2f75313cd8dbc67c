"""A job's `when`: a shell line that says whether there is anything to do.

It runs before the admission. So it needs no money, and a run that it skips has never started.
"""

from nestguard.ledger import lifecycle
from nestguard.policy.outcomes import SKIPPED, Cause, RunError, worst
from nestguard.policy.runs import unresolved
from nestguard.supervisor import stored
from nestguard.supervisor.monitor import Supervisor
from nestguard.supervisor.plan import with_late_prompt
from nestguard.supervisor.resolution import settled_children
from nestguard.supervisor.runners.command import run_when
from nestguard.supervisor.sweep import process_tree


def require_work(supervisor: Supervisor) -> None:
    """Returns if the job is to run. A RunError has the skip, or the failure."""
    ledger, run, line = supervisor.ledger, supervisor.run, supervisor.plan.request.when
    if line is None:
        return
    # The call replaces this once `when` has passed, so `continue` cannot bypass it.
    stored.save_problem(ledger.home, run.id, "its `when` did not pass; run the job again")
    lifecycle.require_not_paused(ledger, run)
    with process_tree(supervisor) as processes:
        done = run_when(supervisor, processes, line)
    if stop := supervisor.stop_reason:
        raise RunError(stop._replace(output=done.last_lines()))
    # A `claude` in it that fails exits 1 too, and must not pass for "nothing to do".
    children = worst(verdict for _, verdict in unresolved(settled_children(ledger, run)))
    if not children.ok:
        raise RunError(children)
    if done.code == 1:
        raise RunError(SKIPPED)
    if done.code:
        raise RunError(done.failure(Cause.WHEN, f", from its `when`: {line}"))
    plan = supervisor.plan = with_late_prompt(ledger, supervisor.plan)
    supervisor.update(work=plan.run.work, task=plan.run.task)
