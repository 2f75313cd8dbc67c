"""Reads a well-formed `run`, `exec` or `adopt` without click, which takes 17 ms to import.

Help and mistakes go to click. Both read the same table of options.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nestguard.cli.options import OPTIONS, OPTIONS_OF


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
        repeated = (*values.get(key, ()), value) if kind.get("multiple") else value
        values[key] = True if value is None else repeated
    return values if "label" in values else None
