"""The options of `run`, `exec` and `map`, and a reader of them that needs no click.

click takes 17 ms to import, so it sees only help and mistakes. The engine checks the values.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

# name: (metavar, help, more click settings)
_MANY = {"multiple": True}
_FLAG = {"is_flag": True}
OPTIONS: dict[str, tuple[str | None, str, dict[str, Any]]] = {
    "label": ("NAME", "Names the run on the ledger, and picks [jobs.NAME].", {"required": True}),
    "task": ("ID", "What the run attempts. A later success of it resolves a failure.", {}),
    "allowed-tools": ("RULES", "The ceiling for the runs below this one.", _MANY),
    "delegate-tools": ("RULES", "More tools that descendants may have.", _MANY),
    "protect": ("GLOB", "Files that the run may not change. Repeatable.", _MANY),
    "sandbox": (None, "Keep every model's writes to its folder, and limit its network.", _FLAG),
    "max-depth": ("N", "Levels of claude processes: 3 by default, at most 5.", {}),
    "tree-budget": ("USD", "One budget for this run and all below it: 10 by default.", {}),
    "max-parallel": ("N", "Runs at work at once: 8 by default. Others wait.", {}),
    "max-runs": ("N", "Runs in all: 100 by default. More are refused.", {}),
    "timeout": ("TIME", "For this run and all below it: 1h by default.", {}),
    "verify": ("COMMAND", "A shell command that must exit 0 afterwards.", _MANY),
    "status-file": ("PATH", "Where the run's STATUS is, and its final outcome goes.", {}),
    "require-status": (None, "Fail unless the run reports a STATUS.", _FLAG),
    "worktree": (None, "Work in a git worktree and on a branch of its own.", _FLAG),
    "merge": (None, "As --worktree, and merge the branch if the run is OK.", _FLAG),
    "prompt-file": ("PATH", "Read the prompt from this file.", {}),
    "encoding": ("NAME", "Of stdin and --prompt-file, such as cp932: UTF-8 by default.", {}),
    "attempts": ("N", "Try a failed run up to N times in all, telling it why it failed.", {}),
    "workspace": ("DIR", "Save answers as DIR/PHASE/NAME.md, and print status and path.", {}),
    "phase": ("NAME", "The folder in the workspace. Earlier phases must be OK.", {}),
    "dry-run": (None, "Print the level, caps, tools and command, and start nothing.", _FLAG),
}
_FOR_CLAUDE = [name for name in OPTIONS if name != "allowed-tools"]
_NOT_FOR_EXEC = ("attempts", "encoding", "phase", "prompt-file", "workspace")
OPTIONS_OF = {
    "run": _FOR_CLAUDE,
    "map": [name for name in _FOR_CLAUDE if name != "encoding"],
    "exec": [name for name in OPTIONS if name not in _NOT_FOR_EXEC],
    "mcp": [name for name in OPTIONS if name not in (*_NOT_FOR_EXEC, "dry-run", "task")],
}


def read(words: Sequence[str]) -> dict[str, Any] | None:
    """What click would give for the words between the command's name and `--`, or None."""
    command, rest, values = words[0], iter(words[1:]), dict[str, Any]()
    for word in rest:
        flag, equals, attached = word.partition("=")
        if not flag.startswith("--") or (name := flag[2:]) not in OPTIONS_OF[command]:
            return None
        key, kind = name.replace("-", "_"), OPTIONS[name][2]
        value = None if kind.get("is_flag") else attached if equals else next(rest, None)
        if value is None and (equals or not kind.get("is_flag")):
            return None
        if key in values and not kind:
            return None
        repeated = (*values.get(key, ()), value) if kind.get("multiple") else value
        values[key] = True if value is None else repeated
    return values if "label" in values else None
