"""Installing jobs in the place of their old agents."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from nestguard.config.settings import Settings
from nestguard.jobs import bypasses
from nestguard.jobs.importing.agents import printable
from nestguard.jobs.importing.origins import Double
from nestguard.jobs.importing.secrets import HIDDEN
from nestguard.jobs.scheduler import Scheduler, SchedulerError, Unit
from nestguard.policy.outcomes import Cause, Refusal, UsageError


def require_working(settings: Settings, name: str) -> None:
    """An agent that works is not turned off for a job that is known not to."""
    job = settings.job(name)
    if HIDDEN in str((job.prompt, job.command, job.claude_args)):
        raise UsageError(f"[jobs.{name}] still holds {HIDDEN}; replace that first")
    for problem, fix in bypasses.find(settings, name):
        raise UsageError(f"{name} cannot take the place of its old agent yet: {problem}; {fix}")


def install(
    target: Scheduler, units: Sequence[Unit], doubles: Mapping[str, Sequence[Double]]
) -> Iterator[str]:
    """Says each step. An old agent is turned off only once all its jobs are installed.

    After a failure, the new jobs whose old agents are still on are uninstalled again.
    """
    waiting, before = {unit.name for unit in units}, target.installed()
    for double in (each for unit in units for each in doubles.get(unit.name, ())):
        if missing := [name for name in double.jobs if name not in {*waiting, *before}]:
            raise UsageError(f"{double.agent.place} also runs {missing[0]}; install both together")
        _require_idle(double)
    doubled: list[str] = []
    try:
        for unit in units:
            state = "installed" if target.install(unit) else "unchanged"
            waiting.discard(unit.name)
            if doubles.get(unit.name) and unit.name not in before:
                doubled.append(unit.name)
            yield f"{state} {unit.name} ({target.paths(unit.name)[-1]})"
            for double in doubles.get(unit.name, ()):
                if waiting.isdisjoint(double.jobs):
                    said = _turn_off(double)
                    doubled = [name for name in doubled if name not in double.jobs]
                    yield said
    except Refusal:
        for name in doubled:
            target.uninstall(name)
            yield f"uninstalled {name} again, because its old agent is still on"
        raise


def _require_idle(double: Double) -> None:
    agent = double.agent
    if double.scheduler and double.scheduler.is_running(agent.target or agent.label):
        raise Refusal(Cause.OVERLAP, f"{agent.place} is running; wait for it, and try again")


def _turn_off(double: Double) -> str:
    agent, scheduler = double.agent, double.scheduler
    assert scheduler is not None
    _require_idle(double)  # It may have started in the meantime.
    back = scheduler.how_to_turn_on(agent.label, agent.place)
    try:
        scheduler.turn_off(agent.label)
    except SchedulerError as error:
        raise SchedulerError(f"{agent.place} is still on: {error}") from None
    said = f"turned off {agent.place} and kept the file"
    return printable(f"{said}; to go back, uninstall the job and run `{back}`")
