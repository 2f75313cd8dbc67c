"""Which old agents do the work of which jobs."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from nestguard.config.settings import Settings, argv_of
from nestguard.config.text import parse_toml, read_text
from nestguard.jobs import catalog
from nestguard.jobs.importing.agents import Agent, printable
from nestguard.jobs.importing.secrets import Secrets
from nestguard.jobs.importing.tables import ORIGIN
from nestguard.jobs.launchd import Launchd
from nestguard.jobs.scheduler import Scheduler
from nestguard.jobs.scripts.calls import content_of
from nestguard.jobs.systemd import Systemd
from nestguard.policy.outcomes import UsageError
from nestguard.policy.units import parse_label

# A shorter prompt could belong to any agent.
MIN_PROMPT_CHARS = 20


def imported(settings: Settings) -> dict[str, list[str]]:
    """The jobs that were imported from each agent, by its identity."""
    jobs: dict[str, list[str]] = {}
    for path in settings.files:
        name = None
        for line in map(str.strip, read_text(path).split("\n")):
            if line.startswith("[jobs."):
                with contextlib.suppress(UsageError, ValueError):
                    name = parse_label(next(iter(parse_toml(line, path)["jobs"])))
            elif line.startswith(ORIGIN) and name:
                jobs.setdefault(line.removeprefix(ORIGIN), []).append(name)
    return jobs


class Double(NamedTuple):
    """An old agent that would run a job a second time."""

    agent: Agent
    # Only then is it ever turned off.
    is_sure: bool
    # All the jobs that were imported from it.
    jobs: Sequence[str]

    @property
    def scheduler(self) -> Scheduler | None:
        return {"launchd": Launchd(), "systemd": Systemd()}.get(self.agent.scheduler)

    @property
    def can_be_replaced(self) -> bool:
        return self.is_sure and self.scheduler is not None

    @property
    def text(self) -> str:
        return printable(f"{self.agent.place} {'runs' if self.is_sure else 'seems to run'} it too")

    @property
    def fix(self) -> str:
        if self.scheduler is None:
            line = Secrets(self.agent.env, [self.agent.target]).hidden(self.agent.target)
            return f"run `crontab -e`, and remove this line: {printable(line)}"
        by_hand = f"run `{printable(self.scheduler.how_to_turn_off(self.agent.label))}`"
        return f"install it with --replace, or {by_hand}" if self.is_sure else f"if so, {by_hand}"


class Doubles:
    def __init__(self, settings: Settings, agents: Sequence[Agent]) -> None:
        self._settings, self._imported = settings, imported(settings)
        self._agents = [agent for agent in agents if not agent.is_disabled]

    def of(self, name: str) -> list[Double]:
        has_origin = any(name in jobs for jobs in self._imported.values())
        doubles = []
        for agent in self._agents:
            jobs = self._imported.get(agent.identity, [])
            if name in jobs:
                doubles.append(Double(agent, True, jobs))
            elif not jobs and self._resembles(agent, name):
                is_sure = not has_origin and self._is_the_same(agent, name)
                doubles.append(Double(agent, is_sure, [name]))
        return doubles

    def same_as(self, agent: Agent) -> str | None:
        """The job that does this agent's work already."""
        names = (name for name in self._settings.job_names if self._is_the_same(agent, name))
        return next(iter(self._imported.get(agent.identity, names)), None)

    def _is_the_same(self, agent: Agent, name: str) -> bool:
        """The same work, in the same folder, at the same times."""
        job, call = self._settings.job(name), agent.reading.only_call
        if not job.schedule or job.schedule != agent.schedule:
            return False
        if agent.reading.jobs == [name] and not agent.reading.calls:
            return True
        folder = os.path.realpath(catalog.folder_of(self._settings, name))
        if job.command:
            return argv_of(job.command) == agent.argv and folder == os.path.realpath(agent.folder)
        prompt = content_of(job.prompt_file) if job.prompt_file else job.prompt or ""
        if call is None or not prompt or (call.line.prompt or call.stdin or "") != prompt:
            return False
        return os.path.isdir(call.folder) and folder == os.path.realpath(call.folder)

    def _resembles(self, agent: Agent, name: str) -> bool:
        job, reading = self._settings.job(name), agent.reading
        prompt = (job.prompt or "").strip()
        command = job.command.split() if isinstance(job.command, str) else job.command or []
        folder = catalog.folder_of(self._settings, name)
        files = {os.path.normpath(os.path.join(folder, word)) for word in command[:2]}
        prompts = [call.prompt for call in reading.calls] if len(prompt) >= MIN_PROMPT_CHARS else []
        return bool(
            re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", agent.label)
            or name in (*reading.jobs, *(call.label for call in reading.calls))
            or any(prompt in each for each in prompts)
            or files & {script.file for script in reading.scripts}
            or self._is_the_same(agent, name)
        )
