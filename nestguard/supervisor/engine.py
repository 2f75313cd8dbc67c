"""The one blocking engine behind the command line and the library."""

from __future__ import annotations

import contextlib
import os

from nestguard.ledger.database import Ledger, LedgerError
from nestguard.policy import units
from nestguard.policy.outcomes import Cause, Refusal, Verdict, WrongCall, failed, worst
from nestguard.policy.runs import Run
from nestguard.supervisor import attempts, lineage, planning, reaper, settlement, status_file
from nestguard.supervisor.node import Node, verdict_for
from nestguard.supervisor.plan import draft
from nestguard.supervisor.process import CannotStart
from nestguard.supervisor.request import Listener, Request, StopHandle
from nestguard.supervisor.result import Result, result_of


def run(
    request: Request, stop: StopHandle | None = None, listener: Listener | None = None
) -> Result:
    """Plan, admit, supervise and settle one run. Every end, a refusal too, is a Result."""
    stop, listener = stop or StopHandle(), listener or Listener()
    record = draft(request.kind, None)
    try:
        with Ledger() as ledger:
            reaper.settle_dead(ledger)
            try:
                above = lineage.ancestors(ledger, request.parent)
                record = draft(request.kind, above[-1] if above else None)
                if not request.attempt:
                    listener.planned(record, lineage.calling_model(above) is not None)
                plan = planning.make(ledger, record, request, above, stop)
            except Refusal as refusal:
                return _refuse(ledger, record, request, refusal)
            if request.options.get("dry_run"):
                return planning.preview(plan)
            if plan.attempts > 1:
                return attempts.run_series(plan, stop, listener, run)
            with Node(ledger, plan, stop, listener) as node:
                return _supervise(node)
    except LedgerError as error:
        with contextlib.suppress(ValueError):
            record.label = units.parse_label(request.label)
        if record.started is None:
            return result_of(record, error.verdict, None)
        record.subtree_spent, record.subtree_exact = record.spent, False
        return result_of(record, verdict_for(error), None)


def _refuse(ledger: Ledger, run: Run, request: Request, refusal: Refusal) -> Result:
    if isinstance(refusal, LedgerError):
        raise refusal
    with contextlib.suppress(ValueError):
        run.label = units.parse_label(request.label)
    if request.options.get("dry_run"):
        return result_of(run, refusal.verdict, None)
    if not run.path and not run.status_file and (path := request.options.get("status_file")):
        # Even a broken configuration must not leave yesterday's OK standing.
        with contextlib.suppress(OSError, WrongCall):
            status_file.check_replaceable(path := os.path.realpath(os.path.join(run.cwd, path)))
            run.status_file = path
    return result_of(settlement.settle(ledger, run, refusal.verdict), refusal.verdict, ledger.home)


def _supervise(node: Node) -> Result:
    # Not needed for a refusal, which should be quick.
    from nestguard.supervisor import judging

    ledger, run = node.ledger, node.run
    work = judging.Work(node)
    interruption: BaseException | None = None
    try:
        node.enter()
        node.admit()
        for notice in node.plan.notices:
            node.notice(notice)
        verdict = node.stopping or work.do()
    except BaseException as error:
        if isinstance(error, LedgerError) and run.started is None:
            raise
        verdict = verdict_for(error)
        interruption = None if isinstance(error, Refusal | CannotStart) else error
        if run.started is not None:
            node.stop_for(error)
            node.clear()
    output = work.output()
    verdict = _kept(node, verdict, output["text"])
    ended = settlement.settle(ledger, run, verdict, exact=node.cost_is_final)
    if interruption:
        raise interruption
    verdict = ended.verdict or verdict
    others = (
        fault._replace(speaks_for_child=verdict.speaks_for_child).line(run.key)
        for fault in work.faults
        if fault.origin != verdict.origin or not (fault.origin or fault.reason == verdict.reason)
    )
    return result_of(ended, verdict, ledger.home)._replace(
        **output,
        other_failures=judging.at_most(others),
        notices=judging.at_most(judging.notices(node)),
    )


def _kept(node: Node, verdict: Verdict, answer: str) -> Verdict:
    try:
        if keep := node.plan.request.keep:
            keep(node.run, verdict, answer)
    except Refusal as fault:
        return worst([verdict, failed(Cause.WORKSPACE, f"its answer was not saved: {fault}")])
    return verdict
