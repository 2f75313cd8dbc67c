"""Which run a call comes from. The environment holds a handle; the ledger holds the policy."""

from __future__ import annotations

import contextvars
import os
from collections.abc import Sequence

from nestguard.claude import owner_hooks, sandbox
from nestguard.config import paths
from nestguard.ledger import runs
from nestguard.ledger.database import Ledger, LedgerError
from nestguard.policy import permissions
from nestguard.policy.outcomes import Cause, Refusal, UsageError
from nestguard.policy.runs import RUN_ID, Kind, Run

#: The `with tree()` block that this thread or task is in.
current_tree: contextvars.ContextVar[str | None] = contextvars.ContextVar("tree", default=None)


class AmbiguousParent(UsageError):
    """There is no one tree in which the refusal could be recorded."""

    def __init__(self, trees: Sequence[Run]) -> None:
        super().__init__(
            f"several trees are open ({', '.join(run.label for run in trees)}), so it is unclear "
            "which this call belongs to; start the thread with contextvars.copy_context().run, "
            f"or give the subprocess {RUN_ID}=tree.run_id"
        )


def innermost(trees: Sequence[Run]) -> Run:
    """Of trees that are open at once, oldest first."""
    if not all(trees[-1].within(run.id) for run in trees):
        raise AmbiguousParent(trees)
    return trees[-1]


def enclosing_run(
    ledger: Ledger, named: str | None = None, *, beside_trees: bool = False
) -> Run | None:
    """The live run that this call belongs to, or None at a root.

    `named` is a parent in this same process. With `beside_trees`, its other trees do not count.
    """
    own_pid = os.getpid()
    block = runs.find(ledger, named or current_tree.get() or "")
    # A fork inherits the block of its birth, and may be given work in later ones.
    if block and block.supervisor_pid == own_pid:
        if not block.is_active:
            raise Refusal(Cause.ORPHANED, "the tree has ended; start runs inside it")
        return block
    handle = os.environ.get(RUN_ID)
    # A run that is not admitted yet has processes too: those of its `when`.
    live = {r.id: r for r in runs.live(ledger) if r.is_active or r.pid or r.id == handle}
    if beside_trees:
        live = {i: run for i, run in live.items() if (run.kind, run.pid) != (Kind.GROUP, own_pid)}
    handled = live.get(handle or "")
    # Variables can be dropped or reset, so ancestry decides whenever another run could be meant.
    if any(run.pid and not (handled and handled.within(run.id)) for run in live.values()):
        from nestguard.supervisor.process.tree import runs_around  # psutil is slow to load

        around = runs_around(live)
        if around and not (handled and any(handled.within(run.id) for run in around)):
            of_block = [run for run in around if block and run.within(block.id)]
            return innermost(of_block or around)
    if handle and handled is None:
        if os.path.isdir(paths.run_folder(ledger.home, handle)) and not runs.find(ledger, handle):
            problem = f"the one that holds the calling run is hidden or replaced ({sandbox.HINT})"
            raise LedgerError(ledger.path, problem)
        raise Refusal(
            Cause.ORPHANED,
            f"{RUN_ID} names no live run in {ledger.path}; do not retry "
            "(outside any tree, unset it)",
        )
    return handled


def calling_model(above: Sequence[Run]) -> Run | None:
    """The nearest `claude` among a call's ancestors. An `exec` in between changes nothing."""
    for run in reversed(above):
        if run.kind is Kind.CLAUDE or (run.permissions and run.permissions.serves_model):
            return run
    return None


def is_from_hook(above: Sequence[Run]) -> bool:
    """Whether one of the owner's hooks in the parent's `claude` makes this call."""
    if not (above and owner_hooks.is_marked(os.environ.get, above[-1].id)):
        return False
    from nestguard.supervisor.process import origin  # psutil is slow to load

    return origin.is_from_hook(os.getpid(), above[-1], os.environ.get)


def ancestors(ledger: Ledger, named: str | None = None, *, beside_trees: bool = False) -> list[Run]:
    """The runs above a call, root first."""
    parent = enclosing_run(ledger, named, beside_trees=beside_trees)
    return runs.lineage(ledger, parent) if parent else []


def require_access(above: Sequence[Run], path: str, tool: str, what: str) -> None:
    """nestguard must not Read or Write for a model what its own tools could not."""
    if (model := calling_model(above)) and model.permissions:
        permissions.require_file(model.permissions, model.cwd, path, tool, what)


def require_readable(path: str, what: str) -> None:
    """For a file that a command reads for whoever calls it. "-" is stdin."""
    if path != "-":
        with Ledger() as ledger:
            require_access(ancestors(ledger), os.path.realpath(path), "Read", what)


def require_owner(ledger: Ledger, what: str) -> None:
    """For commands that would lift a guard."""
    if enclosing_run(ledger) is not None:
        raise Refusal(Cause.TOOLS, f"only the owner may use {what}, not a run; do not retry")
