"""Rewording a command so that its calls of claude become children of its job.

No script is changed. bash and zsh look for a function before a program, even for a path.
"""

from __future__ import annotations

import os
import re
import shlex
from typing import NamedTuple

from nestguard.config import calling_shell
from nestguard.jobs.importing.agents import Agent
from nestguard.jobs.scripts import shell
from nestguard.jobs.scripts.calls import Reading, small_text
from nestguard.supervisor import FUNCTIONS_VARIABLE

# It runs what sh runs, and nestguard stays first on its PATH.
_BASH_AS_SH = ["/bin/bash", "-O", "xpg_echo"]
_PLAIN_PATH = r"[\w/.@+-]+"


class Command(NamedTuple):
    argv: list[str]
    # Variables to add.
    env: dict[str, str]
    reading: Reading

    @property
    def bypass_count(self) -> int:
        return sum(call.bypass is not None for call in self.reading.calls)


def adopted(agent: Agent) -> Command:
    """Each change is kept only if reading the result shows that it helps."""
    best = Command(agent.argv, {}, agent.reading)
    for change in (_with_plain_name, _with_bash, _with_functions, _with_variables):
        if best.bypass_count:
            argv, env, _ = change(best)
            reading = shell.read(argv, agent.folder, {**agent.whole_env, **env}, agent.stdin)
            tried = Command(argv, env, reading)
            is_whole = len(reading.calls) == len(best.reading.calls)
            if is_whole and tried.bypass_count < best.bypass_count:
                best = tried
    return best


def _replaced(command: Command, word: str, new: list[str]) -> Command:
    """In the arguments, and in the shell lines among them."""
    argv: list[str] = []
    spelled = re.escape(command.reading.spellings.get(word, word))
    for each in command.argv:
        if argv and re.fullmatch(r"-\w*c", argv[-1]):
            whole_word = rf"(?<![^\s;&|(`]){spelled}(?![^\s;&|)<>])"
            argv.append(re.sub(whole_word, lambda _: shlex.join(new), each))
        else:
            argv += new if each == word else [each]
    return command._replace(argv=argv)


def _paths(command: Command) -> list[str]:
    return sorted({call.program for call in command.reading.calls if call.bypass} - {"claude"})


def _with_plain_name(command: Command) -> Command:
    for path in _paths(command):
        if not path.endswith(".js") and not path.startswith("@"):
            command = _replaced(command, path, ["claude"])
    return command


def _is_sh(program: str) -> bool:
    return os.path.basename(program) in ("sh", "dash")


def _with_bash(command: Command) -> Command:
    if _is_sh(command.argv[0]):
        return command._replace(argv=[*_BASH_AS_SH, *command.argv[1:]])
    return command


def _launcher_function(name: str, path: str) -> str:
    return f'function {name} {{ local claude={path}; command {name} "${{@/#$claude/claude}}"; }}'


def _with_functions(command: Command) -> Command:
    """Every bash and zsh of the job defines them, so they also reach the scripts of a script."""
    paths = [path for path in _paths(command) if re.fullmatch(_PLAIN_PATH, path)]
    calls = [call for call in command.reading.calls if call.bypass and call.program in paths]
    launchers = {call.launcher: call.program for call in calls if call.launcher}
    lines = [calling_shell.function(path, "claude") for path in paths]
    for name, path in launchers.items():
        if re.fullmatch(_PLAIN_PATH, name) and name not in ("command", "exec"):
            lines.append(_launcher_function(name, path))
    if lines:
        command = command._replace(env={FUNCTIONS_VARIABLE: "; ".join(lines)})
    for script in {each.word: each for each in command.reading.scripts}.values():
        program, *options = script.shell
        start = [script.file]
        # As a function, `exec > log` would redirect nothing. So only a script without that gets it.
        redirects = re.search(r"\bexec\s*[\d&{<>]", small_text(script.file) or "")
        if "exec" in launchers and not redirects and "zsh" not in program:
            start = ["-c", _launcher_function("exec", launchers["exec"]) + '; . "$0"', script.file]
        elif not _is_sh(program):
            continue
        bash = _BASH_AS_SH if _is_sh(program) else [program]
        if script.names_shell:
            command = _replaced(_replaced(command, script.word, start), program, bash)
        else:
            command = _replaced(command, script.word, [*bash, *options, *start])
    return command


def _with_variables(command: Command) -> Command:
    plain = dict.fromkeys(sorted(command.reading.claude_variables), "claude")
    return command._replace(env={**command.env, **plain})
