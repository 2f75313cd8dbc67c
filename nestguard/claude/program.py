"""Finding the `claude` program, and recognising it among processes."""

import os
import re
from collections.abc import Iterator, Sequence

from nestguard.claude import arguments
from nestguard.policy.outcomes import Cause, Refusal

VARIABLE = "NESTGUARD_CLAUDE"
# A file of this name marks a folder of nestguard's own shims.
SHIM_MARK = ".nestguard-shims"

# The oldest that the tests pass on. Some older ones ignore the subagent limits.
OLDEST_VERSION = (2, 1, 283)
# On 2.1.283, `claude auth status` exits in the middle of a token refresh.
OLDEST_SAFE_AUTH_STATUS = (2, 1, 337)

SDK_HINT = 'give the Agent SDK cli_path=shutil.which("claude")'

_USUAL_FOLDERS = ("~/.local/bin", "~/.claude/local", "/opt/homebrew/bin", "/usr/local/bin")
_PROGRAM = r"(^|/)claude(\.exe)?$|/claude/versions/[^/]+$|/claude-code/cli\.js$"
_MARKER = r"--disallowedTools=Bash\(nestguard-run (\w+)\)"


def is_shim_folder(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, SHIM_MARK))


def _candidates() -> Iterator[str]:
    for folder in (*os.get_exec_path(), *map(os.path.expanduser, _USUAL_FOLDERS)):
        if os.path.isabs(folder) and not is_shim_folder(folder):
            yield os.path.join(folder, "claude")


def _runnable(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def chosen() -> str | None:
    """The path in NESTGUARD_CLAUDE. A bare `claude` there is to be looked for as usual."""
    named = os.environ.get(VARIABLE) or "claude"
    return None if named == "claude" else os.path.abspath(os.path.expanduser(named))


def locate(pinned: str | None = None) -> str:
    """NESTGUARD_CLAUDE, else the pinned path, else from PATH and the usual install folders."""
    if (path := chosen() or pinned) is None:
        if found := next(filter(_runnable, _candidates()), None):
            return found
        raise Refusal(
            Cause.NOT_FOUND, "claude was not found; install Claude Code, or set NESTGUARD_CLAUDE"
        )
    if not os.path.exists(path):
        raise Refusal(Cause.NOT_FOUND, f"claude was not found at {path}; correct NESTGUARD_CLAUDE")
    if not _runnable(path):
        raise Refusal(Cause.NOT_EXECUTABLE, f"{path} is not executable; correct NESTGUARD_CLAUDE")
    return path


def version_in(text: str) -> tuple[int, ...] | None:
    found = re.match(r"(\d+)\.(\d+)\.(\d+)", text)
    return tuple(map(int, found.groups())) if found else None


def spelled(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def too_old(version: str) -> str | None:
    """What to say about a version that is known to be unsupported."""
    found = version_in(version)
    if found is None or found >= OLDEST_VERSION:
        return None
    oldest = spelled(OLDEST_VERSION)
    return f"Claude Code {spelled(found)} is older than {oldest}, which nestguard's guards need"


def adoption_hint(called_as: str) -> str:
    """The one-line change after which a call that bypassed nestguard becomes a child."""
    if "/" in called_as:
        return f"replace {called_as} with plain `claude`"
    return (
        'keep the old PATH first, as in PATH="$PATH:...", '
        "or set PATH on a line of its own in a #!/bin/bash script"
    )


def marker(run_id: str) -> str:
    """A harmless argument that shows in the process table whose `claude` this is.

    Unlike a pid, it is there from the first instant, and passes through launcher scripts.
    """
    return f"--disallowedTools=Bash(nestguard-run {run_id})"


def marker_of(command: Sequence[str]) -> str | None:
    return next((found[1] for word in command if (found := re.fullmatch(_MARKER, word))), None)


def is_session(command: Sequence[str], known_path: str | None) -> bool:
    """Whether a process with this command line is a `claude` that could spend."""
    if command and os.path.basename(command[0]) in ("node", "bun"):
        command = command[1:]
    if len(command) < 2:
        return False
    named = command[0] == known_path or re.search(_PROGRAM, command[0]) is not None
    return named and not arguments.parse(command[1:]).spends_nothing
