"""An old agent: whatever a scheduler starts, in the same terms for every scheduler."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

from nestguard import supervisor
from nestguard.config import platform
from nestguard.jobs.scripts import shell
from nestguard.jobs.scripts.calls import Reading
from nestguard.policy.schedules import for_launchd

# Starts a note without which the job does not do what the agent did.
TO_DO = "TO DO: "
_FROM_SCHEDULER = {"HOME", "USER", "LOGNAME"}
_DEFAULT_PATH = {
    "launchd": "/usr/bin:/bin:/usr/sbin:/sbin",
    "systemd": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "cron": "/usr/bin:/bin",
}


def printable(text: str) -> str:
    """On one line, and fit for a TOML comment."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


@dataclass
class Agent:
    scheduler: Literal["launchd", "systemd", "cron"]
    # What its scheduler calls it. For a crontab line, a digest.
    label: str
    # Its file, with the line of a crontab.
    place: str
    argv: list[str]
    folder: str
    env: dict[str, str]
    stdin: str | None = None
    schedule: str | None = None
    when: str | None = None
    timeout: float | None = None
    is_disabled: bool = False
    # The service that a systemd timer starts, or the text of a crontab line.
    target: str = ""
    notes: list[str] = field(default_factory=list)

    @property
    def identity(self) -> str:
        return printable(f"{self.scheduler} {self.label}").strip()

    @property
    def whole_env(self) -> dict[str, str]:
        """With what its scheduler sets."""
        ours = supervisor.inherited_env()
        given = {name: value for name, value in ours.items() if name in _FROM_SCHEDULER}
        return {**given, "PATH": _DEFAULT_PATH[self.scheduler], **self.env}

    @functools.cached_property
    def reading(self) -> Reading:
        return shell.read(self.argv, self.folder, self.whole_env, self.stdin)

    @property
    def own_name(self) -> str:
        """The label that it gives its runs, else the last part of its own. Cron has none."""
        labels = {call.label for call in self.reading.calls}
        if len(labels) == 1 and (label := labels.pop()) and label.isprintable():
            return label
        if self.scheduler == "cron":
            return ""
        name = re.sub(r"(?i)\.(service|timer)$", "", self.label)
        parts = name.split(".")
        has_domain = len(parts) > 2 and len(parts[0]) <= 3
        return "-".join(parts[2:] if has_domain else parts[1:] or parts)

    def to_do(self, text: str) -> None:
        self.notes.append(TO_DO + text)

    def translate_schedule(self, translate: Callable[[], str], written: str) -> None:
        """`translate` raises a ValueError that says why there is no exact schedule."""
        try:
            schedule = translate()
            if "launchd" in (self.scheduler, platform.scheduler_name()):
                for_launchd(schedule)  # Else it would fail `job install --all`.
            self.schedule = schedule
        except ValueError as error:
            self.to_do(f"add a schedule. {written} was not translated: {error}.")

    def note_interval(self) -> None:
        if self.schedule:
            self.notes.append("The interval is the same, but the runs now follow the clock.")

    def note_logs(self, paths: Iterable[str]) -> None:
        if logs := [path for path in dict.fromkeys(paths) if path and path != os.devnull]:
            self.notes.append(f"Nothing goes to {' or '.join(logs)} now; use `nestguard logs`.")

    def note_triggers(self, keys: Iterable[str]) -> None:
        if names := ", ".join(keys):
            self.notes.append(
                f"Left out, since only a schedule starts a job: {names}. To react to a change, "
                "use a frequent schedule and `when`; or call `nestguard job run`."
            )
        if not self.schedule and not any(note.startswith(TO_DO) for note in self.notes):
            self.to_do('add a schedule, such as schedule = "0 7 * * 3".')

    def note_others(self, keys: Iterable[str]) -> None:
        if names := ", ".join(sorted(keys)):
            self.notes.append(f"Not translated, so check that the job runs without: {names}.")
