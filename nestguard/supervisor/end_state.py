"""The files that runs read and wrote, as they were when their tree ended."""

import glob
import os
from collections.abc import Iterator, Sequence
from typing import Any

from nestguard.config import paths
from nestguard.ledger import events, runs
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import Verdict
from nestguard.policy.runs import Run
from nestguard.supervisor.fingerprints import digest_of, snapshot_files
from nestguard.supervisor.git.earlier import in_removed_worktree

# A larger file is known by its size and time, so that a stop need not wait for it.
MAX_HASHED_BYTES = 16 * 2**20
# For a dead tree that is found late: a file this much newer than its logs was changed by others.
QUIET_SECONDS = 10
_MISSING = "missing"


def files_of(ledger: Ledger, run_id: str) -> tuple[set[str], set[str]]:
    """The paths that a branch has read, and those that it has written."""
    read: set[str] = set()
    written: set[str] = set()
    for event in events.of_branch(ledger, run_id, "files", "workspace_read"):
        if event.kind == "files":
            read.update(event.data["read"])
            written.update(event.data["written"])
        else:
            read.add(os.path.join(event.data["workspace"], event.data["name"]))
    pruned = {path for path in read | written if in_removed_worktree(ledger.home, path)}
    return read - pruned, written - pruned


def record(ledger: Ledger, run: Run, verdict: Verdict) -> None:
    """For the ends after which a run may be reused. A healthy tree pays nothing."""
    is_unfinished_tree = not (run.ancestor_ids or verdict.ok)
    if not (is_unfinished_tree or run.work.series or run.work.is_replayed):
        return
    branch = runs.branch(ledger, run.id)
    read, written = files_of(ledger, run.id)
    is_late = run.supervisor_pid != os.getpid()
    until = max(_log_times(ledger, branch), default=0) + QUIET_SECONDS if is_late else float("inf")
    state = {
        "read": {path: _fingerprint(path, until) for path in read},
        "removed": [path for path in written if not os.path.lexists(path)],
        "tampered": list(_tampered(branch)),
    }
    if any(state.values()):
        events.add(ledger, run.id, "end_state", **state)


def _log_times(ledger: Ledger, branch: Sequence[Run]) -> Iterator[float]:
    logs = (paths.log_file(ledger.home, run.id) for run in branch)
    return (os.path.getmtime(log) for log in logs if os.path.exists(log))


def _tampered(branch: Sequence[Run]) -> Iterator[str]:
    """The unfinished runs whose protected files differ from how they found them."""
    digests: dict[tuple[str, ...], str] = {}
    for run in branch:
        if run.work.protected and run.permissions and not run.is_ok:
            patterns = tuple(run.protect)
            if patterns not in digests:
                digests[patterns] = digest_of(snapshot_files(patterns))
            if digests[patterns] != run.work.protected:
                yield run.id


def _fingerprint(path: str, until: float = float("inf")) -> str:
    try:
        facts = os.stat(path)
    except OSError:
        return _MISSING
    if facts.st_mtime > until:
        return "changed"
    if facts.st_size > MAX_HASHED_BYTES:
        return f"{facts.st_size} {facts.st_mtime_ns}"
    return digest_of(snapshot_files([glob.escape(path)]))


class EndStates:
    """Reads each tree's once, since a map asks for every item."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._by_run: dict[str, dict[str, Any] | None] = {}

    def _around(self, run: Run) -> dict[str, Any]:
        for ident in (*run.ancestor_ids, run.id):
            if ident not in self._by_run:
                found = events.of_run(self._ledger, ident, "end_state")
                self._by_run[ident] = found[-1].data if found else None
            if state := self._by_run[ident]:
                return state
        return {"read": {}, "removed": [], "tampered": []}

    def change_since(self, run: Run) -> str | None:
        """What has happened to a file that a run's branch depends on, if anything."""
        state, (read, written) = self._around(run), files_of(self._ledger, run.id)
        for path in sorted(written - set(state["removed"])):
            if not os.path.lexists(path):
                return f"{path} is gone"
        changed = (path for path in sorted(read) if _fingerprint(path) != state["read"].get(path))
        return next((f"{path} has changed" for path in changed), None)

    def rewritten_input(self, run: Run, since: float) -> str | None:
        """A file that a run's branch read, and that was given other content after `since`."""
        before, (read, _) = self._around(run)["read"], files_of(self._ledger, run.id)
        recent = (path for path in read if os.path.exists(path) and os.path.getmtime(path) > since)
        return min(
            (path for path in recent if _fingerprint(path) != before.get(path)), default=None
        )

    def has_tampered(self, run: Run) -> bool:
        return run.id in self._around(run)["tampered"]
