"""Reads a `claude` command line the way `claude` does."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nestguard.policy.outcomes import Cause, Refusal, UsageError


def _flags(names: str) -> frozenset[str]:
    return frozenset(f"--{name}" for name in names.split())


_SPELLINGS = {
    "-c": "--continue",
    "-d": "--debug",
    "-h": "--help",
    "-n": "--name",
    "-p": "--print",
    "-r": "--resume",
    "-v": "--version",
    "-w": "--worktree",
    "--allowed-tools": "--allowedTools",
    "--disallowed-tools": "--disallowedTools",
    "--background": "--bg",
}
_SWITCHES = _flags(
    "allow-account-switch allow-dangerously-skip-permissions ax-screen-reader bare bg brief chrome "
    "continue dangerously-skip-permissions debug-to-stderr desktop disable-slash-commands "
    "exclude-dynamic-system-prompt-sections fork-session forward-subagent-text help ide "
    "include-hook-events include-partial-messages no-chrome no-session-persistence print "
    "replay-user-messages restricted safe-mode strict-mcp-config tmux verbose version"
)
_ONE_VALUE = _flags(
    "agent agents append-system-prompt append-system-prompt-file autocompact debug-file effort "
    "environment fallback-model input-format json-schema managed-settings max-budget-usd "
    "max-thinking-tokens max-turns model name output-format permission-mode "
    "permission-prompt-tool permission-prompts plugin-dir plugin-dir-no-mcp plugin-url "
    "project-config-root resume-session-at sdk-url session-id setting-sources settings "
    "system-prompt system-prompt-file system-prompt-snapshot task-budget thinking thinking-display"
)
_OPTIONAL_VALUE = _flags(
    "cloud debug from-pr prompt-suggestions remote-control resume teleport worktree"
)
_MANY_VALUES = _flags("add-dir allowedTools betas channels disallowedTools file mcp-config tools")

_LEAVES_THE_SUPERVISOR = _flags(
    "bg cloud desktop environment remote-control sdk-url teleport tmux help version"
)
_WIDENS = _flags(
    "args-from-env dangerously-skip-permissions "
    "managed-settings managed-settings-in-initialize permission-prompt-tool"
)
# Whether `acceptEdits` adds anything depends on the tool list; see `plain.py`.
_NARROW_MODES = ("acceptEdits", "default", "manual", "dontAsk", "plan")
# They load code, or read or write beyond the working folder.
NEED_ALL_OF_BASH = _flags(
    "add-dir agents append-system-prompt-file channels chrome debug-file file ide mcp-config "
    "plugin-dir plugin-dir-no-mcp plugin-url project-config-root settings system-prompt-file "
    "worktree"
)
_RESUMES = _flags("continue resume from-pr")
FREE_COMMANDS = {
    *("accept-program", "agents", "auth", "auto-mode", "doctor", "import", "install", "kill"),
    *("logs", "mcp", "plugin", "plugins", "project", "purge", "rm", "setup-token", "stop"),
    *("update", "upgrade"),
}
# They start or join work that no supervisor sees.
UNSUPERVISED_COMMANDS = {"attach", "gateway", "respawn", "ultrareview"}


class Flag(NamedTuple):
    name: str
    values: tuple[str, ...] = ()

    def spelled(self) -> list[str]:
        """In a form that cannot swallow the argument after it."""
        return [f"{self.name}={value}" for value in self.values] or [self.name]

    @property
    def is_bypass(self) -> bool:
        """Whether it lets the model use tools that no list names."""
        if self.name == "--permission-mode":
            return self.values in (("auto",), ("bypassPermissions",))
        return self.name == "--dangerously-skip-permissions"


ACCEPT_EDITS = Flag("--permission-mode", ("acceptEdits",))


class CommandLine(NamedTuple):
    flags: list[Flag]
    words: list[str]

    def has(self, *names: str) -> bool:
        return any(flag.name in names for flag in self.flags)

    def values(self, name: str) -> list[str]:
        return [value for flag in self.flags if flag.name == name for value in flag.values]

    def last(self, name: str) -> str | None:
        return next(reversed(self.values(name)), None)

    def without(self, *names: str) -> "CommandLine":
        return self._replace(flags=[flag for flag in self.flags if flag.name not in names])

    def with_flag(self, name: str, value: str) -> "CommandLine":
        return self._replace(flags=[*self.flags, Flag(name, (value,))])

    def for_another_start(self) -> "CommandLine":
        """A session's id can be given only once."""
        return self.without("--session-id")

    def resuming(self, session: str) -> "CommandLine":
        line = self.for_another_start().without(*_RESUMES, "--fork-session")
        return line.with_flag("--resume", session)

    @property
    def prompt(self) -> str | None:
        return self.words[0] if self.words else None

    @property
    def output_format(self) -> str:
        return self.last("--output-format") or "text"

    @property
    def resumes(self) -> bool:
        return self.has(*_RESUMES)

    @property
    def spends_nothing(self) -> bool:
        """`claude --version`, `claude mcp list` and the like."""
        command = self.prompt in FREE_COMMANDS and not self.has("--print")
        return command or self.has("--help", "--version")


def _is_flag(argument: str) -> bool:
    return argument.startswith("-") and argument != "-"


def _expanded(argument: str) -> Iterator[tuple[str, str | None]]:
    """The flags in one argument, with any value attached: `--model=x`, `-pc`, `-rID`."""
    if argument.startswith("--") or argument[:2] not in _SPELLINGS:
        name, equals, value = argument.partition("=")
        yield _SPELLINGS.get(name, name), value if equals else None
        return
    for at in range(1, len(argument)):
        name, rest = _SPELLINGS.get(f"-{argument[at]}", f"-{argument[at]}"), argument[at + 1 :]
        if name not in _SWITCHES:
            yield name, rest or None
            return
        yield name, None


def parse(arguments: Sequence[str], *, lacks_prompt: bool = False) -> CommandLine:
    """Never fails; `check` says what is wrong with the result.

    `lacks_prompt` says that none comes from elsewhere.
    """
    flags: list[Flag] = []
    words: list[str] = []
    guessed: list[int] = []
    queue = deque(arguments)
    while queue:
        argument = queue.popleft()
        if argument == "--":
            words += queue
            break
        if not _is_flag(argument):
            words.append(argument)
            continue
        for name, attached in _expanded(argument):
            values = [] if attached is None else [attached]
            if not values and name not in _SWITCHES:
                if queue and (name in _ONE_VALUE or not _is_flag(queue[0])):
                    values.append(queue.popleft())
                while name in _MANY_VALUES and queue and not _is_flag(queue[0]):
                    values.append(queue.popleft())
                if values and name not in _ONE_VALUE | _OPTIONAL_VALUE | _MANY_VALUES:
                    guessed.append(len(flags))
            flags.append(Flag(name, tuple(values)))
    # What follows an unknown flag is its value, unless it has to be the prompt, or reads like one.
    if guessed and not words and (lacks_prompt or " " in flags[guessed[-1]].values[0]):
        name, taken = flags[guessed[-1]]
        flags[guessed[-1]], words = Flag(name), list(taken)
    return CommandLine(flags, words)


def mentioned_paths(prompt: str) -> list[str]:
    """`claude` attaches the file that an `@path` or `@"a path"` in a prompt names."""
    found = re.findall(r'(?:^|[^\w@])@(?:"([^"]+)"|([^\s"]+))', prompt)
    paths = (quoted or bare for quoted, bare in found)
    return list({form for path in paths for form in (path, re.sub(r"#.*|\W+$", "", path)) if form})


def bypassing_flag(line: CommandLine) -> str | None:
    """The first flag that would make a tool list mean nothing."""
    for name, values in line.flags:
        if name in _WIDENS:
            return name
        if name == "--permission-mode" and values and values[0] not in _NARROW_MODES:
            return f"{name} {values[0]}"
    return None


def check(line: CommandLine) -> None:
    """Refuse what cannot be supervised, or would not do what it seems to."""
    for name, values in line.flags:
        if name in _LEAVES_THE_SUPERVISOR:
            raise UsageError(f"{name} starts no run that nestguard can supervise; remove it")
        if not values and name in _ONE_VALUE | _MANY_VALUES:
            raise UsageError(f"{name} needs a value")
        if any("\0" in value for value in values):
            raise UsageError(f"the value of {name} holds a NUL character; remove it")
    if bypass := bypassing_flag(line):
        raise Refusal(
            Cause.TOOLS,
            f"{bypass} bypasses the tool list; remove it and name the tools in --allowedTools "
            "(for a broad list, with nestguard's --sandbox)",
        )
    if not line.has("--print"):
        raise UsageError("an interactive session cannot be supervised; add -p")
    if line.output_format not in ("text", "json", "stream-json"):
        raise UsageError(f"--output-format is text, json or stream-json, not {line.output_format}")
    if line.last("--input-format") not in (None, "text", "stream-json"):
        raise UsageError("--input-format is text or stream-json")
    if len(line.words) > 1:
        raise UsageError(
            f"{line.words[1]!r} would be ignored; quote the prompt as one argument, "
            "and join tool rules with commas"
        )
