"""A job as a service and a timer of the user's systemd."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
from pathlib import Path

from nestguard.jobs.scheduler import MARK, STOP_SECONDS, Scheduler, Unit, slug
from nestguard.policy import schedules

# systemd rejects or expands these in a program's path, though not in its arguments.
_ODD_IN_PROGRAM = re.compile(r"""["'\\$]""")
_ENV = "/usr/bin/env"


def _quoted(word: str) -> str:
    if re.fullmatch(r"[\w/.:=-]+", word, re.A):
        return word
    return '"' + re.sub(r'["\\]', r"\\\g<0>", word).replace("%", "%%") + '"'


def _values(text: str, key: str) -> list[str]:
    lines = re.findall(rf"(?m)^{key}=(.*)$", text)
    return [word.replace("%%", "%") for line in lines for word in shlex.split(line)]


class Systemd(Scheduler):
    name = "systemd"
    control = ("systemctl", "--user")

    def __init__(self) -> None:
        configs = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
        self.folder = Path(configs, "systemd", "user")

    def paths(self, job: str) -> list[Path]:
        return [self.folder / f"nestguard-{slug(job)}.{kind}" for kind in ("service", "timer")]

    def _timer(self, job: str) -> str:
        return self.paths(job)[1].name

    def render(self, unit: Unit) -> list[str]:
        argv = [_ENV, *unit.argv] if _ODD_IN_PROGRAM.search(unit.argv[0]) else unit.argv
        head = [f"# {MARK}", "[Unit]", f"Description=nestguard job {slug(unit.name)}", ""]
        service = [
            "[Service]",
            "Type=oneshot",
            "ExecStart=" + " ".join(_quoted(word.replace("$", "$$")) for word in argv),
            *(f"Environment={_quoted(f'{name}={value}')}" for name, value in unit.env.items()),
            "Restart=no",
            "# nestguard stops its own tree. Its watchdog must outlive it to report a kill.",
            "KillMode=process",
            f"TimeoutStopSec={STOP_SECONDS}",
        ]
        # Not Persistent, with which a changed schedule can start a paid run at once.
        timer = [
            "[Timer]",
            *(f"OnCalendar={line}" for line in schedules.for_systemd(unit.schedule)),
            "AccuracySec=1s",
            "",
            "[Install]",
            "WantedBy=timers.target",
        ]
        return ["\n".join([*head, *lines, ""]) for lines in (service, timer)]

    def parse(self, text: str) -> Unit:
        argv = [word.replace("$$", "$") for word in _values(text, "ExecStart")]
        env = dict(word.split("=", 1) for word in _values(text, "Environment"))
        return Unit(argv[1:] if argv[0] == _ENV else argv, env)

    def is_loaded(self, job: str) -> bool:
        checks = ("is-active", "is-enabled")
        return all(self.call(check, self._timer(job)).returncode == 0 for check in checks)

    def load(self, job: str) -> None:
        self.require(self.call("daemon-reload"))
        done = self.call("enable", "--now", self._timer(job))
        if done.returncode:
            # It may have been enabled before it failed to start.
            self.call("disable", self._timer(job))
        self.require(done)

    def unload(self, job: str) -> None:
        if self.paths(job)[1].exists():
            self.require(self.call("disable", "--now", self._timer(job)))

    def is_running(self, label: str) -> bool:
        state = self.call("is-active", label).stdout.strip()
        return state in ("active", "activating", "deactivating", "reloading")

    def is_off(self, label: str) -> bool:
        is_disabled = self.answer("is-enabled", label).strip() in ("disabled", "masked")
        return is_disabled and not self.is_running(label)

    def turn_off(self, label: str) -> None:
        done = self.call("disable", "--now", label)
        if done.returncode:
            # It may have been disabled before it failed to stop.
            self.call("enable", "--now", label)
        self.require(done)

    def how_to_turn_off(self, label: str) -> str:
        return shlex.join([*self.control, "disable", "--now", label])

    def how_to_turn_on(self, label: str, path: str) -> str:
        # Disabling also removes the link to a unit that is kept in another folder.
        files = (self.folder / label, Path(path))
        linked = [str(file.resolve()) for file in files if file.is_symlink()]
        enable = shlex.join([*self.control, "enable", "--now", label])
        return f"{shlex.join([*self.control, 'link', *linked])} && {enable}" if linked else enable

    def after_removal(self) -> None:
        self.require(self.call("daemon-reload"))

    def hint(self, done: subprocess.CompletedProcess[str]) -> str:
        if "bus" in done.stderr:
            return "start your user's systemd with `loginctl enable-linger`, or use cron"
        return "`journalctl --user -e` says more"
