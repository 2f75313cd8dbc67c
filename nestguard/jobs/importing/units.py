"""Reading a systemd service with its timers."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from nestguard import supervisor
from nestguard.config.text import read_text
from nestguard.jobs.importing import calendars
from nestguard.jobs.importing.agents import Agent
from nestguard.jobs.scheduler import MARK
from nestguard.jobs.scripts.calls import content_of, small_text
from nestguard.jobs.scripts.words import with_escapes
from nestguard.policy.outcomes import UsageError
from nestguard.policy.units import read_duration

_COMMANDS = ("ExecStartPre", "ExecStart", "ExecStartPost")
_INTERVALS = ("OnUnitActiveSec", "OnUnitInactiveSec")
_TRIGGERS = ("OnBootSec", "OnStartupSec", "OnActiveSec")
_TIMEOUTS = ("TimeoutStartSec", "TimeoutSec", "RuntimeMaxSec")
_LOGS = ("StandardOutput", "StandardError")
_KNOWN = {
    *(*_COMMANDS, *_INTERVALS, *_TRIGGERS, *_TIMEOUTS, *_LOGS, "OnCalendar", "Unit", "Restart"),
    *("ExecCondition", "Persistent"),
    *("Environment", "EnvironmentFile", "WorkingDirectory", "StandardInput"),
    # These change nothing that matters to a job.
    *("AccuracySec", "After", "Description", "Documentation", "KillMode", "Nice", "Type"),
    *("SyslogIdentifier", "TimeoutStopSec", "WantedBy", "Wants"),
}
_QUOTED = r"""\"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'"""
# A line of variables that means the same to a shell and to systemd.
_SHELL_LINE = rb"""\s*(#.*)?(?<!\\)|[A-Za-z_]\w*=([\w@%+=:,./?-]*|'[^']*'|"[^"$`\\]*")[ \t]*"""


class _Unit(dict[str, list[str]]):
    """Each key's values, from the unit's file and its drop-ins."""

    def __init__(self, path: Path) -> None:
        template = path.with_name(re.sub(r"@.*\.", "@.", path.name))
        self.path = path if path.exists() else template
        drop_ins = [file for each in {template, path} for file in Path(f"{each}.d").glob("*.conf")]
        files = [self.path, *sorted(drop_ins, key=lambda file: file.name)]
        text = "\n".join(read_text(str(file)) for file in files)
        self.is_ours = MARK in text
        env = supervisor.inherited_env()
        instance = path.stem.partition("@")[2]
        specifiers = {
            "%": "%",
            "h": env["HOME"],
            "u": env.get("USER", ""),
            "U": str(os.getuid()),
            "n": path.name,
            "N": path.stem,
            "p": path.stem.partition("@")[0],
            "i": instance,
            "I": with_escapes(instance.replace("-", "/")),
            "E": env.get("XDG_CONFIG_HOME") or f"{env['HOME']}/.config",
            "t": env.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}",
        }
        text = re.sub(r"(?m)^[ \t]*[#;].*\n?", "", text).replace("\\\n", " ")
        self.unknown_specifiers = set(re.findall("%([A-Za-z%])", text)) - specifiers.keys()
        for key, value in re.findall(r"(?m)^[ \t]*(\w+)[ \t]*=(.*)$", text):
            value = re.sub("%(.)", lambda found: specifiers.get(found[1], found[0]), value.strip())
            self[key] = [*self[key], value] if value else []

    def __missing__(self, key: str) -> list[str]:
        return []

    def last(self, key: str) -> str:
        return self[key][-1] if self[key] else ""


def read(path: Path) -> list[Agent]:
    """One agent for each timer, or one without a schedule for a service that has none."""
    if path.suffix == ".timer":
        timers = [path] if not path.stem.endswith("@") else list(_timers(path.parent))
        timers = [timer for timer in timers if timer.name.startswith(path.stem)]
        return [agent for timer in timers for agent in _agents(_service_of(timer), timer)]
    agents: list[Agent] = []
    for timer in _timers(path.parent):
        try:
            service = _service_of(timer)
        except UsageError:
            continue  # It is named when it is read itself.
        if path.name in (service.name, re.sub(r"@.*\.", "@.", service.name)):
            agents += _agents(service, timer)
    return agents or list(_agents(path, None))


def _timers(folder: Path) -> Iterator[Path]:
    """With the instances of templates, which exist only as links."""
    names = {path.name for each in ("*.timer", "*.wants/*@*.timer") for path in folder.glob(each)}
    return (folder / name for name in sorted(names) if not name.endswith("@.timer"))


def _service_of(timer: Path) -> Path:
    return timer.parent / (_Unit(timer).last("Unit") or f"{timer.stem}.service")


def _agents(service_path: Path, timer_path: Path | None) -> Iterator[Agent]:
    service = _Unit(service_path)
    if service.is_ours or not service["ExecStart"]:
        return
    folder = os.path.expanduser(service.last("WorkingDirectory").lstrip("-") or "~")
    label = (timer_path or service_path).name
    agent = Agent("systemd", label, str(service.path), [], folder, {}, target=service_path.name)
    files = _variables(agent, service)
    agent.argv = _argv([line for key in _COMMANDS for line in service[key]], agent.whole_env)
    if files:
        sources = "".join(f". {shlex.quote(file)} && " for file in files)
        agent.argv = ["/bin/sh", "-c", f"set -a && {sources}{shlex.join(agent.argv)}"]
    if conditions := service["ExecCondition"]:
        agent.when = f"{shlex.join(_argv(conditions, agent.whole_env))} || exit 1"
    if (stdin := service.last("StandardInput")).startswith("file:"):
        agent.stdin = content_of(stdin.removeprefix("file:"))
    agent.timeout = next(filter(None, (_seconds(service.last(key)) for key in _TIMEOUTS)), None)
    timer = _Unit(timer_path) if timer_path else service
    _schedule(agent, timer)
    triggers = [key for key in _TRIGGERS if timer[key]]
    if service.last("Restart") not in ("", "no"):
        triggers.append("Restart")
    agent.note_triggers(triggers)
    if timer.last("Persistent") in ("true", "yes", "on", "1"):
        agent.notes.append("A run that is missed while the machine is off is no longer made up.")
    agent.note_logs(service.last(key).partition(":")[2] for key in _LOGS)
    agent.note_others({*service, *timer} - _KNOWN)
    for letter in sorted(service.unknown_specifiers):
        agent.to_do(f"replace systemd's %{letter} with its value.")
    yield agent


def _words(line: str) -> list[str]:
    def plain(word: str) -> str:
        return with_escapes(re.sub(rf"(\\.)|{_QUOTED}", lambda q: "".join(q.groups("")), word))

    return [plain(found[0]) for found in re.finditer(rf"(?:{_QUOTED}|\\.|\S)+", line)]


def _variables(agent: Agent, service: _Unit) -> list[str]:
    """Returns the files that the job can read as it runs, so that their secrets stay in them."""
    lines = [line for key in (*_COMMANDS, "ExecCondition") for line in service[key]]
    named = re.findall(r"\$\{?(\w+)", " ".join(lines))
    files = [path.lstrip("-") for path in service["EnvironmentFile"]]
    files = [file for file in files if small_text(file)]
    is_sourced = all(map(_is_shell, files))
    pairs = [word for line in service["Environment"] for word in _words(line)]
    for path in service["EnvironmentFile"]:
        text = small_text(file := path.lstrip("-"))
        assignment = rf"(?m)^[ \t]*(\w+)[ \t]*=[ \t]*(?:(?:{_QUOTED})|(.*?))[ \t]*$"
        found = re.findall(assignment, text or "")
        if text is None and not path.startswith("-"):
            agent.to_do(f"put the variables of {path} in env; the file cannot be read.")
        elif is_sourced:
            found = [each for each in found if each[0] in named]
        elif text:
            agent.to_do(f"check env for secrets; the variables of {file} had to be copied.")
        pairs += [f"{name}={''.join(value)}" for name, *value in found]
    agent.env.update(pair.partition("=")[::2] for pair in pairs if "=" in pair)
    return files if is_sourced else []


def _is_shell(file: str) -> bool:
    return all(re.fullmatch(_SHELL_LINE, line) for line in Path(file).read_bytes().split(b"\n"))


def _argv(lines: list[str], env: Mapping[str, str]) -> list[str]:
    commands = [_command(line, env) for line in lines]
    if len(commands) == 1:
        return commands[0]
    # After a `-`, a failure does not stop the commands that follow.
    parts = [
        f"{{ {shlex.join(words)} || true; }}" if line.startswith("-") else shlex.join(words)
        for line, words in zip(lines, commands, strict=True)
    ]
    return ["/bin/sh", "-c", " && ".join(parts)]


def _command(line: str, env: Mapping[str, str]) -> list[str]:
    def value(found: re.Match[str]) -> str:
        return env.get(found[1], "") if found[1] else "$"

    words, expanded = _words(line.lstrip("-@:+!")), []
    prefixes = line[: len(line) - len(line.lstrip("-@:+!"))]
    if "@" in prefixes:
        del words[1:2]  # It is the name that the program sees for itself.
    for word in words:
        if ":" in prefixes:
            expanded.append(word)
        elif re.fullmatch(r"\$\w+", word):
            expanded += _words(env.get(word[1:], ""))
        else:
            expanded.append(re.sub(r"\$\$|\$\{(\w+)\}", value, word))
    if not expanded:
        raise UsageError(f"a unit has the empty command {line!r}; correct it")
    return expanded


def _seconds(text: str) -> float | None:
    """To systemd, M is a month."""
    return float(text) if text.isdecimal() else read_duration(text.replace("M", "mo"))


def _schedule(agent: Agent, timer: _Unit) -> None:
    written = [f"{key}={value}" for key in ("OnCalendar", *_INTERVALS) for value in timer[key]]
    if (expressions := timer["OnCalendar"]) and len(expressions) == len(written):
        agent.translate_schedule(lambda: calendars.from_systemd(expressions), ", ".join(written))
    elif len(written) == 1 and (interval := timer.last("OnUnitActiveSec")):
        seconds = _seconds(interval) or 0
        agent.translate_schedule(lambda: calendars.from_interval(seconds), written[0])
        agent.note_interval()
    elif written:
        agent.to_do(f"add a schedule. Cron has nothing like {' with '.join(written)}.")
