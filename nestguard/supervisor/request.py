"""What a caller hands to the engine."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict, cast

from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import Refusal, Verdict
from nestguard.policy.runs import Kind, Run

Strings = str | Sequence[str]
PathLike = str | os.PathLike[str]
Sink = Callable[[bytes], None]


class Options(TypedDict, total=False):
    """The options of `nestguard run`, under their Python names. None means not given."""

    task: str | None
    allowed_tools: Strings | None
    disallowed_tools: Strings | None
    delegate_tools: Strings | None
    protect: Strings | None
    max_depth: int | str | None
    max_budget_usd: float | str | None
    tree_budget: float | str | None
    max_parallel: int | str | None
    max_runs: int | str | None
    timeout: float | str | None
    verify: Strings | None
    status_file: PathLike | None
    require_status: bool
    prompt_file: PathLike | None
    attempts: int | str | None
    workspace: PathLike | None
    phase: str | None
    model: str | None
    fallback_model: str | None
    effort: str | None
    cwd: PathLike | None
    env: Mapping[str, str] | None
    dry_run: bool


# These hold for a whole map or series of attempts, not for each run in it.
SHARED_OPTIONS = ("max_depth", "max_parallel", "max_runs", "timeout", "tree_budget", "protect")


def split_options(options: Options) -> tuple[Options, Options]:
    """Those for a wrapping group, and those for each run in it."""
    shared = {k: v for k, v in options.items() if k in (*SHARED_OPTIONS, "task", "cwd")}
    own = {k: v for k, v in options.items() if k not in SHARED_OPTIONS}
    return cast(Options, shared), cast(Options, own)


def value_of(option: str, words: Sequence[str]) -> str | None:
    """What a call gives for an option, where the call cannot be read as a whole."""
    for word, following in zip(words, [*words[1:], None], strict=False):
        name, equals, value = word.partition("=")
        if name in (option, "--"):
            return None if name == "--" else value if equals else following
    return None


class StopHandle:
    """Stops a run from another thread, or from a signal handler."""

    def __init__(self) -> None:
        self.verdict: Verdict | None = None

    def request(self, verdict: Verdict) -> None:
        self.verdict = self.verdict or verdict


class Attempt(NamedTuple):
    """One of a series, whose prompt was read once for all."""

    limit: int
    prompt: str
    messages: list[dict[str, Any]]
    is_retry: bool = False


class Request(NamedTuple):
    kind: Kind
    label: str
    # A `claude` command line, or the command of an `exec`.
    argv: Sequence[str]
    options: Options
    prompt: str | None = None
    reads_stdin: bool = False
    # A plain `claude` call, which gets its parent's ceiling if it names no tools.
    adopted: bool = False
    # Refuse while another exclusive run of this label is live.
    exclusive: bool = False
    # The id of a parent that this same process supervises.
    parent: str | None = None
    # That parent's connection, which has its statements prepared.
    ledger: Ledger | None = None
    # A group's work, called on a thread of its own. It must return once the handle is set.
    body: Callable[[Run, StopHandle], Verdict] | None = None
    # For a group that only holds runs of its own label, and leaves the job's checks to them.
    wraps: bool = False
    # A refusal that was noticed before the engine, to be recorded like any other.
    refusal: Refusal | None = None
    attempt: Attempt | None = None
    # Called with the answer before the run is settled, so that a failure to keep it counts.
    keep: Callable[[Ledger, Run, Verdict, str], None] | None = None


class Listener:
    """Hears of a run while it is live. The sinks may block without harm to the guards."""

    # `claude`'s stream-json lines but for the last result, and a command's output.
    events: Sink | None = None
    stdout: Sink | None = None
    stderr: Sink | None = None

    def planned(self, run: Run, under_a_model: bool) -> None:
        """Before anything starts, also for a run that is then refused."""

    def waiting(self, run: Run, reason: str) -> None:
        """The run has to wait for money or a slot."""

    def started(self, run: Run) -> None:
        """The run was admitted."""
