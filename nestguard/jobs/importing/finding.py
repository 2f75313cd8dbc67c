"""Finding old agents: the owner's own, or those in the files and folders that are named."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from nestguard.config.text import read_text
from nestguard.jobs.importing import crontabs, plists, units
from nestguard.jobs.importing.agents import Agent
from nestguard.jobs.launchd import Launchd
from nestguard.jobs.systemd import Systemd
from nestguard.policy.outcomes import UsageError

_READERS = {".plist": plists.read, ".service": units.read, ".timer": units.read}


class Found:
    def __init__(self) -> None:
        self._agents: dict[str, Agent] = {}
        #: About what could not be read.
        self.errors: list[str] = []
        #: About what was left out on purpose.
        self.remarks: list[str] = []

    @property
    def agents(self) -> list[Agent]:
        return list(self._agents.values())

    def add(self, agents: Sequence[Agent]) -> None:
        for agent in agents:
            first = self._agents.setdefault(agent.identity, agent)
            if first.place != agent.place:
                self.remarks.append(f"left out {agent.place}: it is the same as {first.place}")

    @contextlib.contextmanager
    def going_on_after_errors(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            self.errors.append(str(error))
        except OSError as error:
            self.errors.append(f"cannot read {error.filename}: {error.strerror}")


def own() -> Found:
    """Those that are on, and that start claude or a job."""
    found = Found()
    for folder in (Launchd().folder, Systemd().folder):
        with found.going_on_after_errors():
            if folder.is_dir():
                _add_folder(found, folder)
    with found.going_on_after_errors():
        agents = crontabs.read(crontabs.own_text(), crontabs.OWN, found.errors)
        found.add(list(filter(_matters, agents)))
    return found


def named(paths: Sequence[str]) -> Found:
    found = Found()
    for path in (Path("/dev/stdin" if each == "-" else each) for each in paths):
        with found.going_on_after_errors():
            if path.is_dir():
                _add_folder(found, path.absolute())
            else:
                _add_file(found, path.absolute())
    return found


def _matters(agent: Agent) -> bool:
    return bool(agent.reading.calls or agent.reading.jobs)


def _is_off(agent: Agent) -> bool:
    """As after `job install --replace`. A copy in another folder is never off."""
    for scheduler in (Launchd(), Systemd()):
        if scheduler.name == agent.scheduler and Path(agent.place).parent == scheduler.folder:
            return scheduler.is_off(agent.label)
    return False


def _read(path: Path, errors: list[str]) -> list[Agent]:
    if reader := _READERS.get(path.suffix.lower()):
        return reader(path)
    if path.is_file():
        with path.open("rb") as file:
            if any(sign in file.peek() for sign in (b"bplist0", b"<plist")):
                return plists.read(path)
    bad_lines: list[str] = []
    agents = crontabs.read(read_text(str(path)), str(path), bad_lines)
    if bad_lines and not agents:
        raise UsageError(f"{path} is no plist, systemd unit or crontab; name one of those")
    errors += bad_lines
    return agents


def _add_folder(found: Found, folder: Path) -> None:
    for path in sorted(folder.iterdir()):
        is_crontab = path.suffix in (".cron", ".crontab", ".tab") or path.stem == "crontab"
        is_crontab |= path.suffix in ("", ".txt") and "cron" in folder.name + path.name
        if path.is_file() and (is_crontab or path.suffix.lower() in _READERS):
            with found.going_on_after_errors():
                for agent in filter(_matters, _read(path, found.errors)):
                    if _is_off(agent):
                        found.remarks.append(f"left out {agent.place}: it is turned off")
                    else:
                        found.add([agent])


def _add_file(found: Found, path: Path) -> None:
    agents = _read(path, found.errors)
    chosen = list(filter(_matters, agents)) or agents
    if not agents:
        found.remarks.append(f"left out {path}: it starts nothing, or nestguard wrote it")
    if others := len(agents) - len(chosen):
        found.remarks.append(f"left out the lines of {path} that do not start claude ({others})")
    for agent in chosen:
        agent.is_disabled |= _is_off(agent)
    found.add(chosen)
