"""What reading a command yields. Its texts may hold `ANY` and the marks of files."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from nestguard.claude import arguments, program
from nestguard.claude.history import ANY
from nestguard.config.text import read_text
from nestguard.policy.outcomes import UsageError

MAX_FILE_BYTES = 1_000_000
FILE_MARK = re.compile("\ue001([^\ue001]*)\ue001")


def content_of(path: str) -> str:
    """Stands for whatever the file holds when the job runs."""
    return ANY if ANY in path else f"\ue001{path}\ue001"


def is_fixed(text: str) -> bool:
    return ANY not in text and not FILE_MARK.search(text)


def small_text(path: str) -> str | None:
    with contextlib.suppress(UsageError):
        if os.path.isfile(path) and os.path.getsize(path) <= MAX_FILE_BYTES:
            return read_text(path)
    return None


def is_claude(word: str) -> bool:
    is_package = word.startswith("@anthropic-ai/claude-code")
    is_program = program.is_session([word, "-p"], program.chosen())
    return is_package or (is_program and not (os.path.isabs(word) and os.path.isdir(word)))


class Bypass(NamedTuple):
    """Why a call would not become a child of its job."""

    problem: str
    fix: str

    @classmethod
    def by_path(cls, place: str, path: str) -> Bypass:
        problem = f"{place} starts claude by its path, so that call would be stopped"
        return cls(problem, program.adoption_hint(path.replace(ANY, "...")))


class Call(NamedTuple):
    program: str
    line: arguments.CommandLine
    stdin: str | None
    folder: str
    env: dict[str, str]
    bypass: Bypass | None = None
    # From `claude_run LABEL`, or from `nestguard run --label`.
    label: str | None = None
    # The program that starts it, such as `timeout`.
    launcher: str | None = None
    is_through_nestguard: bool = False

    @property
    def prompt(self) -> str:
        """As its transcript would have it today."""
        text = self.line.prompt or self.stdin or ANY
        if self.line.prompt and self.stdin:
            text += ANY
        return FILE_MARK.sub(lambda found: (small_text(found[1]) or ANY).rstrip("\n"), text)


class Script(NamedTuple):
    # As the command names it, and its whole path.
    word: str
    file: str
    # Its shell with the options, and whether the command names that or the #! line does.
    shell: list[str]
    names_shell: bool


@dataclass
class Reading:
    calls: list[Call] = field(default_factory=list)
    # Whether it does more than set variables, change its folder and call claude.
    does_more: bool = False
    # The shell scripts that the command itself starts.
    scripts: list[Script] = field(default_factory=list)
    # How the command itself spells each of its words.
    spellings: dict[str, str] = field(default_factory=dict)
    # Where each path of claude is put in a variable.
    claude_paths: dict[str, str] = field(default_factory=dict)
    # The variables that name claude, and that can be set from outside.
    claude_variables: set[str] = field(default_factory=set)
    # From `nestguard job run NAME`.
    jobs: list[str] = field(default_factory=list)
    timeout: str | None = None
    lock: str | None = None
    log: str | None = None

    @property
    def bypasses(self) -> list[Bypass]:
        return list(dict.fromkeys(call.bypass for call in self.calls if call.bypass))

    @property
    def only_call(self) -> Call | None:
        """The call, where the command does nothing else."""
        return self.calls[0] if len(self.calls) == 1 and not self.does_more else None
