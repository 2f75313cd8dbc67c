"""A run as the ledger knows it, and what its children's ends mean for it."""

import glob
import re
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

from nestguard.policy.outcomes import MAX_REASON_CHARS, Cause, Outcome, Verdict, one_line

# The variable that tells a process which run it belongs to.
RUN_ID = "NESTGUARD_RUN_ID"
UNNAMED = "unnamed"
# The label of a plain `claude` call.
ADOPTED = "claude"
# Running tests writes these beside them.
BY_PRODUCTS = {"__pycache__", ".pytest_cache", ".DS_Store"}


class Kind(StrEnum):
    CLAUDE = "claude"
    EXEC = "exec"
    # Has no process of its own: a map, or a script's `with tree():`.
    GROUP = "group"


class State(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    # Closed to new children. Its processes have been told to end, and may not have yet.
    STOPPING = "stopping"
    ENDED = "ended"


TRANSITIONS = {
    State.WAITING: {State.RUNNING, State.STOPPING, State.ENDED},
    State.RUNNING: {State.STOPPING, State.ENDED},
    State.STOPPING: {State.ENDED},
    State.ENDED: set(),
}


class Action(StrEnum):
    """What a continuation does with an earlier run."""

    NONE = ""
    KEEP = "kept"
    CHECK = "checked again"
    RESUME = "resumed"
    RESTART = "restarted"
    # For a script or a map, whose calls are then matched one by one.
    RERUN = "run again"
    REFUSE = "refused"


class Permissions(NamedTuple):
    """Paths in these rules are absolute, so that they mean the same in every folder."""

    # None: no ceiling, as under a root `exec` that was given none.
    tools: list[str] | None
    ceiling: list[str] | None
    deny: list[str]
    protect: list[str]
    # Read rules for all that its descendants may read. None: reads are not narrowed.
    reads: list[str] | None = None
    # For the group of `nestguard mcp`, whose caller is a model that nestguard did not start.
    serves_model: bool = False
    # The hosts that its sandbox lets it reach. None: it has no sandbox.
    domains: list[str] | None = None
    # What the sandbox lets it write besides its folder.
    writable: Sequence[str] = ()


class Work(NamedTuple):
    """What a run was asked to do. The texts are digests, since their sources may hold secrets."""

    # The whole prompt or command. Empty for a call that was refused before it had a plan.
    content: str = ""
    checks: Sequence[str] = ()
    # The protected files, as they were at its start.
    protected: str = ""
    # Whether the caller gave its task.
    is_named: bool = False
    # For a `with tree()` block.
    is_block: bool = False
    # With `--worktree` but no `--merge`, it never reaches its caller's folder.
    stays_apart: bool = False
    # Whether a continuation made the call, for a parent that has yet to go on.
    is_replayed: bool = False
    # For a map: its items' names and its phase. Whether it, or a block, was asked to resume.
    series: str = ""
    resumes: bool = False
    # All that is known of a refused call: its prompt argument, if any, and maybe its folder.
    asked: str = ""
    has_folder: bool = False
    # Its prompts come one by one, and cannot be sent again.
    has_open_stdin: bool = False
    # A map's item. Its task has it too, but as a file name.
    item: str = ""


class Worktree(NamedTuple):
    """The git worktree of a run with `--worktree`, and the checkout that it comes from."""

    top: str
    branch: str
    common_dir: str
    callers_folder: str
    callers_top: str
    callers_git_dir: str
    # The branch for `--merge`; else empty.
    target: str
    # Set once it is made. The run's status file, named from the top, is never committed.
    git_dir: str = ""
    base: str = ""
    status_file: str = ""
    # Set once the run's work is committed.
    tip: str = ""
    is_merged: bool = False
    # More work in it would not make it fit for merging, so a continuation gets a new one.
    is_outdated: bool = False

    @property
    def folder(self) -> str:
        """The caller's folder, in the worktree."""
        return self.top + self.callers_folder.removeprefix(self.callers_top)

    @property
    def whereabouts(self) -> str:
        """Where its work is. Empty if there is none."""
        if self.is_merged:
            return f"its work was merged into {self.target}"
        if self.tip == self.base:
            return ""
        if not self.tip:
            return f"its work is in {self.top}, on the branch {self.branch}"
        return f"its work is on the branch {self.branch}"

    def named_in(self, verdict: Verdict) -> Verdict:
        if verdict.ok or not (where := self.whereabouts):
            return verdict
        reason = one_line(verdict.reason, max(100, MAX_REASON_CHARS - len(where) - 2))
        return verdict._replace(reason=f"{reason}; {where}")


class Run(NamedTuple):
    """A row of the ledger. Amounts are micro-dollars, and times are seconds since the epoch."""

    id: str
    kind: Kind
    label: str
    level: int
    created: float
    cwd: str
    # Root first.
    ancestor_ids: tuple[str, ...] = ()
    task: str = ""
    attempt: int = 1
    # 0: no limit was asked for.
    max_attempts: int = 0
    state: State = State.WAITING
    started: float | None = None
    ended: float | None = None
    stop: Verdict | None = None
    verdict: Verdict | None = None
    optional: bool = False
    exclusive: bool = False
    work: Work = Work()
    # Why its failure no longer counts.
    resolution: str = ""
    worktree: Worktree | None = None
    # The id of the earlier run whose work it takes over.
    continues: str = ""
    action: Action = Action.NONE

    # What it hands down. The next four bound its whole branch, where set.
    settings: str = ""
    permissions: Permissions | None = None
    max_depth: int = 0
    deadline: float = 0
    budget: int | None = None
    max_parallel: int | None = None
    max_runs: int | None = None

    cap: int = 0
    spent: int = 0
    # False where `spent` may be short.
    exact: bool = True
    subtree_spent: int = 0
    # Reservations that were never settled, which nobody gets back.
    subtree_lost: int = 0
    subtree_exact: bool = True
    subtree_runs: int = 0

    supervisor_pid: int = 0
    pid: int | None = None
    pid_started: float | None = None
    status_file: str = ""
    vault: str = ""
    login: str = ""
    billing: str = ""
    claude_version: str = ""
    session_id: str = ""

    @property
    def key(self) -> str:
        return f"{self.label}@L{self.level}"

    @property
    def subject(self) -> str:
        """What tells namesakes apart: a given task or a map's item, but not a prompt's digest."""
        if self.work.item:
            return self.work.item
        label = f"(?:{re.escape(self.label)}|{re.escape(self.label[:60])})"
        made_up = re.fullmatch(rf"{label}(?:(?:-(.+))?-(?:[0-9a-f]{{8}}){{1,2}})?", self.task)
        return made_up[1] or "" if made_up else self.task

    @property
    def title(self) -> str:
        return f"{self.key} ({self.subject})" if self.subject else self.key

    @property
    def callers_folder(self) -> str:
        """Where it would have worked without `--worktree`."""
        return self.worktree.callers_folder if self.worktree else self.cwd

    @property
    def protect(self) -> list[str]:
        """The patterns of its protected files. Only for a run that had a plan."""
        assert self.permissions is not None
        return self.permissions.protect

    @property
    def parent(self) -> str | None:
        return self.ancestor_ids[-1] if self.ancestor_ids else None

    @property
    def tree(self) -> str:
        return self.ancestor_ids[0] if self.ancestor_ids else self.id

    @property
    def is_active(self) -> bool:
        """Admitted, and not yet ended."""
        return self.started is not None and self.state is not State.ENDED

    @property
    def is_ok(self) -> bool:
        """Ended, and OK."""
        return self.verdict is not None and self.verdict.ok

    @property
    def is_skipped(self) -> bool:
        return self.verdict is not None and self.verdict.cause is Cause.SKIPPED

    def within(self, branch: str) -> bool:
        return self.id == branch or branch in self.ancestor_ids


def resolvers(latest_first: Sequence[Run]) -> Iterator[tuple[Run, Run | None]]:
    """Each failed child that still counts, with the sibling whose success resolves it, if any."""
    resumed = _resumed_tasks(latest_first)
    # By task and by content, since there can be very many. All of them stand under "".
    successes: dict[str, list[Run]] = {}
    for child in latest_first:
        if child.verdict is None:
            continue
        task, content = resumed.get(child.id, child.task), child.work.content
        if child.verdict.ok or (child.resolution and child.started):
            for key in {"", task, child.task, content}:
                successes.setdefault(key, []).append(child)
        elif not (is_notice(child) or child.resolution):
            candidates = (*successes.get(task, ()), *successes.get(content, ()))
            same = (
                each
                for each in candidates
                if task in (each.task, resumed.get(each.id)) or _is_same_work(child, each)
            )
            yield child, next((each for each in same if _makes_up_for(child, each)), None)


def unresolved(latest_first: Sequence[Run]) -> Iterator[tuple[Run, Verdict]]:
    """The ended children whose failure stands, each with what it makes of the parent."""
    return ((child, inherited(child)) for child, by in resolvers(latest_first) if by is None)


def _resumed_tasks(latest_first: Sequence[Run]) -> dict[str, str]:
    """By run id: a map that is resumed with a new prompt continues the latest over its items."""
    tasks: dict[str, str] = {}
    first_task: dict[str, str] = {}
    latest: dict[tuple[str, ...], str] = {}
    for run in reversed(latest_first):
        if run.work.series:
            series = (run.label, run.cwd, run.work.series)
            continues = run.work.resumes and not run.work.is_named and series in latest
            task = first_task.setdefault(run.task, latest[series] if continues else run.task)
            tasks[run.id] = latest[series] = task
    return tasks


def _is_same_work(failure: Run, success: Run) -> bool:
    """For two runs whose tasks differ."""
    old, new = failure.work, success.work
    if old.is_named and new.is_named:
        return False
    if old.content:
        return (failure.label, failure.callers_folder, old.content) == (
            success.label,
            success.callers_folder,
            new.content,
        )
    # A corrected call has to agree with all that is known of the refused one.
    return (
        failure.started is None
        and failure.label in (UNNAMED, success.label)
        and (failure.cwd == success.callers_folder or not old.has_folder)
        and old.asked in ("", new.asked)
    )


def _makes_up_for(failure: Run, success: Run) -> bool:
    """Whether a success at the same work came afterwards, and protected as much."""
    assert failure.verdict is not None
    # `exec --task T -- true` has done nothing of what a model was asked.
    if _is_script(success) and not _is_script(failure):
        return False
    if failure.started is None and not failure.work.content:
        return True
    if success.work.stays_apart and not failure.work.stays_apart:
        return False
    is_tampered = failure.verdict.cause is Cause.PROTECT and not failure.worktree
    if is_tampered and failure.work.protected != success.work.protected:
        return False  # It started from the files that were tampered with.
    return (success.started or 0) >= (failure.ended or 0) and _protected(failure) <= _protected(
        success
    )


def _is_script(run: Run) -> bool:
    return run.kind is Kind.EXEC or run.work.is_block


def _protected(run: Run) -> set[str]:
    patterns = run.permissions.protect if run.permissions else []
    if not run.worktree:
        return set(patterns)
    own, callers = glob.escape(run.worktree.top), glob.escape(run.worktree.callers_top)
    return {pattern.replace(own, callers, 1) for pattern in patterns}


def is_notice(child: Run) -> bool:
    """Whether this child's bad end is only to be mentioned."""
    return child.optional or (child.verdict is not None and child.verdict.cause is Cause.DEPTH)


def passed_through(ending: Verdict, last_child: Run | None) -> Verdict:
    """A command that hands on the code of a partial or refused child has not failed itself."""
    verdict = last_child and last_child.verdict
    if not (
        last_child and verdict and ending.cause is Cause.COMMAND and verdict.code == ending.code
    ):
        return ending
    passed = inherited(last_child)._replace(code=ending.code)
    return passed._replace(cause=Cause.DEPTH) if verdict.cause is Cause.DEPTH else passed


def inherited(child: Run) -> Verdict:
    """What a child that is not OK makes of its parent."""
    verdict = child.verdict
    assert verdict is not None
    outcome = Outcome.FAILED if verdict.outcome is Outcome.FAILED else Outcome.PARTIAL
    reason = f"refused: {verdict.reason}" if verdict.outcome is Outcome.REFUSED else verdict.reason
    return Verdict.of(outcome, Cause.CHILD, reason)._replace(
        below=verdict.chain(child.key),
        origin=verdict.origin or child.id,
        output=verdict.output,
        by_owner=verdict.by_owner,
    )
