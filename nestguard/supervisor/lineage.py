"""Which run a call comes from. The environment holds a handle; the ledger holds the policy."""

from __future__ import annotations

import os

from nestguard.ledger import runs
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import Cause, Refusal
from nestguard.policy.runs import RUN_ID, Run, State


def enclosing_run(ledger: Ledger, handle: str | None = None) -> Run | None:
    """The live run that this process belongs to, or None at a root."""
    handle = handle or os.environ.get(RUN_ID)
    live = {run.id: run for run in runs.live(ledger) if run.state is State.RUNNING}
    named = live.get(handle or "")
    deeper = [run for run in live.values() if not (named and named.within(run.id))]
    # Variables can be dropped or reset, so ancestry decides whenever another run could be meant.
    if any(run.pid for run in deeper):
        from nestguard.supervisor.family import run_around

        around = run_around(live)
        if around and not (named and named.within(around.id)):
            return around
    if handle and named is None:
        raise Refusal(
            Cause.ORPHANED,
            f"{RUN_ID} names no live run in {ledger.path}; do not retry "
            "(outside any tree, unset it)",
        )
    return named


def require_owner(ledger: Ledger, what: str) -> None:
    """For commands that would lift a guard."""
    if enclosing_run(ledger) is not None:
        raise Refusal(Cause.TOOLS, f"only the owner may use {what}, not a run; do not retry")
