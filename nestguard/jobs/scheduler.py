"""What launchd and systemd have in common: a job's unit, and changing its files safely."""

from __future__ import annotations

import abc
import contextlib
import errno
import os
import re
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from nestguard import supervisor
from nestguard.config import paths
from nestguard.config.settings import Settings
from nestguard.jobs import catalog
from nestguard.policy.outcomes import Cause, Refusal, UsageError, failed, one_line
from nestguard.policy.units import digest
from nestguard.supervisor import PYTHON

# Only files that hold this are ever changed or removed.
MARK = "Written by nestguard job install, which may replace or remove it."
SCHEDULE_VARIABLE = "NESTGUARD_SCHEDULE"
# From SIGTERM to SIGKILL: enough to stop a tree and to tell the owner.
STOP_SECONDS = 30

_SYSTEM_PATH = ("/usr/bin", "/bin", "/usr/sbin", "/sbin")
_CARRIED_PATHS = ("NESTGUARD_CLAUDE", "CLAUDE_CONFIG_DIR", "XDG_CONFIG_HOME")
_CARRIED = ("ANTHROPIC_BASE_URL", "LANG", "SHELL")
_UNWRITABLE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff\ufffe\uffff]")


class Unit(NamedTuple):
    """What a scheduler has to know of a job. None of it is secret."""

    argv: list[str]
    env: dict[str, str]

    @property
    def name(self) -> str:
        return self.argv[-1]

    @property
    def schedule(self) -> str:
        return self.env[SCHEDULE_VARIABLE]

    @property
    def config(self) -> str:
        return self.env[catalog.CONFIG_VARIABLE]

    @property
    def home(self) -> str:
        return self.env["NESTGUARD_HOME"]


def slug(name: str) -> str:
    """A name that every scheduler and file system takes, also one that ignores letter case."""
    plain = re.sub(r"[^a-z0-9_-]+", "-", name.lower()).strip("-")
    if plain == name:
        return name
    return f"{plain}-{digest(name)}".lstrip("-")


def log_folder(home: str) -> str:
    return os.path.join(home, "logs")


def log_file(home: str, name: str) -> str:
    return os.path.join(log_folder(home), f"{slug(name)}.log")


def unit_for(settings: Settings, name: str) -> Unit:
    schedule = settings.job(name).schedule
    if not schedule:
        raise UsageError(f'[jobs.{name}] has no schedule; add one, such as schedule = "0 7 * * 3"')
    argument = ["--", name] if name.startswith("-") else [name]
    unit = Unit(
        [*PYTHON, "nestguard", "job", "run", *argument],
        {
            **_carried(supervisor.inherited_env()),
            "NESTGUARD_HOME": paths.state_home(),
            catalog.CONFIG_VARIABLE: catalog.file_of(settings, name),
            SCHEDULE_VARIABLE: schedule,
        },
    )
    if odd := next(filter(_UNWRITABLE.search, (*unit.argv, *unit.env.values())), None):
        raise UsageError(f"{odd!r} holds a character that a unit file cannot; rename it")
    return unit


def _carried(env: Mapping[str, str]) -> dict[str, str]:
    """The part of the owner's shell that finds the same programs, settings and login."""
    folders = filter(os.path.isabs, (*os.get_exec_path(), *_SYSTEM_PATH))
    carried = {"HOME": env["HOME"], "PATH": ":".join(dict.fromkeys(folders))}
    for name in filter(env.get, _CARRIED_PATHS):
        is_program_name = env[name] == "claude"
        carried[name] = env[name] if is_program_name else _absolute(env[name])
    for name in filter(env.get, _CARRIED):
        # An address with a user or a query may hold a secret.
        if not re.search(r"://.*[@?]", env[name]):
            carried[name] = env[name]
    return carried


def _absolute(path: str) -> str:
    # Not normalised, since Claude Code names its Keychain entry after its folder's spelling.
    return os.path.join(os.getcwd(), os.path.expanduser(path))


def ask(argv: list[str], timeout: int, **options: Any) -> subprocess.CompletedProcess[str]:
    """Another program's answer. Raises OSError if it does not start or does not end."""
    try:
        return subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
            **options,
        )
    except subprocess.TimeoutExpired:
        raise OSError(errno.ETIMEDOUT, f"no answer in {timeout}s") from None


class SchedulerError(Refusal):
    """The scheduler, or its folder, did not do as asked: exit 1."""

    def __init__(self, message: str) -> None:
        super().__init__(Cause.COMMAND, message)
        self.verdict = failed(Cause.COMMAND, message)


class Scheduler(abc.ABC):
    name: str
    #: The program that controls it, with its fixed arguments.
    control: tuple[str, ...]
    folder: Path

    @abc.abstractmethod
    def paths(self, job: str) -> list[Path]:
        """A job's files. The first holds its command."""

    @abc.abstractmethod
    def render(self, unit: Unit) -> list[str]:
        """The text for each of `paths`."""

    @abc.abstractmethod
    def parse(self, text: str) -> Unit:
        """The reverse of `render`, for the first file."""

    @abc.abstractmethod
    def is_loaded(self, job: str) -> bool: ...

    @abc.abstractmethod
    def load(self, job: str) -> None: ...

    @abc.abstractmethod
    def unload(self, job: str) -> None: ...

    @abc.abstractmethod
    def hint(self, done: subprocess.CompletedProcess[str]) -> str:
        """What to do about a call that failed."""

    @abc.abstractmethod
    def is_running(self, label: str) -> bool:
        """This and the four methods after it are for the owner's old agents."""

    @abc.abstractmethod
    def is_off(self, label: str) -> bool:
        """Now and after the next login. False where the scheduler does not say."""

    @abc.abstractmethod
    def turn_off(self, label: str) -> None:
        """After a failure, it is still on."""

    @abc.abstractmethod
    def how_to_turn_off(self, label: str) -> str: ...

    @abc.abstractmethod
    def how_to_turn_on(self, label: str, path: str) -> str: ...

    def prepare(self, unit: Unit) -> None:  # noqa: B027
        """Make what the unit needs before it first starts."""

    def after_removal(self) -> None:  # noqa: B027
        """Called once a job's files are gone."""

    def call(self, *words: str) -> subprocess.CompletedProcess[str]:
        try:
            return ask([*self.control, *words], 2 * STOP_SECONDS)
        except OSError as error:
            raise SchedulerError(
                f"cannot run {self.control[0]} ({error.strerror}); without {self.name}, "
                "call `nestguard job run NAME` from cron"
            ) from None

    def answer(self, *words: str) -> str:
        """Empty on a machine without this scheduler."""
        try:
            return self.call(*words).stdout
        except SchedulerError:
            return ""

    def require(self, done: subprocess.CompletedProcess[str], *harmless: int) -> None:
        if done.returncode not in (0, *harmless):
            raise SchedulerError(
                f"`{' '.join(done.args)}` failed with {done.returncode} "
                f"({one_line(done.stderr or done.stdout, 200)}); {self.hint(done)}"
            )

    def texts(self, unit: Unit) -> dict[Path, str]:
        try:
            return dict(zip(self.paths(unit.name), self.render(unit), strict=True))
        except ValueError as error:
            raise UsageError(f"jobs.{unit.name}.schedule: {error}") from None

    def found(self, job: str) -> dict[Path, str]:
        """A job's files as they stand. Refuses if any is somebody else's."""
        texts = {path: _text(path) for path in self.paths(job) if os.path.lexists(path)}
        for path, text in texts.items():
            if MARK not in text:
                raise UsageError(f"nestguard did not write {path}; move it away, or rename the job")
        return texts

    def installed(self) -> dict[str, Unit]:
        """Our units by job, whichever configuration they came from."""
        units = {}
        for path in sorted(self.folder.glob(f"nestguard*{self.paths('any')[0].suffix}")):
            # A unit that was edited beyond reading is still replaced by `install`.
            with contextlib.suppress(Exception):
                unit = self.parse(text := _text(path))
                is_whole = unit.schedule and unit.config and unit.home
                if MARK in text and is_whole and self.paths(unit.name)[0] == path:
                    units[unit.name] = unit
        return units

    def install(self, unit: Unit) -> bool:
        """Returns whether anything changed. After a failure, all is as it was."""
        job, wanted, before = unit.name, self.texts(unit), self.found(unit.name)
        with self.reporting_errors():
            self.prepare(unit)
            if wanted == before and self.is_loaded(job):
                return False
            if before:
                self.unload(job)
            try:
                self._write(job, wanted)
                self.load(job)
            except (SchedulerError, OSError):
                self._write(job, before)
                if before:
                    with contextlib.suppress(SchedulerError):
                        self.load(job)
                raise
        return True

    def uninstall(self, job: str) -> bool:
        """Returns whether it was installed."""
        if not self.found(job):
            return False
        self.unload(job)
        with self.reporting_errors():
            self._write(job, {})
        self.after_removal()
        return True

    def _write(self, job: str, texts: Mapping[Path, str]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        for path in self.paths(job):
            if path in texts:
                paths.write_atomically(str(path), texts[path].encode(), 0o644)
            else:
                path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            place = error.filename or self.folder
            raise SchedulerError(
                f"cannot write {place}: {error.strerror}; fix that and try again"
            ) from None


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8", "replace")
    except OSError:
        return ""
