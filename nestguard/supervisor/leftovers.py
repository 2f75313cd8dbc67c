"""Naming the processes that a run left behind. `parents` maps a pid to its parent's. No I/O."""

from collections.abc import Callable, Mapping, Sequence

from nestguard.policy.outcomes import one_line, some_of
from nestguard.supervisor.process.watchdog import is_watchdog

MAX_NAMED = 5
MAX_COMMAND_CHARS = 80


def _lineage(pid: int, parents: Mapping[int, int]) -> set[int]:
    found = {pid}
    while pid in parents and (pid := parents[pid]) not in found:
        found.add(pid)
    return found


def kin(pids: set[int], parents: Mapping[int, int]) -> set[int]:
    """These processes, with their ancestors and their descendants."""
    above = {each for pid in pids for each in _lineage(pid, parents)}
    return above | {pid for pid in parents if _lineage(pid, parents) & pids}


def worth_naming(commands: Mapping[int, list[str]], parents: Mapping[int, int]) -> list[list[str]]:
    """A `sh -c` says less than the program that it waits for. An exiting process has no command."""
    waiting = {parents.get(pid) for pid in commands}
    return [
        command
        for pid, command in commands.items()
        if command and not is_watchdog(command) and not (pid in waiting and _is_shell(command))
    ]


def _is_shell(command: list[str]) -> bool:
    return command[0].endswith("sh") and "-c" in command[1:3]


def notice(commands: Sequence[list[str]], mask: Callable[[str], str]) -> str:
    # Masked first, since half of a secret would not be recognized.
    lines = (one_line(mask(" ".join(command)), MAX_COMMAND_CHARS) for command in commands)
    names = some_of([f"`{line}`" for line in dict.fromkeys(lines)], MAX_NAMED)
    return f"the clean-up ended what it left running: {names}; wait for what must finish"
