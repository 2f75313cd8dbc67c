"""`wait_for_reset` in mid-run. The topmost `claude` of a branch that met a usage limit ends with
its descendants, and a new run continues it. That one waits at its admission."""

import time
from collections.abc import Callable, Sequence

from nestguard.ledger import continuations, events, lifecycle, reset_waits, runs
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import Cause, Verdict
from nestguard.policy.runs import Kind, Run
from nestguard.supervisor import recovery
from nestguard.supervisor.monitor import Supervisor
from nestguard.supervisor.plan import Plan
from nestguard.supervisor.request import Grant, Request, StopHandle
from nestguard.supervisor.result import Result


def suspend(supervisor: Supervisor, verdict: Verdict) -> bool:
    """For a run that is ending. Whether it is to be continued; a descendant stops its top."""
    plan = supervisor.plan
    if verdict.cause is not Cause.USAGE_LIMIT or not (plan.launch and supervisor.run.started):
        return False
    top = reset_waits.patient_top(plan.settings, [*plan.ancestors, supervisor.run])
    # An API's spend limit has the same cause, and no reset.
    if top is None or not (supervisor.stop_reason or supervisor.subscription.has_reset_to_await()):
        return False
    if top.id != plan.run.id:
        lifecycle.request_stop(supervisor.ledger, top.id, verdict)
    return top.id == plan.run.id


def go_on(
    ledger: Ledger, plan: Plan, first: Result, stop: StopHandle, start: Callable[[Request], Result]
) -> Result:
    """The result of a suspended run's continuation, with the costs of both."""
    run = runs.get(ledger, first.run_id)
    for event in events.of_run(ledger, run.id, recovery.STOP_ASKED):
        stop.request(recovery.STOPPED._replace(by_owner=event.data["by_owner"]))
    last = start(_request_for(ledger, plan, run))
    if run.parent and runs.find(ledger, last.run_id):
        runs.update(ledger, run, resolution=f"continued as {last.run_id} after a usage limit")
    return last._replace(
        cost_usd=round(first.cost_usd + last.cost_usd, 6),
        subtree_cost_usd=round(first.subtree_cost_usd + last.subtree_cost_usd, 6),
        cost_exact=first.cost_exact and last.cost_exact,
        notices=tuple(dict.fromkeys([*first.notices, *last.notices])),
    )


def _request_for(ledger: Ledger, plan: Plan, run: Run) -> Request:
    """With what is left of its limits. None may be zero, which stands for the default."""
    branch = runs.branch(ledger, run.id)
    unfinished = [each for each in branch if each.started and not each.is_ok]
    request = plan.request.with_options(timeout=max(1, run.deadline - time.time()))
    if run.budget:
        left = run.budget - run.subtree_spent - run.subtree_lost
        request = request.with_options(tree_budget=max(1, left))
    if run.max_runs:
        again = sum(each.kind is not Kind.GROUP for each in unfinished)
        request = request.with_options(max_runs=max(1, run.max_runs - run.subtree_runs + again))
    grants = _grants(ledger, run, unfinished)
    if run.parent:
        events.add(ledger, run.tree, "granted", **{k: v._asdict() for k, v in grants.items()})
    return request._replace(
        continues=run.id,
        is_after_reset=True,
        when=None,
        read_prompt=plan.prompt,
        settings=plan.settings,
        grants=None if run.parent else grants,
        is_counted=request.is_counted and not run.parent,
    )


def _grants(ledger: Ledger, top: Run, unfinished: Sequence[Run]) -> dict[str, Grant]:
    """The rest of each run's cap, and what the owner has granted for this continuation."""
    grants = {
        continuations.latest(ledger, runs.get(ledger, ident)).id: Grant(**grant)
        for event in events.of_run(ledger, top.tree, "granted")
        for ident, grant in event.data.items()
    }
    for run in unfinished:
        if run.kind is Kind.CLAUDE:
            grants[run.id] = grants.get(run.id, Grant())._replace(cap=max(1, run.cap - run.spent))
    if top.parent:  # The tree's own grants stand for its other branches.
        return {run.id: grants[run.id] for run in runs.branch(ledger, top.id) if run.id in grants}
    return grants
