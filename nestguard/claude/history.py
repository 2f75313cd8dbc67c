"""Proposes each job's tool list from the past sessions that had its prompt and its folder."""

import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nestguard.claude import saved_sessions
from nestguard.claude.permissions import is_guarded_by_claude
from nestguard.claude.saved_sessions import FirstResponse, Permitted, Prompt
from nestguard.policy.proposals import Needs
from nestguard.policy.proposals import Proposal as Proposal
from nestguard.policy.rules import Rule
from nestguard.policy.suggestions import path_of

# In a prompt, it stands for a part that varies.
ANY = "\0"
# A prompt with less fixed text beside ANY would also match other work.
MIN_FIXED_BYTES = 10
MAX_RUNS = 200
# Reading commands is the slow part. All jobs share this many characters of them.
MAX_COMMAND_CHARS = 3_000_000
_CHARS_PER_CALL = 100

_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}\.?"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_DATE = (
    r"(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]{0,6},? )?"
    r"(?:\d{4}[-/.年]\d\d?(?:[-/.月]\d\d?)?|\d\d?[-/.]\d\d?[-/.]\d{2,4}|20\d\d[01]\d[0-3]\d"
    rf"|{_MONTH} \d{{4}}|{_MONTH} {_DAY}|{_DAY} {_MONTH})"
    r"(?:,? \d{4})?(?:[ T]\d\d:\d\d(?::\d\d)?(?: [AP]M)?(?: [A-Z]{3,4} \d{4})?)?"
)


class Job(NamedTuple):
    prompts: Sequence[str]
    # The same prompt in another folder is another job. None counts every folder.
    folder: str | None


def proposals(jobs: Mapping[str, Job], env: Mapping[str, str]) -> dict[str, Proposal]:
    """A job with no history is missing from the result."""
    searches = {name: _Search(job, MAX_COMMAND_CHARS // len(jobs)) for name, job in jobs.items()}
    active = [search for search in searches.values() if search.patterns]
    folders = [search.folder for search in active if search.folder]
    for path in saved_sessions.find(env, folders if len(folders) == len(active) else None):
        _read_session(path, active)
        if not any(search.is_complete for search in active):
            break
    return {
        name: _without_guarded(search.needs.proposal(env.get("HOME", "/"), search.is_complete))
        for name, search in searches.items()
        if search.needs.runs
    }


def _without_guarded(proposal: Proposal) -> Proposal:
    edits = [rule for rule in proposal.rules if rule.startswith("Edit(")]
    guarded = [rule for rule in edits if is_guarded_by_claude(str(Rule.of(rule).spec))]
    notes = [f"{rule} is left out: Claude Code lets no rule allow it" for rule in guarded[:3]]
    kept = [rule for rule in proposal.rules if rule not in guarded]
    return proposal._replace(rules=kept, notes=[*proposal.notes, *notes])


def _comparable(prompt: str) -> str:
    """Without what differs between two runs of one job: dates, white space and a file's BOM."""
    return re.sub(_DATE, "\1", " ".join(prompt.replace("\ufeff", "").split()))


def _same_folder(path: str) -> str:
    return unicodedata.normalize("NFC", path)


class _Pattern:
    def __init__(self, prompt: str) -> None:
        self._pieces = [piece.strip() for piece in _comparable(prompt).split(ANY)]
        fixed = " ".join(self._pieces).replace("\1", " ")
        self.length = len(fixed.strip().encode(errors="replace"))
        # A quick test, before the costly search for dates.
        self.longest_word = max(fixed.split(), key=len, default="")
        is_command = re.match(r"\s*/[\w:-]+\s", prompt) is not None
        is_exact = len(self._pieces) == 1 and self.length > 0
        self.is_distinct = is_exact or is_command or self.length >= MIN_FIXED_BYTES
        if is_command and not is_exact and " " not in self._pieces[0]:
            self._pieces[0] += " "  # `/report` is not `/report-all`.

    def matches(self, text: str) -> bool:
        first, *rest = self._pieces
        if not rest or not f"{text} ".startswith(first):
            return text == first
        at = len(first)
        for piece in rest[:-1]:
            if (found := text.find(piece, at)) < 0:
                return False
            at = found + len(piece)
        return text[at:].endswith(rest[-1])


class _Search:
    """For one job's runs, until it has enough."""

    def __init__(self, job: Job, chars: int) -> None:
        self.patterns = [each for each in map(_Pattern, job.prompts) if each.is_distinct]
        self.folder = job.folder and _same_folder(os.path.realpath(job.folder))
        self.needs = Needs()
        self.is_complete = True
        self._chars_left = chars

    def start_run(self, folder: str) -> bool:
        self.is_complete &= self.needs.runs < MAX_RUNS and self._chars_left > 0
        if self.is_complete:
            self.needs.add_run(folder)
        return self.is_complete

    def add(self, permitted: Permitted, folder: str, session: str) -> None:
        tool, arguments, _ = permitted.call
        self.is_complete &= self._chars_left > 0
        if not self.is_complete:
            return
        self._chars_left -= _CHARS_PER_CALL + len(str(arguments.get("command", "")))
        path = path_of(tool, arguments, folder) or ""
        if f"/{session}/" in path:
            # A long output that Claude Code has saved. Any Read rule reaches it.
            self.needs.add_call("Read", {"file_path": f"{folder}/file"}, folder, folder)
        else:
            self.needs.add_call(tool, arguments, permitted.shell_folder, folder)


def _owners(prompt: Prompt, searches: Sequence[_Search]) -> list[_Search]:
    """The jobs whose prompt fits best: one with ANY does not take another job's runs."""
    folder, text = _same_folder(prompt.folder), prompt.text or ""
    possible = [
        (pattern, search)
        for search in searches
        if search.folder in (None, folder)
        for pattern in search.patterns
        if pattern.longest_word in text
    ]
    text = _comparable(text) if possible else ""
    fitting = [(each.length, search) for each, search in possible if each.matches(text)]
    best = max((length for length, _ in fitting), default=0)
    return list(dict.fromkeys(search for length, search in fitting if length == best))


def _read_session(path: str, searches: Sequence[_Search]) -> None:
    """A resumed session is a job's only from each of the job's prompts to the next prompt."""
    session, folder = os.path.basename(path).removesuffix(".jsonl"), ""
    found: list[_Search] = []
    owners: list[_Search] = []
    by_turn: dict[str, list[_Search]] = {}
    for event in saved_sessions.read(path):
        if isinstance(event, Prompt):
            is_first, folder = not folder, folder or event.folder
            found = _owners(event._replace(folder=folder), searches)
            owners = []
            if is_first and not any(search.is_complete for search in found):
                return
        elif isinstance(event, FirstResponse):
            owners = [search for search in found if search.start_run(folder)]
        elif owners:
            by_turn[event.turn] = owners
            for search in owners:
                search.add(event, folder, session)
            if not any(search.is_complete for search in owners):
                return
    for file in saved_sessions.of_subagents(path):
        for event in saved_sessions.read(file):
            if isinstance(event, Permitted):
                if not (owners := [s for s in by_turn.get(event.turn, ()) if s.is_complete]):
                    break
                for search in owners:
                    search.add(event, folder, session)
