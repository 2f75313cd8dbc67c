"""Storing and finding runs."""

from __future__ import annotations

import functools
import json
import re
import sqlite3
import unicodedata
from collections.abc import Callable
from typing import Any

from nestguard.config.settings import Settings
from nestguard.ledger import events
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import Cause, Outcome, UsageError, Verdict
from nestguard.policy.runs import TRANSITIONS, Action, Kind, Permissions, Run, State, Work, Worktree
from nestguard.policy.units import digest


def decode_verdict(text: str) -> Verdict:
    stored = Verdict(**json.loads(text))
    return stored._replace(
        outcome=Outcome(stored.outcome),
        cause=Cause(stored.cause),
        below=tuple(stored.below),
        missing_rules=tuple(stored.missing_rules),
    )


# Siblings have the same ancestors and permissions, and a wide tree reads its live runs very often.
_cached = functools.lru_cache(64)
_DECODERS: dict[str, Callable[[Any], Any]] = {
    "ancestor_ids": _cached(lambda text: tuple(json.loads(text))),
    "permissions": _cached(lambda text: Permissions(**json.loads(text))),
    "work": _cached(lambda text: Work(**json.loads(text))),
    "worktree": lambda text: Worktree(**json.loads(text)),
    "stop": decode_verdict,
    "verdict": decode_verdict,
    "kind": Kind,
    "action": Action,
    "state": State,
    **dict.fromkeys(("optional", "exclusive", "exact", "subtree_exact"), bool),
}


def decode(row: sqlite3.Row) -> Run:
    values = dict(zip(row.keys(), row, strict=True))
    for name, decoder in _DECODERS.items():
        if values[name] is not None:
            values[name] = decoder(values[name])
    return Run._make(map(values.__getitem__, Run._fields))


def encode(value: object) -> object:
    if isinstance(value, Verdict | Permissions | Work | Worktree):
        return json.dumps(value._asdict())
    return json.dumps(value) if isinstance(value, tuple) else value


def _columns(values: dict[str, Any]) -> dict[str, Any]:
    columns = {name: encode(value) for name, value in values.items()}
    if values.get("verdict"):
        columns["outcome"] = values["verdict"].outcome
    return columns


def insert(ledger: Ledger, run: Run) -> None:
    columns = {**_columns(run._asdict()), "tree": run.tree, "parent": run.parent}
    with ledger.write():
        ledger.rows(
            f"INSERT INTO runs ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})",
            list(columns.values()),
        )
        events.add(ledger, run.id, "created")


def update(ledger: Ledger, run: Run, **values: Any) -> Run:
    """Change these columns. Returns the run with them changed."""
    columns = _columns(values)
    with ledger.write():
        ledger.rows(
            f"UPDATE runs SET {', '.join(f'{name} = ?' for name in columns)} WHERE id = ?",
            [*columns.values(), run.id],
        )
    return run._replace(**values)


def move(ledger: Ledger, run: Run, state: State, note: dict[str, Any], **values: Any) -> Run:
    """Change a run's state, together with the event that says so."""
    assert state in TRANSITIONS[run.state], f"{run.id} cannot go from {run.state} to {state}"
    with ledger.write():
        moved = update(ledger, run, state=state, **values)
        events.add(ledger, run.id, state, **note)
    return moved


def update_upwards(ledger: Ledger, run: Run, assignments: str, *parameters: object) -> None:
    """Keep the `subtree_` columns right, on the run and on all above it."""
    ledger.rows(
        f"UPDATE runs SET {assignments} WHERE id IN (SELECT value FROM json_each(?))",
        (*parameters, json.dumps([*run.ancestor_ids, run.id])),
    )


def select(ledger: Ledger, condition: str, *parameters: object) -> list[Run]:
    return [decode(row) for row in ledger.rows(f"SELECT * FROM runs WHERE {condition}", parameters)]


def find(ledger: Ledger, run_id: str) -> Run | None:
    return next(iter(select(ledger, "id = ?", run_id)), None)


def get(ledger: Ledger, run_id: str) -> Run:
    run = find(ledger, run_id)
    assert run is not None, f"run {run_id} has left the ledger"
    return run


def named(ledger: Ledger, name: str | None) -> Run:
    """The latest of a label or `label@Ln`, or by the start of its id; else the latest root."""
    if name is None:
        found = select(ledger, "+parent IS NULL ORDER BY seq DESC LIMIT 1")
    elif key := re.fullmatch(r"(.+)@L([0-9]{1,9})", unicodedata.normalize("NFC", name)):
        condition = "label = ? AND +level = ? ORDER BY seq DESC LIMIT 1"
        found = select(ledger, condition, key[1], int(key[2]))
    else:
        label = unicodedata.normalize("NFC", name)
        found = select(ledger, "label = ? ORDER BY seq DESC LIMIT 1", label) or select(
            ledger, "id >= ? AND id < ? || 'g' LIMIT 2", name.lower(), name.lower()
        )
    if len(found) > 1:
        raise UsageError(f"several runs' ids start with {name!r}; give more of the id")
    if not found:
        known = "no run is on the ledger yet" if name is None else f"no run is named {name!r}"
        raise UsageError(f"{known}; `nestguard runs` lists them")
    return found[0]


def lineage(ledger: Ledger, run: Run) -> list[Run]:
    """A run's ancestors, root first, and then the run."""
    return [*(get(ledger, ident) for ident in run.ancestor_ids), run]


def live(ledger: Ledger) -> list[Run]:
    """The runs that wait or run, oldest first."""
    return select(ledger, "state != 'ended' ORDER BY seq")


def live_ids(ledger: Ledger) -> list[str]:
    """Oldest first."""
    return [
        row[0] for row in ledger.rows("SELECT id FROM runs WHERE state != 'ended' ORDER BY seq")
    ]


def live_with(ledger: Ledger, column: str, value: object) -> list[Run]:
    return select(ledger, f"state != 'ended' AND +{column} = ? ORDER BY seq", value)


def live_below(ledger: Ledger, run_id: str) -> list[Run]:
    return select(ledger, "state != 'ended' AND instr(ancestor_ids, ?) ORDER BY seq", f'"{run_id}"')


def has_live_below(ledger: Ledger, run_id: str) -> bool:
    sql = "SELECT 1 FROM runs WHERE state != 'ended' AND instr(ancestor_ids, ?) LIMIT 1"
    return bool(ledger.value(sql, (f'"{run_id}"',)))


def supervisors_of_children(ledger: Ledger, run_id: str) -> set[int]:
    sql = "SELECT supervisor_pid FROM runs WHERE parent = ?"
    return {row[0] for row in ledger.rows(sql, (run_id,))}


def ended_children(ledger: Ledger, run_id: str, limit: int = -1) -> list[Run]:
    """Latest first."""
    condition = "parent = ? AND ended IS NOT NULL ORDER BY ended DESC LIMIT ?"
    return select(ledger, condition, run_id, limit)


def branch(ledger: Ledger, run_id: str) -> list[Run]:
    """A run and its descendants, oldest first."""
    sql = f"{events.BRANCH} SELECT runs.* FROM branch CROSS JOIN runs USING (id) ORDER BY seq"
    return [decode(row) for row in ledger.rows(sql, {"run": run_id})]


def failed_attempts(ledger: Ledger, run: Run, below: str) -> int:
    """At this run's task, among the descendants of `below`."""
    sql = """SELECT count(*) FROM runs WHERE tree = ? AND task = ? AND instr(ancestor_ids, ?)
        AND outcome IN ('failed', 'partial') AND kind != 'group'
        AND json_extract(verdict, '$.cause') != 'usage_limit'"""
    return int(ledger.value(sql, (run.tree, run.task, f'"{below}"')))


def label_has_run(ledger: Ledger, label: str) -> bool:
    sql = "SELECT 1 FROM runs WHERE label = ? AND started IS NOT NULL LIMIT 1"
    return ledger.value(sql, (label,)) is not None


def store_settings(ledger: Ledger, values: dict[str, Any]) -> str:
    text = json.dumps(values)
    key = digest(text, chars=16)
    if not ledger.value("SELECT 1 FROM settings WHERE digest = ?", (key,)):
        with ledger.write():
            ledger.rows("INSERT OR IGNORE INTO settings VALUES (?, ?)", (key, text))
    return key


def settings_of(ledger: Ledger, run: Run) -> Settings:
    text = ledger.value("SELECT json FROM settings WHERE digest = ?", (run.settings,))
    return Settings(json.loads(text))
