"""The notes that teammates leave on a board, and how far each has read."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import NamedTuple

from nestguard.ledger.database import Ledger

EVERYONE = ""
_SELECT = "SELECT seq, at, sender, recipient, task, text FROM task_notes"


class Note(NamedTuple):
    seq: int
    at: float
    sender: str
    recipient: str
    task: str | None
    text: str


def add(
    ledger: Ledger, board: str, sender: str, recipient: str, task: str | None, text: str
) -> None:
    ledger.rows(
        "INSERT INTO task_notes VALUES (NULL, ?, ?, ?, ?, ?, ?)",
        (board, time.time(), sender, recipient, task, text),
    )


def addressed_to(ledger: Ledger, board: str, names: Sequence[str], after: int) -> list[Note]:
    marks = ", ".join("?" * len(names))
    sql = f"{_SELECT} WHERE board = ? AND recipient IN ({marks}) AND seq > ? ORDER BY seq"
    return [Note(*row) for row in ledger.rows(sql, (board, *names, after))]


def history(ledger: Ledger, board: str, task: str | None) -> list[Note]:
    sql = f"{_SELECT} WHERE board = :board AND (:task IS NULL OR task = :task) ORDER BY seq"
    return [Note(*row) for row in ledger.rows(sql, {"board": board, "task": task})]


def last_read(ledger: Ledger, board: str, name: str, agent: str, born: float) -> int:
    """A new run goes on where earlier runs of its name left off. Live namesakes read apart."""
    sql = "SELECT max(note) FROM task_readers WHERE board = ? AND name = ? AND "
    own = ledger.value(sql + "agent = ?", (board, name, agent))
    return int(own or ledger.value(sql + "at < ?", (board, name, born)) or 0)


def mark_read(ledger: Ledger, board: str, name: str, agent: str, note: int) -> None:
    sql = "INSERT OR REPLACE INTO task_readers VALUES (?, ?, ?, ?, ?)"
    ledger.rows(sql, (board, name, agent, note, time.time()))
