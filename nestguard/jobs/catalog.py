"""The jobs of a configuration, and the request that runs one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from nestguard.config.schema import argv_of
from nestguard.config.settings import FILE_NAME, Settings
from nestguard.policy.outcomes import WrongCall
from nestguard.policy.runs import Kind
from nestguard.policy.units import parse_label
from nestguard.supervisor import engine
from nestguard.supervisor.plan import parsed
from nestguard.supervisor.request import Request

CONFIG_VARIABLE = "NESTGUARD_CONFIG"


def label_of(name: str) -> str:
    return parsed("the job's name", name, parse_label) or name


def named(settings: Settings, name: str) -> str:
    """The label of a job that exists."""
    if (label := label_of(name)) in settings.job_names:
        return label
    from difflib import get_close_matches

    if not settings.files:
        raise WrongCall(
            f"there is no {FILE_NAME} here or above, so no job {label!r}; "
            f"change to its folder, set {CONFIG_VARIABLE}, or run `nestguard init`"
        )
    nearest = get_close_matches(label, settings.job_names, 1)
    mend = f"did you mean {nearest[0]}?" if nearest else f"add a [jobs.{label}] table"
    raise WrongCall(f"{settings.files[-1]} has no job {label!r}; {mend}")


def scheduled(settings: Settings) -> list[str]:
    return [name for name in settings.job_names if settings.job(name).schedule]


def file_of(settings: Settings, name: str) -> str:
    return str(settings.stated(name)["file"])


def folder_of(settings: Settings, name: str) -> str:
    return settings.job(name).cwd or os.path.dirname(file_of(settings, name))


def prepare(settings: Settings, name: str, *, dry_run: bool = False) -> Request:
    """Points this process at the job's own file, so that it runs alike from every folder."""
    os.environ[CONFIG_VARIABLE] = file_of(settings, name)
    command = settings.job(name).command
    kind, argv = (Kind.EXEC, argv_of(command)) if command else (Kind.CLAUDE, ["-p"])
    folder = folder_of(settings, name)
    return Request(kind, name, argv, {"cwd": folder, "dry_run": dry_run}, exclusive=True)


def obstacle(settings: Settings, name: str) -> str | None:
    """Why a run of the job would be refused before it starts, found at no cost."""
    with variable(CONFIG_VARIABLE, None):
        result = engine.run(prepare(settings, name, dry_run=True))
    return None if result.ok else result.reason


@contextlib.contextmanager
def variable(name: str, value: str | None) -> Iterator[None]:
    """Give this process another value for a while. None unsets it."""

    def put(value: str | None) -> None:
        os.environ.pop(name, None)
        if value is not None:
            os.environ[name] = value

    before = os.environ.get(name)
    put(value)
    try:
        yield
    finally:
        put(before)
