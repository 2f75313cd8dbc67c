"""The task board: tasks that agents claim and move, and the notes that they leave each other."""

import contextlib
import functools
import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from typing import Any, NamedTuple, Self

from nestguard.ledger import events, tasks
from nestguard.ledger.database import Ledger
from nestguard.ledger.tasks import EVERYONE, Note, Task, TaskState
from nestguard.policy.argument_types import checked
from nestguard.policy.outcomes import UsageError, one_line
from nestguard.policy.runs import RUN_ID

DEFAULT_ATTEMPTS = 3
MAX_NAME_CHARS = 200
MAX_BOARD_CHARS = 4096
MAX_TEXT_CHARS = 10_000
MAX_ATTEMPTS = 1000
BOARD_VARIABLE = "NESTGUARD_BOARD"
# Anyone outside a run who gives no name.
OWNER = "owner"
_PROJECT_MARKS = ("nestguard.toml", ".git")


class MoveResult(StrEnum):
    MOVED = "moved"
    ALREADY = "already"
    CONFLICT = "conflict"
    NO_SUCH_TASK = "no_such_task"


class Move(NamedTuple):
    """True if the task is now in the state that was asked for."""

    result: MoveResult
    message: str

    def __bool__(self) -> bool:
        return self.result in (MoveResult.MOVED, MoveResult.ALREADY)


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


class Board:
    """One board in the ledger. Threads may share it; each process opens its own."""

    def __init__(self, name: str | None = None, *, agent: str | None = None) -> None:
        """By default the project's board, used in the name of the current run."""
        self._agent = None if agent is None else _checked_name(agent, "an agent's name")
        if name is None:
            name = os.environ.get(BOARD_VARIABLE) or None
        with contextlib.ExitStack() as opening:
            self._ledger = opening.enter_context(Ledger())
            # For a named board too, so that what this imports is not loaded under the lock.
            caller = self._caller()
            if name is None:
                project = _project_of(caller.folder)
                self.name = project.encode(errors="backslashreplace").decode()
            else:
                self.name = _checked_name(name, "a board's name", MAX_BOARD_CHARS)
            self.close = opening.pop_all().close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __contains__(self, task: str) -> bool:
        is_name = checked("task", task, str).isprintable()
        return is_name and tasks.find(self._ledger, self.name, task) is not None

    def add(
        self,
        task: str | Iterable[str],
        text: str = "",
        *,
        after: str | Iterable[str] = (),
        max_attempts: int = DEFAULT_ATTEMPTS,
    ) -> int:
        """Add a task, or many: all or none. Returns how many were new.

        A task that exists keeps its state, and only gains the dependencies in `after`.
        """
        each = ((name, text) for name in _names(task))
        return self.add_each(each, after=after, max_attempts=max_attempts)

    def add_each(
        self,
        given: Iterable[tuple[str, str]],
        *,
        after: str | Iterable[str] = (),
        max_attempts: int = DEFAULT_ATTEMPTS,
    ) -> int:
        """Like `add`, for pairs of an id and a text."""
        checked_text = functools.cache(_checked_text)
        pairs = [(_checked_name(name), checked_text(text)) for name, text in given]
        needs, limit = _names(after), _checked_attempts(max_attempts)
        new = 0
        with self._acting() as caller:
            for name, text in pairs:
                known = tasks.find(self._ledger, self.name, name)
                if known is None:
                    tasks.insert(self._ledger, self.name, name, text, limit)
                    new += 1
                elif text and text != known.text:
                    raise UsageError(f"{name} exists with a different text; choose another id")
                for needed in needs:
                    self._add_dependency(name, known, needed)
            if new:
                events.add(self._ledger, caller.run, "tasks_added", board=self.name, count=new)
        return new

    def claim(self, task: str | None = None) -> Task | None:
        """Take this task, or the oldest open one. None if there is none, or it is not open."""
        name = None if task is None else _checked_name(task)
        claimed = self._claim(name, last_try=False)
        if claimed is None:
            self._release_dead()
        return claimed or self._claim(name, last_try=True)

    def move(self, task: str, from_state: str, to_state: str) -> Move:
        """One atomic step, taken only if the task is in `from_state`."""
        name, old, new = _checked_name(task), _checked_state(from_state), _checked_state(to_state)
        if new is TaskState.BLOCKED:
            raise UsageError("only a dependency blocks a task; use `task add ID --after OTHER`")
        with self._acting() as caller:
            found = tasks.find(self._ledger, self.name, name)
            if found is None:
                return Move(MoveResult.NO_SUCH_TASK, self._missing(name))
            if why := self._conflict(caller, found, old, new):
                self._record(caller, "task_conflict", found, expected=old, wanted=new)
                return Move(MoveResult.CONFLICT, f"{name} {why}")
            if found.state is new:
                self._record(caller, "task_unchanged", found, wanted=new)
                return Move(MoveResult.ALREADY, f"{name} is already {new}")
            self._change(caller, found, new)
        return Move(MoveResult.MOVED, f"moved {name} from {old} to {new}")

    def get(self, task: str) -> Task:
        name = _checked_name(task)
        if (found := tasks.find(self._ledger, self.name, name)) is None:
            raise UsageError(self._missing(name))
        return found

    def note(self, text: str, *, task: str | None = None, to: str | None = None) -> None:
        """Leave a message for everyone, or `to` a label, a run's id or an agent's name."""
        if not checked("text", text, str).strip():
            raise UsageError("the note is empty; give its text")
        recipient = EVERYONE if to is None else _checked_name(to, "--to")
        text, about = _checked_text(text), None if task is None else self.get(task).id
        with self._acting() as caller:
            tasks.add_note(self._ledger, self.name, caller.id, recipient, about, text)

    def inbox(self) -> Sequence[Note]:
        """The notes for the caller that it has not had yet."""
        with self._acting() as caller:
            reader = (self._ledger, self.name, caller.name, caller.id)
            names = (EVERYONE, caller.name, caller.id, caller.run or caller.id)
            after = tasks.last_read(*reader, caller.created)
            if unread := tasks.notes_to(self._ledger, self.name, names, after):
                tasks.mark_read(*reader, unread[-1].seq)
        # Nameless callers may be different people, so they get each other's notes.
        own = (caller.id, EVERYONE)
        return [n for n in unread if caller.id == OWNER or (n.sender, n.recipient) != own]

    def notes(self, task: str | None = None) -> Sequence[Note]:
        """Every note on the board or on one task, read or not."""
        return tasks.all_notes(self._ledger, self.name, None if task is None else self.get(task).id)

    def counts(self) -> dict[str, int]:
        """How many tasks are in each state."""
        return tasks.counts(self._ledger, self.name)

    def list(self, state: str | None = None) -> Sequence[Task]:
        """Oldest first."""
        wanted = None if state is None else _checked_state(state)
        self._release_dead()
        return [*tasks.on_board(self._ledger, self.name, wanted)]

    def _caller(self) -> Caller:
        # Importing the supervisor would add half to the time of a call from outside any run.
        if RUN_ID in os.environ or tasks.any_run_is_live(self._ledger):
            from nestguard import supervisor

            if above := supervisor.ancestors(self._ledger):
                run = above[-1]
                name, folder = self._agent or run.label, above[0].cwd
                ident = f"{name}/{run.id}"
                return Caller(ident, name, run.id, run.ancestor_ids, run.created, folder)
        return Caller(self._agent or OWNER, self._agent or OWNER)

    @contextlib.contextmanager
    def _acting(self) -> Iterator[Caller]:
        # Identified under the lock, so that a run cannot end first and keep a claim for ever.
        with self._ledger.write():
            yield self._caller()

    def _release_dead(self) -> None:
        """Ending a run releases its claims, but one that died with the machine has not ended."""
        if tasks.any_held_by_a_run(self._ledger):
            from nestguard import supervisor

            supervisor.recover_dead(self._ledger)

    def _add_dependency(self, name: str, known: Task | None, needed: str) -> None:
        if known and needed in known.after:
            return
        self.get(needed)
        if name == needed or (known and tasks.depends_on(self._ledger, self.name, needed, name)):
            raise UsageError(f"{name} cannot wait for {needed}: that would be a cycle")
        if known and known.state not in (TaskState.OPEN, TaskState.BLOCKED):
            raise UsageError(f"{name} is {known.state}, so it cannot wait; move it to open first")
        tasks.add_dependency(self._ledger, self.name, name, needed)

    def _claim(self, name: str | None, *, last_try: bool) -> Task | None:
        with self._acting() as caller:
            found = self.get(name) if name else tasks.first_open(self._ledger, self.name)
            if found and found.state is TaskState.OPEN:
                self._change(caller, found, TaskState.CLAIMED)
                return self.get(found.id)
            if found and last_try:
                self._record(caller, "task_conflict", found, expected="open", wanted="claimed")
        return None

    def _conflict(self, caller: Caller, task: Task, old: TaskState, new: TaskState) -> str | None:
        is_held = task.state is TaskState.CLAIMED
        if is_held and not _may_take_over(self._ledger, caller, task):
            return f"is {standing(task)}, not by {caller.id}; leave it"
        if task.state is new:
            return None
        if task.state is not old:
            return f"is {standing(task)}, not {old}"
        if task.state is TaskState.BLOCKED and new is not TaskState.FAILED:
            return f"is {standing(task)}; finish those first"
        starts_again = new in (TaskState.OPEN, TaskState.CLAIMED)
        if caller.run and starts_again and task.attempt >= task.max_attempts:
            return "has no attempt left, and only the owner can open it again; do not retry"
        return None

    def _change(self, caller: Caller, task: Task, state: TaskState) -> None:
        attempt = task.attempt
        if state in (TaskState.OPEN, TaskState.CLAIMED) and attempt >= task.max_attempts:
            attempt = 0  # Only the owner gets this far.
        if state is TaskState.CLAIMED:
            holder = {"agent": caller.id, "run": caller.run, "attempt": attempt + 1}
            tasks.update(self._ledger, self.name, task.id, state=state, **holder)
            self._record(caller, "task_claimed", task, attempt=attempt + 1)
        else:
            tasks.update(self._ledger, self.name, task.id, state=state, attempt=attempt)
            self._record(caller, "task_moved", task, state=state)

    def _record(self, caller: Caller, kind: str, task: Task, **facts: object) -> None:
        about = {"board": self.name, "task": task.id, "agent": caller.id, "found": task.state}
        events.add(self._ledger, caller.run, kind, **about, **facts)

    def _missing(self, name: str) -> str:
        return f"no such task: {name} is not on the board {self.name}; see `nestguard task list`"


def standing(task: Task) -> str:
    """A task's state, with who or what keeps it there."""
    if task.state is TaskState.BLOCKED:
        more = " and more" if len(task.waits_for) > 5 else ""
        return f"blocked by {', '.join(task.waits_for[:5])}{more}"
    return f"claimed by {task.agent}" if task.state is TaskState.CLAIMED else task.state


def _may_take_over(ledger: Ledger, caller: Caller, task: Task) -> bool:
    """A claim is its holder's, but the owner and the runs above and below it may act on it."""
    if caller.id in (task.agent, OWNER) or task.agent == OWNER or task.run in caller.ancestor_ids:
        return True
    if task.run is None or caller.run in (None, task.run):
        return False
    from nestguard.ledger import runs

    return caller.run in runs.get(ledger, task.run).ancestor_ids


def _project_of(folder: str) -> str:
    """The nearest folder with a configuration or a repository, else the folder itself."""
    start = folder = os.path.realpath(folder)
    while not any(os.path.exists(os.path.join(folder, mark)) for mark in _PROJECT_MARKS):
        if folder == "/":
            return start
        folder = os.path.dirname(folder)
    return folder


def _names(given: str | Iterable[str]) -> list[str]:
    checked("a task", given, str | Iterable[Any])
    return [_checked_name(name) for name in ([given] if isinstance(given, str) else given)]


def _checked_name(given: str, what: str = "a task's id", limit: int = MAX_NAME_CHARS) -> str:
    checked(what, given, str | int | os.PathLike)
    # macOS hands over file names decomposed; one task must not become two.
    name = unicodedata.normalize("NFC", str(given)).strip()
    if not (0 < len(name) <= limit and name.replace("\u3000", " ").isprintable()):
        raise UsageError(
            f"{what} takes 1 to {limit} printable characters, not {one_line(name, 40)!r}"
        )
    return name


def _checked_text(given: str) -> str:
    """Without the secrets that the caller's environment holds."""
    if len(checked("text", given, str)) > MAX_TEXT_CHARS:
        raise UsageError(
            f"a text has at most {MAX_TEXT_CHARS:,} characters; save it in a file and give the path"
        )
    if not given:
        return given
    from nestguard.supervisor import Mask

    mask = Mask()
    mask.add_variables(os.environ)
    return mask.text(given).encode(errors="replace").decode()


def _checked_state(given: str) -> TaskState:
    try:
        return TaskState(checked("a state", given, str).strip().lower())
    except ValueError:
        known = ", ".join(TaskState)
        raise UsageError(f"{one_line(given, 40)!r} is not a state; use one of {known}") from None


def _checked_attempts(given: int) -> int:
    if not (isinstance(given, int) and 1 <= given <= MAX_ATTEMPTS):
        raise UsageError(f"--max-attempts takes a whole number from 1 to {MAX_ATTEMPTS:,}")
    return given
