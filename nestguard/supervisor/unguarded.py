"""Children that never came through admission. Each is recorded as refused."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Iterator

import psutil

from nestguard.claude import arguments
from nestguard.claude.launch import TRAP, TRAP_VARIABLE
from nestguard.claude.program import is_shim_folder
from nestguard.ledger import lifecycle, runs
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import Cause, Refusal
from nestguard.policy.runs import ADOPTED, UNNAMED, Kind, Run
from nestguard.policy.units import parse_label
from nestguard.supervisor import plan, reaper, settlement
from nestguard.supervisor.family import Family
from nestguard.supervisor.request import value_of

# For a shell that has just forked to become its program.
EXEC_SECONDS = 0.05


def stop(
    ledger: Ledger, parent: Run, family: Family, process: psutil.Process, command: list[str]
) -> str:
    """For a `claude` that was started round the wrapper. Returns what to tell the model."""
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


def record_late_calls(ledger: Ledger, parent: Run, family: Family) -> None:
    """For calls that were put in the background and are still starting when the parent ends.

    Most enter the ledger in a moment, and are then stopped like any other child.
    """

    def unentered() -> Iterator[tuple[psutil.Process, str]]:
        entered = runs.supervisors_of_children(ledger, parent.id)
        for process in family.alive():
            with contextlib.suppress(psutil.Error):
                if process.pid not in entered and (label := _label_of_call(process.cmdline())):
                    yield process, label

    def all_have_entered() -> bool:
        lifecycle.request_stop(ledger, parent.id, reaper.ORPHANED, itself=False)
        return not any(unentered())

    time.sleep(EXEC_SECONDS)
    reaper.wait_until(all_have_entered, time.monotonic() + reaper.SETTLE_SECONDS)
    for process, label in list(unentered()):
        family.kill(process)
        run = plan.draft(Kind.CLAUDE, parent)
        run.label, run.task, run.cwd = label, run.id, parent.cwd
        late = Refusal(Cause.ORPHANED, "its parent ended before it could start; wait for it")
        settlement.settle(ledger, run, late.verdict)


def _label_of_call(command: list[str]) -> str | None:
    names = [os.path.basename(word) for word in command]
    for at, (program, following) in enumerate(itertools.pairwise(names[:6])):
        is_shim = is_shim_folder(os.path.dirname(command[at]))
        if (program, following) == ("nestguard", "adopt") or (program == "claude" and is_shim):
            return ADOPTED
        if program == "nestguard" and following in ("run", "exec", "map"):
            with contextlib.suppress(ValueError):
                return parse_label(value_of("--label", command) or "")
            return UNNAMED
    return None
