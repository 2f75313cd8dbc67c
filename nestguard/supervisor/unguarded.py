"""A `claude` that was started round the wrapper is stopped, and recorded as a refused child."""

from __future__ import annotations

import contextlib

import psutil

from nestguard.claude import arguments
from nestguard.claude.launch import TRAP, TRAP_VARIABLE
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import Cause, Refusal
from nestguard.policy.runs import ADOPTED, Kind, Run
from nestguard.supervisor import plan, settlement
from nestguard.supervisor.family import Family


def stop(
    ledger: Ledger, parent: Run, family: Family, process: psutil.Process, command: list[str]
) -> str:
    """Returns what to tell the model."""
    could_not_spend = False
    with contextlib.suppress(psutil.Error, OSError):
        could_not_spend = process.environ().get(TRAP_VARIABLE) == TRAP
    family.kill(process)
    run = plan.draft(Kind.CLAUDE, parent)
    run.label, run.cwd = ADOPTED, parent.cwd
    run.task = plan.default_task(ADOPTED, arguments.parse(command[1:]).prompt or "")
    refusal = Refusal(
        Cause.UNGUARDED,
        f"{command[0]} was started round nestguard, so it was stopped; "
        "call plain `claude -p`, or `nestguard run`",
    )
    settlement.settle(ledger, run, refusal.verdict, exact=could_not_spend)
    return f"nestguard: {refusal.verdict.line(run.key)}"
