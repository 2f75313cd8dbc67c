"""Sees a run through from its start to its Result."""

from __future__ import annotations

from nestguard.ledger.database import LedgerError
from nestguard.policy.outcomes import Cause, Refusal, Verdict, failed, worst
from nestguard.supervisor import judging, settlement
from nestguard.supervisor.ignition import Started
from nestguard.supervisor.node import Node, verdict_for
from nestguard.supervisor.process import CannotStart
from nestguard.supervisor.result import Result, result_of


def complete(node: Node, begun: Started | BaseException | None) -> Result:
    """`begun` is what `ignition.begin` returned or raised."""
    ledger, run = node.ledger, node.run
    work = judging.Work(node)
    interruption: BaseException | None = None
    try:
        if isinstance(begun, BaseException):
            raise begun
        for notice in node.plan.notices:
            node.notice(notice)
        verdict = node.stopping or work.do(begun)
    except BaseException as error:
        if isinstance(error, LedgerError) and run.started is None:
            raise
        verdict = verdict_for(error)
        verdict = verdict._replace(reason=node.mask.text(verdict.reason))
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
            keep(node.ledger, node.run, verdict, answer)
    except Refusal as fault:
        return worst([verdict, failed(Cause.WORKSPACE, f"its answer was not saved: {fault}")])
    return verdict
