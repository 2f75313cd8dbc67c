"""A job as a launch agent of the logged-in user."""

from __future__ import annotations

import os
import plistlib
import re
import subprocess
import time
from pathlib import Path
from shlex import quote

from nestguard.config import paths
from nestguard.jobs.scheduler import (
    MARK,
    STOP_SECONDS,
    Scheduler,
    SchedulerError,
    Unit,
    log_file,
    log_folder,
    slug,
)
from nestguard.policy import schedules
from nestguard.supervisor import wait_until

# launchctl's exit codes, as users report them; its manual lists none.
_BUSY = (5, 37)
_IN_PROGRESS = (36, 37)
_NOT_LOADED = (3, 113)
_NO_GUI_DOMAIN = (112, 125)
BOOTOUT_SECONDS = 5
RETRY_PAUSES = (0.2, 0.5, 1)


class Launchd(Scheduler):
    name = "launchd"
    control = ("launchctl",)

    def __init__(self) -> None:
        self.folder = Path.home() / "Library" / "LaunchAgents"
        self.domain = f"gui/{os.getuid()}"

    def _label(self, job: str) -> str:
        return f"nestguard.{slug(job)}"

    def _target(self, job: str) -> str:
        return f"{self.domain}/{self._label(job)}"

    def paths(self, job: str) -> list[Path]:
        return [self.folder / f"{self._label(job)}.plist"]

    def render(self, unit: Unit) -> list[str]:
        # No KeepAlive or RunAtLoad, which would start paid runs outside the schedule. No
        # WorkingDirectory, since launchd fails in silence when that is gone.
        agent = {
            "Label": self._label(unit.name),
            "ProgramArguments": unit.argv,
            "EnvironmentVariables": unit.env,
            "StartCalendarInterval": schedules.for_launchd(unit.schedule),
            "StandardOutPath": log_file(unit.home, unit.name),
            "StandardErrorPath": log_file(unit.home, unit.name),
            "ExitTimeOut": STOP_SECONDS,
            # Else reading a file that iCloud or Dropbox has evicted fails.
            "MaterializeDatalessFiles": True,
        }
        text = plistlib.dumps(agent, sort_keys=False).decode()
        return [text.replace("<plist ", f"<!-- {MARK} -->\n<plist ", 1)]

    def parse(self, text: str) -> Unit:
        agent = plistlib.loads(text.encode())
        return Unit(agent["ProgramArguments"], agent["EnvironmentVariables"])

    def prepare(self, unit: Unit) -> None:
        paths.make_private_folder(log_folder(unit.home))
        os.close(paths.private(log_file(unit.home, unit.name), os.O_CREAT | os.O_WRONLY))

    def is_loaded(self, job: str) -> bool:
        return self.call("print", self._target(job)).returncode == 0

    def load(self, job: str) -> None:
        # A disabled label cannot be loaded. If this fails, bootstrap says why.
        self.call("enable", self._target(job))
        for pause in (0, *RETRY_PAUSES):
            time.sleep(pause)
            done = self.call("bootstrap", self.domain, str(self.paths(job)[0]))
            if done.returncode not in _BUSY:
                break
        self.require(done)

    def unload(self, job: str) -> None:
        self._boot_out(self._target(job))

    def _boot_out(self, target: str) -> None:
        done = self.call("bootout", target)
        self.require(done, *_NOT_LOADED, *_NO_GUI_DOMAIN, *_IN_PROGRESS)
        # bootout returns before the label is gone.
        deadline = time.monotonic() + BOOTOUT_SECONDS
        wait_until(lambda: self.call("print", target).returncode != 0, deadline)

    def is_running(self, label: str) -> bool:
        said = self.call("print", f"{self.domain}/{label}").stdout
        return re.search(r"(?m)^\s*pid = \d", said) is not None

    def is_off(self, label: str) -> bool:
        # Before macOS 13 the word was "true".
        disabled = rf'"{re.escape(label)}" => (disabled|true)'
        if not re.search(disabled, self.answer("print-disabled", self.domain)):
            return False
        return self.call("print", f"{self.domain}/{label}").returncode != 0

    def turn_off(self, label: str) -> None:
        # Disabling comes first, since undoing a bootout would start an agent with RunAtLoad.
        self.require(self.call("disable", target := f"{self.domain}/{label}"))
        try:
            self._boot_out(target)
        except SchedulerError:
            self.call("enable", target)
            raise

    def how_to_turn_off(self, label: str) -> str:
        target = quote(f"{self.domain}/{label}")
        return f"launchctl disable {target} && launchctl bootout {target}"

    def how_to_turn_on(self, label: str, path: str) -> str:
        target = quote(f"{self.domain}/{label}")
        return f"launchctl enable {target} && launchctl bootstrap {self.domain} {quote(path)}"

    def hint(self, done: subprocess.CompletedProcess[str]) -> str:
        if done.returncode in _NO_GUI_DOMAIN:
            return "launch agents need a desktop session, so log in at the Mac and try again"
        return f"`launchctl error {done.returncode}` says more"
