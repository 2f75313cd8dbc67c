"""What each run is about: its item or task, else its prompt or command, which only its log has."""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from nestguard import supervisor
from nestguard.config import paths
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import Refusal, one_line, without_escapes
from nestguard.policy.runs import Action, Kind, Run
from nestguard.reports.terminal import text_width

# How much of a log's start is read: for one run at least and at most, and for all together.
MIN_BYTES, MAX_BYTES, TOTAL_BYTES = 2**12, 2**18, 2**25
MAX_ROUNDS = 4
# The text may be cut off anywhere.
_LOGGED = rb'"kind":"%s","data":"((?:[^"\\\n]++|\\u[0-9a-f]{4}|\\[^u])++)'


class Subjects:
    """Reads each log's start once. Only the logs within the run `branch` are read, if given."""

    def __init__(self, home: str, branch: str | None = None) -> None:
        self._home, self._branch = home, branch
        self._known: dict[str, str] = {}

    def may_read(self, run: Run) -> bool:
        return self._branch is None or run.within(self._branch)

    def of(self, listed: Sequence[Run]) -> dict[str, str]:
        """By id, each on one line. Empty for a group, and for a pruned run that has no item."""
        size = min(MAX_BYTES, max(MIN_BYTES, TOTAL_BYTES // max(1, len(listed))))
        first_attempts: dict[str | None, str] = {}
        for run in sorted(listed, key=lambda each: each.created):
            # A retry's prompt differs only in the reason for the retry.
            first = first_attempts.setdefault(run.parent, run.id) if run.max_attempts > 1 else ""
            if self._known.get(first):
                self._known[run.id] = self._known[first]
            if run.id not in self._known and run.kind is not Kind.GROUP:
                if run.action is Action.RESUME:  # Its own prompt only asks it to go on.
                    text = run.subject or self._known.get(run.continues, "")
                else:
                    text = run.subject or self._asked(run, size)
                if text or run.ended:
                    self._known[run.id] = one_line(without_escapes(text), size)
        return {run.id: self._known.get(run.id, "") for run in listed}

    def _asked(self, run: Run, size: int) -> str:
        if not self.may_read(run):
            return ""
        kind = b"command" if run.kind is Kind.EXEC else b"prompt"
        # A run that a continuation has kept was never prompted.
        for ident in filter(None, (run.id, run.continues)):
            with contextlib.suppress(OSError, ValueError):
                with open(paths.log_file(self._home, ident), "rb") as file:
                    found = re.search(_LOGGED % kind, file.read(size))
                if found:
                    return str(json.loads(f'"{found[1].decode(errors="ignore")}"'))
        return "" if run.pid else supervisor.queued_work(self._home, run.id, size)


def readable_subjects(ledger: Ledger) -> Subjects:
    """For whoever calls. Another branch's log holds whatever that branch's tools could read."""
    try:
        above = supervisor.ancestors(ledger)
    except Refusal:
        return Subjects(ledger.home, "")  # It cannot be told whose call this is.
    model = supervisor.calling_model(above)
    return Subjects(ledger.home, model.id if model else None)


def told_apart(listed: Sequence[Run], texts: Mapping[str, str], room: int) -> dict[str, str]:
    """By id, each text within `room` columns. Runs with one key show where their texts differ."""
    by_key = defaultdict(set)
    for run in listed:
        by_key[run.key].add(texts[run.id])
    shown = {key: _shortened(alike, room) for key, alike in by_key.items()}
    return {run.id: shown[run.key][texts[run.id]] for run in listed}


def _shortened(texts: Collection[str], room: int) -> dict[str, str]:
    shown = {text: cut(text, room) for text in texts}
    # Where the part that was last found to differ begins.
    starts = dict.fromkeys(texts, 0)
    for _ in range(MAX_ROUNDS):
        alike = defaultdict(list)
        for text, short in shown.items():
            alike[short].append(text)
        for group in (each for each in alike.values() if len(each) > 1):
            shared = _shared_start(min(group), max(group))
            # With the last shared words, as in "chapter 2".
            near = cut(shared[::-1], room * 2 // 5).removesuffix("…")[::-1]
            start = len(shared) - len(re.sub(r"^.*?[ /]", "", near))
            for text in group:
                head = cut(text[starts[text] :], room // 3).rstrip("… ")
                shown[text], starts[text] = cut(f"{head}…{text[start:]}", room), start
    return shown


def _shared_start(first: str, last: str) -> str:
    differences = (at for at, char in enumerate(first) if char != last[at])
    return first[: next(differences, None)]


def cut(text: str, room: int) -> str:
    """To `room` columns of a terminal."""
    if len(text) <= room * 4 and text_width(text) <= room:
        return text
    kept = text[: room - 1]
    while text_width(kept) >= room:
        kept = kept[:-1]
    return f"{kept}…"
