"""How a run can end, and how its parts and its children add up to one verdict."""

import re
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import NamedTuple

MAX_REASON_CHARS = 600


class Outcome(StrEnum):
    OK = "ok"
    PARTIAL = "partial"
    FAILED = "failed"
    REFUSED = "refused"


class Cause(StrEnum):
    """Why a run was not OK, or was skipped. The values are stored in the ledger."""

    NONE = ""
    CLAUDE = "claude"
    COMMAND = "command"
    STATUS = "status"
    VERIFY = "verify"
    PROTECT = "protect"
    MERGE = "merge"
    CHILD = "child"
    ORPHANED = "orphaned"
    TURNS = "turns"
    MONEY = "money"
    DEPTH = "depth"
    RUNS = "runs"
    PAUSE = "pause"
    OVERLAP = "overlap"
    WORKSPACE = "workspace"
    UNGUARDED = "unguarded"
    LEDGER = "ledger"
    CALL = "call"
    TOOLS = "tools"
    API = "api"
    USAGE_LIMIT = "usage_limit"
    LOGIN = "login"
    TIMEOUT = "timeout"
    NOT_EXECUTABLE = "not_executable"
    NOT_FOUND = "not_found"
    SIGNAL = "signal"
    STOPPED = "stopped"
    WHEN = "when"
    SKIPPED = "skipped"


_CODE_OF_CAUSE = {
    Cause.CALL: 2,
    Cause.API: 69,
    Cause.USAGE_LIMIT: 69,
    Cause.TOOLS: 77,
    Cause.LOGIN: 78,
    Cause.TIMEOUT: 124,
    Cause.NOT_EXECUTABLE: 126,
    Cause.NOT_FOUND: 127,
}
_CODE_OF_OUTCOME = {Outcome.OK: 0, Outcome.FAILED: 1, Outcome.PARTIAL: 3, Outcome.REFUSED: 75}
_SEVERITY = {Outcome.OK: 0, Outcome.PARTIAL: 1, Outcome.REFUSED: 2, Outcome.FAILED: 3}
_ESCAPES = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])"
_CONTROLS = r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]"


def one_line(text: str, limit: int = MAX_REASON_CHARS) -> str:
    """Text that cannot break a verdict's line or steer a terminal."""
    text = text[: limit * 8]
    line = " ".join((text if text.isprintable() else re.sub(_CONTROLS, " ", text)).split())
    return line if len(line) <= limit else line[: limit - 1] + "…"


def some_of(names: Sequence[str], limit: int, separator: str = ", ") -> str:
    """As in "a, b and 3 more"."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return separator.join(names[:limit]) + more


def without_escapes(text: str) -> str:
    """Without colour codes, and a terminal's other escape sequences."""
    return re.sub(_ESCAPES, "", text)


class Verdict(NamedTuple):
    outcome: Outcome
    code: int
    cause: Cause
    reason: str
    # The `label@Ln` of each descendant on the way to the cause, and the id of the last.
    below: tuple[str, ...] = ()
    origin: str = ""
    # For a map or a series of attempts, which would only repeat its child's label in the chain.
    speaks_for_child: bool = False
    # The last lines that the failed check or command printed, if `reason` does not hold them all.
    output: str = ""
    # A stop that the owner asked for, and so need not be told of.
    by_owner: bool = False
    # For a call that asked for more than its parent has: the rules that the parent lacks.
    missing_rules: tuple[str, ...] = ()

    @classmethod
    def of(cls, outcome: Outcome, cause: Cause, reason: str, code: int | None = None) -> "Verdict":
        if code is None:
            code = _CODE_OF_CAUSE.get(cause, _CODE_OF_OUTCOME[outcome])
        return cls(outcome, code, cause, one_line(reason))

    @property
    def ok(self) -> bool:
        return self.outcome is Outcome.OK

    @property
    def word(self) -> str:
        """The outcome as people read it."""
        return Cause.SKIPPED if self.cause is Cause.SKIPPED else self.outcome

    def line(self, key: str) -> str:
        """E.g. `dept@L1 > worker@L2: FAILED: 3 tests`, for the run named `key`."""
        reason = f": {self.reason}" if self.reason else ""
        return f"{' > '.join(self.chain(key))}: {self.word.upper()}{reason}"

    def chain(self, key: str) -> tuple[str, ...]:
        return self.below if self.speaks_for_child else (key, *self.below)


OK = Verdict.of(Outcome.OK, Cause.NONE, "")
SKIPPED = Verdict.of(Outcome.OK, Cause.SKIPPED, "its `when` found nothing to do")


def failed(cause: Cause, reason: str, code: int | None = None) -> Verdict:
    return Verdict.of(Outcome.FAILED, cause, reason, code)


def partial(cause: Cause, reason: str) -> Verdict:
    return Verdict.of(Outcome.PARTIAL, cause, reason)


def signalled(number: int, reason: str) -> Verdict:
    return failed(Cause.SIGNAL, reason, 128 + number)


def stopped(number: int, by: str, *, by_owner: bool = False) -> Verdict:
    """Somebody wanted the run to end."""
    return failed(Cause.STOPPED, f"stopped by {by}", 128 + number)._replace(by_owner=by_owner)


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """The most severe verdict; of equals, the first."""
    return max(verdicts, key=lambda verdict: _SEVERITY[verdict.outcome], default=OK)


class RunError(Exception):
    """Ends a run early, with this verdict."""

    def __init__(self, verdict: Verdict, message: str | None = None) -> None:
        super().__init__(message or verdict.reason)
        self.verdict = verdict

    def __reduce__(self) -> tuple[object, ...]:
        # By default pickle and copy call __init__ with the message, but subclasses take more.
        return Exception.__new__, (type(self), *self.args), vars(self)


class Refusal(RunError):
    """Nothing was started. The message names the cause and the fix."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(Verdict.of(Outcome.REFUSED, cause, message), message)


class UsageError(Refusal):
    """An error in the call or the configuration: exit 2."""

    def __init__(self, message: str) -> None:
        super().__init__(Cause.CALL, message)


# The full-width forms that a Japanese keyboard types, each as its plain character.
_NARROW = {0xFEE0 + plain: plain for plain in range(0x21, 0x7F)}
_CLAIM = r"(?ai)\s*(ok|partial|failed)(?!\w)[\s:,.\-\u2013\u2014\u3000、。]*"
# Below the first line, "Failed tests were fixed" is a sentence and no claim.
_LATER_CLAIM = r"\s*((OK|PARTIAL|FAILED)\b|(?i:ok|partial|failed)\s*(:(?!\s*(0|(?i:none))\b)|$))"


def parse_status(text: str) -> Verdict:
    """What a STATUS file claims. Where lines were appended, the worst counts."""
    claims: list[str] = []
    for line in text.strip().splitlines():
        line = line.lstrip("\ufeff")
        if not claims or re.match(_LATER_CLAIM, line.translate(_NARROW)):
            claims.append(line.lstrip())
        else:
            claims[-1] += f"\n{line}"
    return worst(map(_parse_claim, claims or [""]))


def _parse_claim(text: str) -> Verdict:
    claim = re.match(_CLAIM, text.translate(_NARROW))
    if claim is None:
        found = f"says {one_line(text, 60)!r}" if text.strip() else "is empty"
        return failed(Cause.STATUS, f"STATUS must start with OK, PARTIAL or FAILED, but {found}")
    outcome = Outcome(claim[1].lower())
    if outcome is Outcome.OK:
        return OK
    reason = text[claim.end() :].strip()
    return Verdict.of(outcome, Cause.STATUS, reason or "its STATUS gives no reason")
