"""The tables that an import adds, and adding them to the file."""

from __future__ import annotations

import itertools
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock

from nestguard import supervisor
from nestguard.claude import history
from nestguard.config import load, paths
from nestguard.config.models import ConfigFile, validate
from nestguard.config.settings import Limits, Settings
from nestguard.config.text import codec, decode, parse_toml
from nestguard.jobs.importing import origins
from nestguard.jobs.importing.finding import Found
from nestguard.jobs.importing.tables import Table, needs_a_list
from nestguard.jobs.scripts import shell
from nestguard.jobs.scripts.calls import Call, is_fixed
from nestguard.policy.outcomes import UsageError


def tables_for(found: Found, settings: Settings) -> dict[str, Table]:
    """By name. What is left out goes into `found.remarks`."""
    doubles = origins.Doubles(settings, [])
    imported = {name for jobs in origins.imported(settings).values() for name in jobs}
    existing = {name.casefold(): name for name in settings.job_names}
    tables: dict[str, Table] = {}
    taken = set(existing)
    for agent in found.agents:
        if name := doubles.same_as(agent) or next(iter(agent.reading.jobs), None):
            found.remarks.append(f"left out {agent.place}: it is the job {name} already")
            continue
        table = Table(agent)
        wanted = table.name_wanted
        if (name := existing.get(wanted.casefold())) and name not in imported:
            found.remarks.append(
                f"left out {agent.place}: [jobs.{name}] exists; to import this too, rename that"
            )
            continue
        names = itertools.chain([wanted], (f"{wanted}-{n}" for n in itertools.count(2)))
        name = next(each for each in names if each.casefold() not in taken)
        taken.add(name.casefold())
        tables[name] = table
    _add_tool_lists(tables)
    return tables


def _add_tool_lists(tables: dict[str, Table]) -> None:
    """With one pass over each of Claude Code's folders."""
    jobs_in: dict[tuple[str, str], dict[str, history.Job]] = {}
    for name, table in tables.items():
        if table.unlisted:
            env = {key: text for key, text in table.unlisted[0].env.items() if is_fixed(text)}
            home = env.get("HOME") or supervisor.inherited_env()["HOME"]
            jobs = jobs_in.setdefault((home, env.get("CLAUDE_CONFIG_DIR", "")), {})
            jobs[name] = _history_job(table.unlisted)
    for (home, folder), jobs in jobs_in.items():
        env = {"HOME": home, "CLAUDE_CONFIG_DIR": folder}
        proposals = history.proposals(jobs, env)
        for name in jobs:
            tables[name].add_tool_list(proposals.get(name))
        parents = [(tables[name], proposal) for name, proposal in proposals.items()]
        for _ in range(Limits().max_depth - 1):
            parents = _add_children(parents, env)


def _history_job(calls: Sequence[Call]) -> history.Job:
    folders = {call.folder for call in calls}
    folder = folders.pop() if len(folders) == 1 else ""
    prompts = [call.prompt for call in calls if needs_a_list(call)]
    return history.Job(prompts, folder if folder and is_fixed(folder) else None)


def _add_children(
    parents: Sequence[tuple[Table, history.Proposal]], env: dict[str, str]
) -> list[tuple[Table, history.Proposal]]:
    """Adds the tools of the runs that past commands started. Returns those runs' proposals."""
    groups: dict[tuple[Table, str], list[Call]] = {}
    for table, parent in parents:
        for command, folder in parent.starters:
            for call in shell.read(["bash", "-c", command], folder, table.unlisted[0].env).calls:
                if is_fixed(call.folder):
                    groups.setdefault((table, call.folder), []).append(call)
    jobs = {str(number): _history_job(calls) for number, calls in enumerate(groups.values())}
    proposals, children = history.proposals(jobs, env), []
    for name, ((table, _), calls) in zip(jobs, groups.items(), strict=True):
        table.add_children(calls, proposals.get(name))
        if name in proposals:
            children.append((table, proposals[name]))
    return children


def summary(tables: dict[str, Table], found: Found, file: str | None) -> Iterator[str]:
    """With the next steps. `file` is where the tables were written."""
    if not tables:
        hint = "; to import an agent that was not found, name its file"
        yield "no new job" if found.agents or found.errors else f"no new job{hint}"
        return
    count = "1 job" if len(tables) == 1 else f"{len(tables)} jobs"
    yield f"added {count} to {file}" if file else f"found {count}; nothing was changed"
    if unfinished := [name for name, table in tables.items() if table.has_to_do]:
        yield f"see the TO DO comments of {', '.join(unfinished)}"
    if file:
        yield "next: try `nestguard job run NAME`, then `nestguard job install --all --replace`"
    else:
        yield f"next: run this again with --write, to add to {load.FILE_NAME}"


def target_file() -> str:
    """The project's file that is in force here, else a new one in this folder."""
    files, _ = load.find_files(os.getcwd())
    if os.environ.get("NESTGUARD_CONFIG") or (files and files[-1] != paths.user_config_file()):
        return files[-1]
    return os.path.abspath(load.FILE_NAME)


def lock() -> FileLock:
    """Keeps two imports from adding the same tables."""
    return FileLock(os.path.join(paths.make_private_folder(paths.state_home()), "import.lock"))


def append(path: str, texts: Sequence[str]) -> None:
    """The file's bytes stay as they are. Nothing is written unless the result is valid."""
    file = Path(path).resolve()
    try:
        old = file.read_bytes() if file.exists() else b""
        before = decode(old, path)
        added = "\n".join(texts)
        if before:
            added = ("\n" if before.endswith("\n") else "\n\n") + added
        if "\r\n" in before:
            added = added.replace("\n", "\r\n")
        name = f"{path} was not changed, because with the new tables it"
        validate(ConfigFile, parse_toml(before + added, name), f"{name} is not valid")
        encoding = "utf-8"
        if codec(old) == "utf-16":
            encoding = "utf-16-le" if old.startswith(b"\xff") else "utf-16-be"
        # A new file is private, since its comments ask for secrets.
        mode = stat.S_IMODE(file.stat().st_mode) if file.exists() else 0o600
        paths.write_atomically(str(file), old + added.encode(encoding), mode)
        file.chmod(mode)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; fix that and try again") from None
