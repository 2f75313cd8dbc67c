"""The board's storage: its tasks and notes. Triggers count dependencies and release claims."""

import json
import time
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

from nestguard.ledger.database import Ledger

# The recipient of a note that names none.
EVERYONE = ""


class TaskState(StrEnum):
    BLOCKED = "blocked"
    OPEN = "open"
    CLAIMED = "claimed"
    REVIEW = "review"
    DONE = "done"
    FAILED = "failed"


class Task(NamedTuple):
    id: str
    text: str
    state: TaskState
    # Who claimed it last, and in which run.
    agent: str | None
    run: str | None
    attempt: int
    max_attempts: int
    after: list[str]
    # The part of `after` that is not done.
    waits_for: list[str]


class Note(NamedTuple):
    seq: int
    at: float
    sender: str
    recipient: str
    task: str | None
    text: str


_NEEDS = """SELECT json_group_array(needed.id) FROM task_needs
    JOIN tasks AS needed ON needed.seq = needs WHERE task = tasks.seq"""
_STATE = "CASE WHEN state = 'open' AND waits THEN 'blocked' ELSE state END"
_SELECT = f"""SELECT id, text, {_STATE}, agent, run, attempt, max_attempts,
    ({_NEEDS}), ({_NEEDS} AND needed.state != 'done') FROM tasks"""
_SEQ = "SELECT seq FROM tasks WHERE board = ? AND id = ?"
_SELECT_NOTES = "SELECT seq, at, sender, recipient, task, text FROM task_notes"


def _select(ledger: Ledger, condition: str, *parameters: object) -> Iterator[Task]:
    for row in ledger.each(f"{_SELECT} WHERE {condition}", parameters):
        name, text, state, agent, run, attempt, limit, after, waits_for = row
        needs = ([], []) if after == "[]" else (json.loads(after), json.loads(waits_for))
        yield Task(name, text, TaskState(state), agent, run, attempt, limit, *needs)


def _only(found: Iterator[Task]) -> Task | None:
    """Reads to the end, so that no cursor stays open."""
    return next(iter(list(found)), None)


def find(ledger: Ledger, board: str, task: str) -> Task | None:
    return _only(_select(ledger, "board = ? AND id = ?", board, task))


def first_open(ledger: Ledger, board: str) -> Task | None:
    ready = "board = ? AND state = 'open' AND waits = 0 ORDER BY seq LIMIT 1"
    return _only(_select(ledger, ready, board))


def on_board(ledger: Ledger, board: str, state: TaskState | None) -> Iterator[Task]:
    """Oldest first."""
    condition = f"board = ? AND coalesce({_STATE} = ?, 1) ORDER BY seq"
    return _select(ledger, condition, board, state)


def counts(ledger: Ledger, board: str) -> dict[str, int]:
    sql = f"SELECT {_STATE}, count(*) FROM tasks WHERE board = ? GROUP BY 1"
    return {row[0]: row[1] for row in ledger.rows(sql, (board,))}


def any_held_by_a_run(ledger: Ledger) -> bool:
    return bool(ledger.value("SELECT 1 FROM tasks WHERE state = 'claimed' AND run NOTNULL LIMIT 1"))


def any_run_is_live(ledger: Ledger) -> bool:
    return bool(ledger.value("SELECT 1 FROM runs WHERE state != 'ended' LIMIT 1"))


def insert(ledger: Ledger, board: str, task: str, text: str, max_attempts: int) -> None:
    sql = "INSERT INTO tasks (board, id, text, max_attempts) VALUES (?, ?, ?, ?)"
    ledger.rows(sql, (board, task, text, max_attempts))


def add_dependency(ledger: Ledger, board: str, task: str, needed: str) -> None:
    sql = f"INSERT OR IGNORE INTO task_needs VALUES (({_SEQ}), ({_SEQ}))"
    ledger.rows(sql, (board, task, board, needed))


def depends_on(ledger: Ledger, board: str, task: str, needed: str) -> bool:
    """Also by way of other tasks."""
    sql = f"""WITH RECURSIVE later(seq) AS (
        {_SEQ} UNION SELECT task FROM later JOIN task_needs ON needs = later.seq
    ) SELECT 1 FROM later WHERE seq = ({_SEQ}) LIMIT 1"""
    return bool(ledger.value(sql, (board, needed, board, task)))


def update(ledger: Ledger, board: str, task: str, **values: object) -> None:
    changes = ", ".join(f"{name} = ?" for name in values)
    sql = f"UPDATE tasks SET {changes} WHERE board = ? AND id = ?"
    ledger.rows(sql, (*values.values(), board, task))


def add_note(
    ledger: Ledger, board: str, sender: str, recipient: str, task: str | None, text: str
) -> None:
    ledger.rows(
        "INSERT INTO task_notes VALUES (NULL, ?, ?, ?, ?, ?, ?)",
        (board, time.time(), sender, recipient, task, text),
    )


def notes_to(ledger: Ledger, board: str, names: Sequence[str], after: int) -> list[Note]:
    marks = ", ".join("?" * len(names))
    sql = f"{_SELECT_NOTES} WHERE board = ? AND recipient IN ({marks}) AND seq > ? ORDER BY seq"
    return [Note(*row) for row in ledger.rows(sql, (board, *names, after))]


def all_notes(ledger: Ledger, board: str, task: str | None) -> list[Note]:
    sql = f"{_SELECT_NOTES} WHERE board = :board AND (:task IS NULL OR task = :task) ORDER BY seq"
    return [Note(*row) for row in ledger.rows(sql, {"board": board, "task": task})]


def last_read(ledger: Ledger, board: str, name: str, agent: str, created: float) -> int:
    """A new run goes on where earlier runs of its name left off. Live namesakes read apart."""
    sql = "SELECT max(note) FROM task_readers WHERE board = ? AND name = ? AND "
    own = ledger.value(sql + "agent = ?", (board, name, agent))
    return int(own or ledger.value(sql + "at < ?", (board, name, created)) or 0)


def mark_read(ledger: Ledger, board: str, name: str, agent: str, note: int) -> None:
    sql = "INSERT OR REPLACE INTO task_readers VALUES (?, ?, ?, ?, ?)"
    ledger.rows(sql, (board, name, agent, note, time.time()))
