"""What started a process below a run's `claude`: one of its commands, or a hook of the owner's."""

import contextlib
import os
from collections.abc import Callable

import psutil

from nestguard.claude import owner_hooks
from nestguard.claude.commands import is_tool_shell
from nestguard.policy.runs import Run
from nestguard.supervisor.process.table import GONE


def _commands_up_from(pid: int, run: Run) -> list[list[str]]:
    """Outermost first. Empty for a process that does not descend from the run's."""
    commands: list[list[str]] = []
    process: psutil.Process | None = psutil.Process(pid)
    while process is not None and process.pid != run.supervisor_pid:
        if process.pid == run.pid:
            return commands
        commands.insert(0, process.cmdline())
        process = process.parent()
    return []


def starter(pid: int, run: Run) -> list[str]:
    """The command line of what the run's `claude` started, and this process came from.

    Empty if that has ended.
    """
    with contextlib.suppress(*GONE):
        commands = _commands_up_from(pid, run) or _commands_up_from(os.getsid(pid), run)
        return next(filter(is_tool_shell, commands), commands[0] if commands else [])
    return []


def is_from_hook(pid: int, run: Run, variable: Callable[[str], str | None]) -> bool:
    """`variable` reads the process's environment, which a model's command could imitate."""
    with contextlib.suppress(*GONE):
        # An MCP server has the same variables, but stays in the session of `claude`.
        if owner_hooks.is_marked(variable, run.id) and os.getsid(pid) != run.pid:
            return not is_tool_shell(starter(pid, run))
    return False
