"""The jobs of a configuration, and the request that runs one."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from difflib import get_close_matches
from shutil import which

from nestguard import supervisor
from nestguard.config.load import FILE_NAME
from nestguard.config.settings import Job, Settings, argv_of
from nestguard.policy.outcomes import UsageError
from nestguard.policy.runs import Kind
from nestguard.policy.units import parse_label
from nestguard.supervisor import Options, Request, parsed

CONFIG_VARIABLE = "NESTGUARD_CONFIG"
# Every run finds these on its PATH.
_SHIMMED = ("claude", "nestguard")


def label_of(name: str) -> str:
    return parsed("the job's name", name, parse_label) or name


def named(settings: Settings, name: str) -> str:
    """The label of a job that exists."""
    if (label := label_of(name)) in settings.job_names:
        return label
    if not settings.files:
        raise UsageError(
            f"there is no {FILE_NAME} here or above, so no job {label!r}; "
            f"change to its folder, set {CONFIG_VARIABLE}, or run `nestguard init`"
        )
    nearest = get_close_matches(label, settings.job_names, 1)
    fix = f"did you mean {nearest[0]}?" if nearest else f"add a [jobs.{label}] table"
    raise UsageError(f"{settings.files[-1]} has no job {label!r}; {fix}")


def scheduled(settings: Settings) -> list[str]:
    return [name for name in settings.job_names if settings.job(name).schedule]


def has_work(job: Job) -> bool:
    """A table without any only holds settings for the runs of its label."""
    return bool(job.prompt or job.prompt_file or job.brief or job.command)


def file_of(settings: Settings, name: str) -> str:
    return str(settings.stated(name)["file"])


def folder_of(settings: Settings, name: str) -> str:
    return settings.job(name).cwd or os.path.dirname(file_of(settings, name))


def prepare(settings: Settings, name: str, *, dry_run: bool = False) -> Request:
    """Points this process at the job's own file, so that it runs alike from every folder."""
    os.environ[CONFIG_VARIABLE] = file_of(settings, name)
    job, verdict = settings.job(name), None
    if not has_work(job):
        fix = "give it a prompt, prompt_file, brief or command"
        verdict = UsageError(f"[jobs.{name}] has nothing to run; {fix}").verdict
    kind, argv = (Kind.EXEC, argv_of(job.command)) if job.command else (Kind.CLAUDE, ["-p"])
    options = Options(cwd=folder_of(settings, name), dry_run=dry_run)
    return Request(kind, name, argv, options, exclusive=True, when=job.when, verdict=verdict)


def why_cannot_run(settings: Settings, name: str, path: str | None = None) -> str | None:
    """Why a run of the job could not start, found at no cost. `path` stands for our PATH."""
    with temporary_env(CONFIG_VARIABLE, None):
        result = supervisor.supervise(prepare(settings, name, dry_run=True))
    if not result.ok:
        return " ".join([result.reason, *result.output.splitlines()])
    missing = (_missing_program(settings, name, key, path) for key in ("when", "command"))
    return next(filter(None, missing), None)


def _missing_program(settings: Settings, name: str, key: str, path: str | None) -> str | None:
    command = getattr(settings.job(name), key)
    if isinstance(command, str):
        # Of a shell line, only a plain path at its start is surely a program.
        command = re.findall(r"^\s*([\w.-]*/[\w./-]+)(?:\s|$)", command)
    if not command or (program := command[0]) in _SHIMMED:
        return None
    if "/" in program:
        program = os.path.join(folder_of(settings, name), program.removeprefix("./"))
    if which(program, path=(settings.secret("env", name) or {}).get("PATH", path)):
        return None
    what = "its command" if key == "command" else f"its `{key}` command"
    if "/" in program and os.path.isfile(program):
        return f"{what} {program} is not executable; run chmod +x on it"
    return f"{what} {program} was not found; correct it"


@contextlib.contextmanager
def temporary_env(name: str, value: str | None) -> Iterator[None]:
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
