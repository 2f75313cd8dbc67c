from __future__ import annotations

from typing import Any

import click

from nestguard.cli.run_command import RunCommand
from nestguard.cli.supervising import request_for, supervise


@click.command("run", cls=RunCommand)
@click.argument("claude_args", nargs=-1, metavar="-- CLAUDE_ARGS...")
def command(claude_args: tuple[str, ...], **options: Any) -> None:
    """Run `claude -p` under every guard.

    What follows -- is a claude command line. It needs a tool list, there or in [jobs.NAME]:

    \b
      nestguard run --label docs -- -p "Fix the typos" --allowedTools "Read,Edit"
    """
    supervise(request_for("run", claude_args, options))
