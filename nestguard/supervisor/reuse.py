"""Whether the result that an earlier run saved may stand in for a new run."""

import contextlib
import glob
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from nestguard.claude import arguments
from nestguard.claude.transcript import blocks
from nestguard.ledger import events, runs
from nestguard.ledger.database import Ledger
from nestguard.policy.runs import Run
from nestguard.policy.units import digest
from nestguard.supervisor.end_state import EndStates
from nestguard.supervisor.fingerprints import snapshot_files
from nestguard.supervisor.log import LogReader
from nestguard.supervisor.request import Request

# A quoted or bare word of a shell line.
_WORD = r""""([^"]+)"|'([^']+)'|([^\s"';|&<>()]+)"""


class Saved(NamedTuple):
    # Empty for an answer that the owner supplied.
    run_id: str
    answer_file: str

    def text(self) -> str:
        try:
            with open(self.answer_file, encoding="utf-8", errors="replace") as file:
                return file.read()
        except OSError:
            return ""  # `prune` has removed it.

    def structured_output(self, ledger: Ledger) -> Any:
        """From the answer, which outlives the log, unless that has words around the JSON."""
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(self.text())
        found = None
        for run in runs.branch(ledger, self.run_id):
            # A series of attempts has its result in its last child.
            if run.id == self.run_id or (run.parent == self.run_id and run.max_attempts > 1):
                for kind, data in _logged(ledger, run):
                    if kind == "claude" and data.get("type") == "result":
                        found = data.get("structured_output")
        return found


def why_not_reusable(
    ledger: Ledger,
    ends: EndStates,
    saved: Saved,
    wants_schema: bool,
    request: Request,
    passes_checks: Callable[[], bool],
) -> str | None:
    """None if it may be reused. The checks come last, since they take the longest."""
    if (run := runs.find(ledger, saved.run_id)) and (change := ends.change_since(run)):
        return change
    for event in events.of_branch(ledger, saved.run_id, "inputs"):
        for path, before in event.data["files"].items():
            if _fingerprint(path) != before:
                return f"{path} has changed"
    if wants_schema:
        if (output := saved.structured_output(ledger)) is None:
            return "no structured output is saved"
        if not (verdict := request.check_output(output)).ok:
            return verdict.reason
    return None if passes_checks() else "the check fails now"


def record_inputs(ledger: Ledger, run: Run, folders: Sequence[str], also: Sequence[str]) -> None:
    """Note the files in `folders` that a run or its descendants named, as they are now."""
    named = {os.path.join(run.cwd, name) for name in also}
    for each in runs.branch(ledger, run.id):
        named.update(os.path.join(each.cwd, name) for name in _names_in_log(ledger, each))
    for event in events.of_branch(ledger, run.id, "workspace_read"):
        named.add(os.path.join(event.data["workspace"], event.data["name"]))
    inside = tuple(f"{folder}/" for folder in folders)
    real = (os.path.realpath(path) for path in named if path.isprintable())
    if files := {path: _fingerprint(path) for path in real if path.startswith(inside)}:
        events.add(ledger, run.id, "inputs", files=files)


def _fingerprint(path: str) -> str:
    """Of a file, of all in a folder, or of all that a shell's pattern matches."""
    pattern = glob.escape(path) if os.path.exists(path) else path
    return digest(sorted(snapshot_files([pattern]).items()), chars=32)


def _names_in_log(ledger: Ledger, run: Run) -> Iterator[str]:
    for kind, data in _logged(ledger, run):
        if kind == "prompt":
            yield from arguments.mentioned_paths(data)
        for block in blocks(data) if kind == "claude" else ():
            if isinstance(given := block.get("input"), dict):
                yield from (str(given[key]) for key in ("file_path", "path") if key in given)
                yield from map("".join, re.findall(_WORD, str(given.get("command", ""))))


def _logged(ledger: Ledger, run: Run) -> Iterator[tuple[str, Any]]:
    with contextlib.suppress(OSError):
        yield from ((kind, data) for _, kind, data in LogReader(ledger.home, run.id).read())
