"""Makes `Read(src/**)` narrow what a run reads. To Claude Code such a rule only adds a folder.

A scope is a list of Read rules on real paths, or None where reads are not narrowed.
"""

import os
import re
from collections.abc import Iterator, Sequence

from nestguard.claude import reading_commands
from nestguard.claude.protocol import Json
from nestguard.policy import rules
from nestguard.policy.rules import Rule
from nestguard.policy.suggestions import path_of


def scope(listed: Sequence[str], inherited: list[str] | None) -> list[str] | None:
    """What a run with these rules may read. With no Read rule, that is what its parent may."""
    if "Read" in listed:
        return None
    if not any(rule.startswith("Read(") for rule in listed):
        return inherited
    # A child's rule may name a link that leads out of its parent's scope.
    return [rule for rule in of_paths(listed) if rules.within(rule, inherited)]


def of_paths(listed: Sequence[str]) -> list[str]:
    """A Read rule for the path of each Read and Edit rule."""
    specs = [spec for tool, spec in map(Rule.of, listed) if tool in ("Read", "Edit") and spec]
    return [str(_real_rule(spec[1:])) for spec in specs]


def _real_rule(pattern: str) -> Rule:
    """A rule for an absolute pattern, with the links before its first wildcard resolved."""
    names = pattern.split("/")
    fixed = next((at for at, name in enumerate(names) if re.search(r"[*?\[{]", name)), len(names))
    folder = os.path.realpath("/".join(names[:fixed]) or "/")
    return rules.path_rule("Read", folder, "/".join(names[fixed:]))


def covers_folder(readable: Sequence[str] | None, folder: str) -> bool:
    return rules.within(rules.path_rule("Read", folder, "**"), readable)


def stays_within(call: Json, readable: Sequence[str], allowed: Sequence[str], folder: str) -> bool:
    """Whether a call reads nothing beyond `readable`. `call` is a PreToolUse hook's input."""
    # Claude Code saves long outputs in folders that are named after the session.
    saved = f"/{call.get('session_id')}/"
    reads = _reads(call, allowed, folder)
    return all(rules.within(read, readable) or saved in str(read.spec) for read in reads)


def _reads(call: Json, allowed: Sequence[str], folder: str) -> Iterator[Rule]:
    tool, given = str(call.get("tool_name")), call.get("tool_input") or {}
    cwd = str(call.get("cwd") or folder)
    if tool == "Bash":
        command = str(given.get("command", ""))
        yield from map(_whole, reading_commands.paths_read(command, allowed, cwd, folder))
    elif tool in ("Glob", "Grep"):
        pattern = given.get("pattern" if tool == "Glob" else "glob")
        for path in meanings(str(given.get("path") or "."), cwd):
            # Grep's pattern starts at the current folder, whichever folder it searches.
            is_relative = tool == "Glob" or (
                path == cwd and not str(pattern).startswith(("/", "~"))
            )
            yield _searched(path, str(pattern)) if pattern and is_relative else _whole(path)
    elif tool != "Write" and (named := _named_file(tool, given, cwd)):
        # An edit shows the lines around it. One that makes a new file has none.
        paths = meanings(named, cwd)
        yield from (_whole(path) for path in paths if tool == "Read" or os.path.exists(path))


def _named_file(tool: str, given: Json, cwd: str) -> str | None:
    if tool == "LSP":
        return str(given.get("filePath") or cwd)
    if path_of(tool, given, cwd) is None:
        return None
    return str(given.get("notebook_path" if tool == "NotebookEdit" else "file_path"))


def meanings(path: str, cwd: str) -> set[str]:
    """`link/..` is one folder to Claude Code and another to the system."""
    full = os.path.join(cwd, os.path.expanduser(path.strip().replace("\0", "")))
    return {full, os.path.normpath(full)} if ".." in path else {os.path.normpath(full)}


def _whole(path: str) -> Rule:
    real = os.path.realpath(path)
    return rules.path_rule("Read", real, "*" if os.path.isdir(real) else "")


def _searched(path: str, pattern: str) -> Rule:
    """What a search of `path` for the files that match `pattern` can see."""
    if re.search(r"[*?\[{].*\.\.|\0", pattern):
        return _whole("/")
    if pattern.startswith(("/", "~")):
        return _real_rule(os.path.expanduser(pattern))
    is_several = re.search(r"[\s,!\\]", re.sub(r"\{[^/{}\s]*\}", "", pattern))
    if is_several:
        return _whole(path)
    pattern = pattern if "/" in pattern else f"**/{pattern}"
    folder = rules.path_rule("Read", os.path.realpath(path))
    return _real_rule(f"{str(folder.spec)[1:]}/{pattern}")
