"""The entry point. All that happens before `claude` starts, or after it ends, is overhead."""

from __future__ import annotations

import gc
import os
import sys

from nestguard.config import calling_shell


def main() -> None:
    _open_standard_streams()
    calling_shell.end_with_it()
    words = sys.argv[1:]
    if words[:1] in (["run"], ["exec"], ["adopt"]) and "--" in words:
        gc.set_threshold(50_000)  # Imports make many objects and no garbage.
        try:
            _run_without_click(words)
        except SystemExit as ended:
            # Everything is written and closed. Taking the interpreter apart costs 15 ms.
            os._exit(int(ended.code or 0))

    from nestguard.cli.group import cli

    try:
        cli(prog_name="nestguard")
    finally:
        gc.freeze()  # which spares the last collection


def _run_without_click(words: list[str]) -> None:
    """Returns only if click has to look at the words."""
    from nestguard.cli import diagnostics, shortcut, supervising

    log_format = (os.environ.get(diagnostics.FORMAT_VARIABLE) or "text").lower()
    if log_format not in diagnostics.FORMATS:
        return
    diagnostics.configure(log_format)
    at = words.index("--")
    with diagnostics.reporting_refusals():
        if words[0] == "adopt":
            supervising.adopt(words[at + 1 :])
        elif values := shortcut.read(words[:at]):
            supervising.supervise(supervising.request_for(words[0], words[at + 1 :], values))


def _open_standard_streams() -> None:
    for _ in range(3):
        # A closed standard stream would be given to the ledger, and then written over.
        if (free := os.open(os.devnull, os.O_RDWR)) > 2:
            os.close(free)
            break
