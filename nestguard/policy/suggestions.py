"""The narrowest sensible rules that let a call through."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import Any

from nestguard.policy import commands, rules
from nestguard.policy.permissions import part_allowed


def path_of(tool: str, arguments: Mapping[str, Any], cwd: str) -> str | None:
    """The file or folder that a file tool's call is about."""
    if tool in ("Glob", "Grep"):
        path = arguments.get("path") or "."
    elif tool in ("Edit", "NotebookEdit", "Read", "Write"):
        path = arguments.get("file_path") or arguments.get("notebook_path")
    else:
        return None
    return posixpath.normpath(posixpath.join(cwd, path)) if isinstance(path, str) else None


def rules_for(
    tool: str, arguments: Mapping[str, Any], cwd: str, allowed: Sequence[str]
) -> list[str]:
    if tool == "Bash":
        try:
            return rules_for_command(str(arguments.get("command", "")), cwd, cwd, allowed)
        except commands.NeedsAllOfBash:
            return ["Bash"]
    if tool == "Monitor":
        return ["Monitor", "Bash"]
    if tool == "Agent" and arguments.get("isolation"):
        return ["Agent", "EnterWorktree"]
    if tool == "WebFetch" and (host := _host(str(arguments.get("url")))):
        return [f"WebFetch(domain:{host})"]
    path = path_of(tool, arguments, cwd)
    if path is None:
        return [tool]
    if tool in ("Glob", "Grep"):
        return [tool, _for_path("Read", path, cwd, "**")]
    rule = _for_file("Read" if tool == "Read" else "Edit", path, cwd)
    return [tool, rule] if tool == "NotebookEdit" else [rule]


def _host(url: str) -> str | None:
    from urllib.parse import urlsplit  # It takes 4 ms to load.

    try:
        return urlsplit(url).hostname
    except ValueError:
        return None


def _for_file(tool: str, path: str, cwd: str) -> str:
    """Its folder, unless that is the whole project or lies outside it."""
    folder = posixpath.dirname(path)
    if folder.startswith(f"{cwd}/"):
        return _for_path(tool, folder, cwd, "**")
    return _for_path(tool, path, cwd)


def _for_path(tool: str, path: str, cwd: str, pattern: str = "") -> str:
    return shortened(str(rules.path_rule(tool, path, pattern)), cwd)


def shortened(anchored: str, cwd: str) -> str:
    """The rule as a person would write it."""
    (rule,) = rules.relative([anchored], cwd)
    # A name without a slash would match at any depth.
    return rule.replace("(./", "(", 1) if rule.count("/") > 1 else rule


def rules_for_command(
    command: str, shell_folder: str, cwd: str, allowed: Sequence[str]
) -> list[str]:
    """Raises NeedsAllOfBash for a line that no narrower rule lets through."""
    parts = commands.parts_of(command)
    missing = [part for part in parts if part.words and not part_allowed(part, allowed)]
    main = [part for part in missing if not commands.is_companion(part)]
    found = [commands.rule_for(part) for part in main or missing]
    for tool, path, always_needs_rule in commands.checked_paths(parts, shell_folder):
        if not f"{path}/".startswith(f"{cwd}/"):
            fixed, *wildcard = re.split(r"/[^/]*[*?\[]", path, maxsplit=1)
            found.append(_for_path(tool, fixed or "/", cwd, "**" if wildcard else ""))
        elif always_needs_rule:
            # A narrower Read rule would put the rest of the folder out of reach.
            found.append("Read(./**)" if tool == "Read" else _for_file(tool, path, cwd))
    if not found:
        raise commands.NeedsAllOfBash("no command")
    return list(dict.fromkeys(found))
