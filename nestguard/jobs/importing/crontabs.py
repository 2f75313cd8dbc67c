"""Reading a crontab."""

from __future__ import annotations

import functools
import os
import pwd
import re
import shutil

from nestguard import supervisor
from nestguard.jobs.importing import calendars
from nestguard.jobs.importing.agents import Agent
from nestguard.jobs.scheduler import ask
from nestguard.policy.outcomes import UsageError, one_line
from nestguard.policy.units import digest

OWN = "your crontab"
ANSWER_SECONDS = 10
_VARIABLE = re.compile(r"""(\w+)\s*=\s*(["']?)(.*)\2\s*""")
_ENTRY = re.compile(r"(@\w+|[\d*]\S*(?:\s+\S+){4})\s+(\S.*)")
_FOR_CRON = ("CRON_TZ", "MAILFROM", "MAILTO", "RANDOM_DELAY")


def own_text() -> str:
    program = shutil.which("crontab")
    if program is None or (_is_the_systems(program) and not _is_the_accounts_home()):
        return ""
    try:
        done = ask([program, "-l"], ANSWER_SECONDS)
    except OSError as error:
        raise UsageError(f"cannot run `crontab -l` ({error.strerror})") from None
    if done.returncode and "no crontab" not in done.stderr:
        raise UsageError(f"`crontab -l` failed ({one_line(done.stderr, 200)})")
    return done.stdout


def _is_the_systems(program: str) -> bool:
    return os.path.dirname(program) in os.defpath.split(":")


def _is_the_accounts_home() -> bool:
    """The system's crontab ignores HOME, so it would mix the account's jobs into another home."""
    try:
        return os.path.samefile(pwd.getpwuid(os.getuid()).pw_dir, os.path.expanduser("~"))
    except (KeyError, OSError):
        return False


def read(text: str, name: str, errors: list[str]) -> list[Agent]:
    agents, variables = [], {}
    for number, line in enumerate(text.split("\n"), 1):
        line, place = line.lstrip(), f"{name}, line {number}"
        if found := _VARIABLE.fullmatch(line.rstrip()):
            variables[found[1]] = found[3]
        elif found := _ENTRY.fullmatch(line):
            # The system's crontabs name a user before the command.
            command = found[2].split(None, 1)[-1] if name.startswith("/etc/") else found[2]
            agents.append(_agent(place, " ".join(found[1].split()), command, variables))
        elif line and not line.startswith("#"):
            errors.append(f"{place}, is no crontab line; write a schedule and then a command")
    return agents


def _agent(place: str, when: str, written: str, variables: dict[str, str]) -> Agent:
    # The first % ends the command. The rest is its stdin, in which each % is a line end.
    command, *lines = (part.replace("\\%", "%") for part in re.split(r"(?<!\\)%", written))
    agent = Agent(
        "cron",
        digest(when, written.strip()),
        place,
        [variables.get("SHELL", "/bin/sh"), "-c", command.strip()],
        variables.get("HOME") or supervisor.inherited_env()["HOME"],
        {name: value for name, value in variables.items() if name not in _FOR_CRON},
        stdin="\n".join(lines) or None,
        target=f"{when} {written}",
    )
    if when != "@reboot":
        translate = functools.partial(calendars.from_cron, when, variables.get("CRON_TZ"))
        agent.translate_schedule(translate, f'"{when}"')
    agent.note_triggers(["@reboot"] if when == "@reboot" else [])
    if lines:
        agent.notes.append("Cron ends a command at a bare %, and sends the rest to its stdin.")
    if variables.get("MAILTO"):
        agent.notes.append("MAILTO is left out; add a [notify] table to get a message.")
    return agent
