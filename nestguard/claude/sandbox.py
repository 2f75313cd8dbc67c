"""Letting a run report from inside Claude Code's sandbox, which is otherwise left as it is."""

import fnmatch
import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nestguard.claude.launch import Launch
from nestguard.claude.protocol import Json
from nestguard.policy.outcomes import Cause, Refusal

HINT = (
    "in Claude Code's sandbox, use the delegate tool; or, without --sandbox, the owner adds "
    '"nestguard *" to sandbox.excludedCommands, and `nestguard run` is the whole command'
)


class Reporting(NamedTuple):
    """What a run's commands need in order to report."""

    # The one folder that they must be able to write.
    inbox: str = ""
    # The folders that the `nestguard` command is read from.
    programs: Sequence[str] = ()
    variables: Mapping[str, str] = {}


def confines(effective: Json, launch: Launch) -> bool:
    is_on = launch.domains is not None or (effective.get("sandbox") or {}).get("enabled")
    return "Bash" in launch.tools and bool(is_on)


def opening(settings: Json, needs: Reporting) -> Json:
    """For `apply_flag_settings`, which replaces all that `--settings` says of the sandbox."""
    by_source = {each.get("source"): each.get("settings") for each in settings.get("sources", ())}
    own = (by_source.get("flagSettings") or {}).get("sandbox") or {}
    files = own.get("filesystem") or {}
    writable = [*files.get("allowWrite", ()), needs.inbox]
    return {"sandbox": {**own, "filesystem": {**files, "allowWrite": writable}}}


def require_open(effective: Json, launch: Launch, needs: Reporting) -> None:
    inbox = needs.inbox
    files = (effective.get("sandbox") or {}).get("filesystem") or {}
    if inbox not in files.get("allowWrite", ()):
        raise _refusal("this claude takes no writable folder from nestguard; update Claude Code")
    if re.search(r"[*?\[\]]", inbox):
        raise _refusal(f"it reads {inbox} as a pattern; set NESTGUARD_HOME to a plain name")
    for entry in [*files.get("denyWrite", ()), *_denied_paths(launch, "Edit")]:
        if _covers(entry, inbox, launch):
            raise _refusal(f"writing to {entry} is denied; set NESTGUARD_HOME to another folder")
    for entry in [*files.get("denyRead", ()), *_denied_paths(launch, "Read")]:
        for path in needs.programs:
            is_allowed = any(_covers(each, path, launch) for each in files.get("allowRead", ()))
            if _covers(entry, path, launch) and not is_allowed:
                raise _refusal(f"it hides {entry}; add {path} to sandbox.filesystem.allowRead")


def _denied_paths(launch: Launch, tool: str) -> list[str]:
    """Deny rules bind the sandbox too."""
    return [rule[len(tool) + 2 : -1] for rule in launch.deny if rule.startswith(f"{tool}(//")]


def _covers(entry: str, path: str, launch: Launch) -> bool:
    top = os.path.join(launch.cwd, os.path.expanduser(entry.removesuffix("/**")))
    inside = os.path.join(os.path.realpath(top), "*")
    return fnmatch.fnmatchcase(f"{os.path.realpath(path)}/", inside)


def _refusal(problem: str) -> Refusal:
    return Refusal(
        Cause.TOOLS, f"a failure could not be reported from Claude Code's sandbox: {problem}"
    )
