"""A comparison's folder. Each trial is saved as soon as it has run, and again when graded.

`results.jsonl` is made from those records, so a torn line there loses nothing.
"""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import filelock

from nestguard.config import paths
from nestguard.policy.outcomes import Cause, Refusal, UsageError
from nestguard.policy.units import to_usd

# The id of each tree that has spent from the budget. It also marks the folder as ours.
TREES_FILE = "nestguard-trees.txt"
RESULTS_FILE = "results.jsonl"


class Trial(NamedTuple):
    task: str
    variant: str
    repeat: int

    def __str__(self) -> str:
        return f"{self.task}/{self.variant}/{self.repeat}"


@dataclass
class TrialRecord:
    """A trial that has run. The fingerprints say under which version of the suite."""

    setup: str
    # The fields of its line in the results that grading does not change.
    measures: dict[str, Any]
    # Its verdict, if that was not OK.
    error: str
    answer: str
    # The tool and its main argument, for the calls of all levels in time order.
    tool_calls: list[list[str]]
    grading: str = ""
    failures: list[str] = field(default_factory=list)
    rubric: str = ""
    votes: list[dict[str, Any]] = field(default_factory=list)
    model_graded: bool = False
    grading_cost: int = 0

    def line(self, trial: Trial) -> dict[str, Any]:
        return {
            **trial._asdict(),
            "passed": not self.failures,
            **self.measures,
            "failures": self.failures,
            "model_graded": self.model_graded,
            "votes": self.votes if self.model_graded else [],
            "grading_cost_usd": to_usd(self.grading_cost),
        }


def _encoded(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="replace") + b"\n"


class Store:
    def __init__(self, folder: str) -> None:
        self.folder = os.path.realpath(folder)
        self.results = os.path.join(self.folder, RESULTS_FILE)
        self._trees = os.path.join(self.folder, TREES_FILE)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Make the folder, and keep other comparisons out of it."""
        paths.make_private_folder(self.folder)
        if not os.path.exists(self._trees) and os.listdir(self.folder):
            raise UsageError(f"{self.folder} holds other files; give --out a new or empty folder")
        self._append(self._trees, b"")
        try:
            with filelock.FileLock(os.path.join(self.folder, ".lock"), timeout=0):
                yield
        except filelock.Timeout:
            message = f"another comparison is writing to {self.folder}; wait for it, or stop it"
            raise Refusal(Cause.OVERLAP, message) from None

    def _append(self, path: str, data: bytes) -> None:
        with open(path, "ab", opener=paths.private) as file:
            file.write(data)

    def trees(self) -> list[str]:
        with open(self._trees, encoding="ascii", errors="replace") as file:
            return file.read().split()

    def add_tree(self, run_id: str) -> None:
        self._append(self._trees, f"{run_id}\n".encode())

    def path_of(self, trial: Trial, name: str = "") -> str:
        return os.path.join(self.folder, "trials", str(trial), name)

    def read(self, trial: Trial) -> TrialRecord | None:
        try:
            with open(self.path_of(trial, "record.json"), "rb") as file:
                fields = json.load(file)
            if "fault" in fields:  # As 0.1.0 saved it.
                fields["error"] = fields.pop("fault")
            return TrialRecord(**fields)
        except FileNotFoundError:
            return None
        except (ValueError, TypeError, AttributeError):
            where = self.path_of(trial)
            raise UsageError(f"the record in {where} is damaged; delete that folder") from None

    def save(self, trial: Trial, record: TrialRecord) -> None:
        paths.write_atomically(self.path_of(trial, "record.json"), _encoded(vars(record)))

    def add_line(self, line: dict[str, Any]) -> None:
        self._append(self.results, _encoded(line))

    def write_lines(self, lines: Iterable[dict[str, Any]]) -> None:
        paths.write_atomically(self.results, b"".join(map(_encoded, lines)))
