"""The options that `run`, `exec` and `map` share. The engine checks their values."""

from __future__ import annotations

from typing import Any

# name: (metavar, help, more click settings)
_MANY = {"multiple": True}
_FLAG = {"is_flag": True}
OPTIONS: dict[str, tuple[str | None, str, dict[str, Any]]] = {
    "label": ("NAME", "Names the run on the ledger, and picks [jobs.NAME].", {"required": True}),
    "task": ("ID", "What the run attempts. A later success of it excuses a failure.", {}),
    "allowed-tools": ("RULES", "The ceiling for the runs below this one.", _MANY),
    "delegate-tools": ("RULES", "More tools that descendants may have.", _MANY),
    "protect": ("GLOB", "Files that the run may not change. Repeatable.", _MANY),
    "max-depth": ("N", "Levels of claude processes: 3 by default, at most 5.", {}),
    "tree-budget": ("USD", "One pool for this run and all below it: 10 by default.", {}),
    "max-parallel": ("N", "Runs at work at once: 8 by default. Others wait.", {}),
    "max-runs": ("N", "Runs in all: 100 by default. More are refused.", {}),
    "timeout": ("TIME", "For this run and all below it: 1h by default.", {}),
    "verify": ("COMMAND", "A shell command that must exit 0 afterwards.", _MANY),
    "status-file": ("PATH", "Where the run's STATUS is, and its final verdict goes.", {}),
    "require-status": (None, "Fail unless the run reports a STATUS.", _FLAG),
    "prompt-file": ("PATH", "Read the prompt from this file.", {}),
    "attempts": ("N", "Try a failed run up to N times in all, telling it why it failed.", {}),
    "workspace": ("DIR", "Save answers as DIR/PHASE/NAME.md, and print status and path.", {}),
    "phase": ("NAME", "The folder in the workspace. It waits for earlier phases to be OK.", {}),
    "dry-run": (None, "Print the level, caps, tools and command, and start nothing.", _FLAG),
}
_FOR_CLAUDE = [name for name in OPTIONS if name != "allowed-tools"]
_NOT_FOR_EXEC = ("attempts", "phase", "prompt-file", "workspace")
OPTIONS_OF = {
    "run": _FOR_CLAUDE,
    "map": _FOR_CLAUDE,
    "exec": [name for name in OPTIONS if name not in _NOT_FOR_EXEC],
}
