from __future__ import annotations

from typing import Any

import click

from nestguard.cli.options import given, run_options
from nestguard.cli.supervising import RunCommand, supervise
from nestguard.policy.runs import Kind
from nestguard.supervisor.request import Request


@click.command("run", cls=RunCommand)
@run_options(without=("allowed-tools",))
@click.argument("claude_args", nargs=-1, metavar="-- CLAUDE_ARGS...")
def command(label: str, claude_args: tuple[str, ...], **options: Any) -> None:
    """Run `claude -p` under every guard.

    What follows -- is a claude command line. It needs a tool list, there or in [jobs.NAME]:

    \b
      nestguard run --label docs -- -p "Fix the typos" --allowedTools "Read,Edit"
    """
    supervise(Request(Kind.CLAUDE, label, claude_args, given(options), reads_stdin=True))
