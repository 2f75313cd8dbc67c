"""What a caller hands to the engine."""

import functools
import os
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from nestguard.claude.composing import Part
from nestguard.claude.messages import Message
from nestguard.claude.protocol import Event
from nestguard.config.settings import Settings
from nestguard.config.text import UTF_8, parse_encoding
from nestguard.ledger.database import Ledger
from nestguard.policy import units
from nestguard.policy.outcomes import OK, Cause, UsageError, Verdict, failed, stopped
from nestguard.policy.runs import RUN_ID, UNNAMED, Kind, Run, Work
from nestguard.supervisor.mask import Mask
from nestguard.supervisor.process.spawn import Sink

T = TypeVar("T")
PathLike = str | os.PathLike[str]
# Whether the checks of a member's request pass on the answer in this file.
Recheck = Callable[["Request", str], bool]

MAX_TASK_CHARS = 200


class Options(NamedTuple):
    """The options of `nestguard run`. Money is micro-dollars, and None means not given."""

    task: str | None = None
    allowed_tools: tuple[str, ...] | None = None
    disallowed_tools: tuple[str, ...] = ()
    delegate_tools: tuple[str, ...] = ()
    protect: tuple[str, ...] = ()
    sandbox: bool = False
    max_depth: int | None = None
    max_budget_usd: int | None = None
    tree_budget: int | None = None
    max_parallel: int | None = None
    max_runs: int | None = None
    timeout: float | None = None
    verify: tuple[str, ...] = ()
    status_file: str | None = None
    require_status: bool = False
    # nestguard's own, not Claude Code's. `merge` implies `worktree`.
    worktree: bool = False
    merge: bool = False
    prompt_file: str | None = None
    # Of stdin and the prompt file.
    encoding: str | None = UTF_8
    # Text to put after the prompt, in which `@path` and `/command` mean nothing.
    data: str = ""
    attempts: int | None = None
    workspace: str | None = None
    phase: str | None = None
    model: str | None = None
    fallback_model: str | None = None
    effort: str | None = None
    cwd: str | None = None
    env: Mapping[str, str] | None = None
    dry_run: bool = False

    def for_group(self) -> "Options":
        """Those that hold for a whole map or series of attempts."""
        names = (*_SHARED, "task", "cwd", "worktree", "merge", "sandbox")
        return Options(**{name: getattr(self, name) for name in names})

    def for_member(self) -> "Options":
        """Those for each run in one."""
        return self._replace(**{name: self._field_defaults[name] for name in _SHARED})

    def within(self, group: "Options") -> "Options":
        """A member's with its group's, as if it ran alone."""
        return self._replace(**{name: getattr(group, name) for name in _SHARED})


_SHARED = ("max_depth", "max_parallel", "max_runs", "timeout", "tree_budget", "protect")


def _strings(value: PathLike | Iterable[PathLike]) -> tuple[str, ...]:
    values = [value] if isinstance(value, str | os.PathLike) else value
    return tuple(os.fspath(each) for each in values)


def _filled_strings(value: Any, hint: str) -> tuple[str, ...]:
    if not all(map(str.strip, strings := _strings(value))):
        raise ValueError(f"it is empty{hint}")
    return strings


def _task(value: str) -> str:
    if not (0 < len(value.strip()) <= MAX_TASK_CHARS and value.isprintable()):
        raise ValueError(f"it takes up to {MAX_TASK_CHARS} printable characters")
    return value


def parse_depth(value: object) -> int:
    """Above MAX_DEPTH is an error only at a root. A descendant gets the lower of two limits."""
    return units.parse_count(value, 0, 1000)


_PARSERS: dict[str, Callable[[Any], object]] = {
    **dict.fromkeys(("allowed_tools", "disallowed_tools", "delegate_tools"), _strings),
    **dict.fromkeys(("max_budget_usd", "tree_budget"), units.parse_usd),
    **dict.fromkeys(("max_parallel", "max_runs"), units.parse_count),
    **dict.fromkeys(("status_file", "prompt_file", "workspace", "cwd"), os.fspath),
    **dict.fromkeys(("data", "phase", "model", "fallback_model", "effort"), str),
    **dict.fromkeys(("require_status", "dry_run", "worktree", "merge", "sandbox"), bool),
    "task": _task,
    "encoding": parse_encoding,
    "protect": functools.partial(_filled_strings, hint="; name a file, a folder or a pattern"),
    "verify": functools.partial(_filled_strings, hint=" and would pass anything; give a command"),
    "max_depth": parse_depth,
    "timeout": units.parse_seconds,
    "attempts": functools.partial(units.parse_count, most=units.MAX_ATTEMPTS),
    "env": dict,
}


def parsed(name: str, value: object, parse: Callable[[object], T]) -> T | None:
    """A value that the caller typed, or None if none was given."""
    try:
        return None if value is None else parse(value)
    except ValueError as error:
        raise UsageError(f"{name}: {error}") from None


def value_of(option: str, words: Sequence[str]) -> str | None:
    """What a call gives for an option, where the call cannot be read as a whole."""
    for word, following in zip(words, [*words[1:], None], strict=False):
        name, equals, value = word.partition("=")
        if name == "--":
            break
        if name == option:
            return value if equals else following
    return None


class StopHandle:
    """Stops a run from another thread, or from a signal handler."""

    def __init__(self) -> None:
        self.verdict: Verdict | None = None

    def request(self, verdict: Verdict) -> None:
        self.verdict = self.verdict or verdict


def stop_on_signals() -> StopHandle:
    handle = StopHandle()

    def stop(number: int, _frame: object) -> None:
        # Ctrl-C reaches only a root, since each run's processes have a session of their own.
        by_owner = number == signal.SIGINT and RUN_ID not in os.environ
        handle.request(stopped(number, signal.Signals(number).name, by_owner=by_owner))

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP):
        # `nohup` asks for hangups to be ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, stop)
    return handle


class Prompt(NamedTuple):
    text: str = ""
    messages: tuple[Event, ...] = ()
    # Empty where the caller gave whole messages.
    parts: tuple[Part, ...] = ()
    # For stream-json that is taken as it comes: what has been read of stdin so far.
    stream_start: bytes | None = None


class Attempt(NamedTuple):
    """One of a series, whose prompt was read once for all."""

    limit: int
    prompt: Prompt
    # What the attempts have been told so far. A retry starts afresh, and so is told it again.
    messages: list[Message]
    is_retry: bool = False


class Caller(NamedTuple):
    """For a call that a parent in this process makes: what its own process would pass on."""

    folder: str
    env: Mapping[str, str]
    # The parent's model may have seen these secrets, and put one in the call.
    mask: Mask | None = None


class Grant(NamedTuple):
    """What the owner adds to a run for one continuation. Paths in rules are absolute."""

    tools: Sequence[str] = ()
    delegated: Sequence[str] = ()
    cap: int | None = None


class Request(NamedTuple):
    kind: Kind
    label: str
    # A `claude` command line, or the command of an `exec`.
    argv: Sequence[str] = ()
    options: Options = Options()
    prompt: str | None = None
    reads_stdin: bool = False
    # A plain `claude` call, which gets its parent's ceiling if it names no tools.
    adopted: bool = False
    # Refuse while another exclusive run of this label is live.
    exclusive: bool = False
    # A job's shell line, which says whether to run at all.
    when: str | None = None
    # The id of a parent that this same process supervises.
    parent: str | None = None
    caller: Caller | None = None
    # For a group whose members are asked for by a model.
    serves_model: bool = False
    # For a `with tree()` block, which is not a child of the blocks that are open beside it.
    opens_tree: bool = False
    # The parent's connection, which has its statements prepared.
    ledger: Ledger | None = None
    # A group's work, called on a thread of its own. It must return once the handle is set.
    body: Callable[[Run, StopHandle], Verdict] | None = None
    # For a group that only holds runs of its own label, and leaves the job's checks to them.
    wraps: bool = False
    holds_attempts: bool = False
    # False for the items of a map at the root, where nobody has set `max_runs`.
    is_counted: bool = True
    # For a call that is known to be wrong. It is recorded like any other refusal.
    verdict: Verdict | None = None
    attempt: Attempt | None = None
    # For a map or a series of attempts, whose work the request does not show.
    work: Work | None = None
    # Called with the answer before the run is finalized, so that a failure to save it counts.
    save: Callable[[Ledger, Run, Verdict, str], None] | None = None
    # Called before a group's body, with a way to run checks under the group's guards.
    prepare: Callable[[Run, Recheck], None] | None = None
    # Called with each run that this call makes, before that is recorded.
    on_planned: Callable[[Ledger, Run], None] | None = None
    # Raises a ValueError for structured output that fits its schema, but not its model class.
    parse_output: Callable[[Any], object] | None = None
    # Why `continue` could not make this call again, where its caller knows that.
    why_not_stored: str = ""
    # For a run of a map: its item, as people read it.
    item: str = ""
    # `prompt` in pieces, where a map has filled data into it.
    parts: tuple[Part, ...] = ()
    # The whole prompt, where it has been read already.
    read_prompt: Prompt | None = None
    # For a map or a series of attempts: the call as it was given. A map's has its items.
    wrapped: "Request | None" = None
    map: Mapping[str, Any] | None = None

    # The id of the run that this call continues. Without one, it is found by its work.
    continues: str | None = None
    # For the run that goes on by itself after a usage limit.
    is_after_reset: bool = False
    # For a `with tree(resume=True)` block.
    resumes: bool = False
    # False for a map's items, among which the map has chosen what to keep.
    may_be_kept: bool = True
    # For the root of a continuation: its settings, and grants by the ids of the earlier runs.
    settings: Settings | None = None
    grants: Mapping[str, Grant] | None = None
    grant: Grant = Grant()

    def new_mask(self) -> Mask:
        """With the secrets that its caller knows."""
        return Mask(self.caller.mask if self.caller else None)

    def with_options(self, **changes: Any) -> "Request":
        return self._replace(options=self.options._replace(**changes))

    def check_output(self, structured: object) -> Verdict:
        try:
            if self.parse_output:
                self.parse_output(structured)
        except ValueError as error:
            return failed(Cause.CLAUDE, str(error))
        return OK


def parse_request(kind: Kind, label: str, argv: Sequence[str], typed: Mapping[str, Any]) -> Request:
    """From options as people type them. The first that is wrong becomes the request's verdict."""
    errors: list[Verdict] = []

    def valid(name: str, value: object, parse: Callable[[Any], Any]) -> Any:
        try:
            return parsed(f"--{name.replace('_', '-')}", value, parse)
        except UsageError as error:
            errors.append(error.verdict)
            return None

    label = valid("label", label, units.parse_label) or UNNAMED
    values = {name: valid(name, value, _PARSERS[name]) for name, value in typed.items()}
    options = Options(**{name: value for name, value in values.items() if value is not None})
    return Request(kind, label, argv, options, verdict=errors[0] if errors else None)


class Listener:
    """Hears of a run while it is live. The sinks may block without harm to the guards."""

    # `claude`'s stream-json lines but for the last result, and a command's output.
    events: Sink | None = None
    stdout: Sink | None = None
    stderr: Sink | None = None

    def planned(self, run: Run, under_a_model: bool) -> None:
        """Before anything starts, also for a run that is refused."""

    def waiting(self, run: Run, reason: str) -> None:
        """The run has to wait for its admission."""

    def started(self, run: Run) -> None:
        """The run was admitted."""
