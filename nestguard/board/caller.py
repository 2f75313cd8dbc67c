"""Who calls the board, and which board is meant when none is named."""

import os
from typing import NamedTuple

from nestguard.ledger import tasks
from nestguard.ledger.database import Ledger
from nestguard.ledger.tasks import Task
from nestguard.policy.runs import RUN_ID

BOARD_VARIABLE = "NESTGUARD_BOARD"
# Anyone outside a run who gives no name.
OWNER = "owner"
_PROJECT_MARKS = ("nestguard.toml", ".git")


class Caller(NamedTuple):
    # Tells apart the runs of one label, which share a `name`.
    id: str
    name: str
    run: str | None = None
    # The ids of the runs above `run`.
    ancestor_ids: tuple[str, ...] = ()
    created: float = 0
    # Where its tree started.
    folder: str = "."


def identify(ledger: Ledger, name: str | None) -> Caller:
    # Importing the supervisor would add half to the time of a call from outside any run.
    if RUN_ID in os.environ or tasks.any_run_is_live(ledger):
        from nestguard import supervisor

        if above := supervisor.ancestors(ledger):
            run = above[-1]
            name = name or run.label
            return Caller(
                f"{name}/{run.id}", name, run.id, tuple(run.ancestor_ids), run.created, above[0].cwd
            )
    return Caller(name or OWNER, name or OWNER)


def may_take_over(ledger: Ledger, caller: Caller, task: Task) -> bool:
    """A claim is its holder's, but the owner and the runs above and below it may act on it."""
    if caller.id in (task.agent, OWNER) or task.agent == OWNER or task.run in caller.ancestor_ids:
        return True
    if task.run is None or caller.run in (None, task.run):
        return False
    from nestguard.ledger import runs

    return caller.run in runs.get(ledger, task.run).ancestor_ids


def project_of(folder: str) -> str:
    """The nearest folder with a configuration or a repository, else the folder itself."""
    start = folder = os.path.realpath(folder)
    while not any(os.path.exists(os.path.join(folder, mark)) for mark in _PROJECT_MARKS):
        if folder == "/":
            return start
        folder = os.path.dirname(folder)
    return folder
