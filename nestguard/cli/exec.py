from __future__ import annotations

from typing import Any

import click

from nestguard.cli.options import given, run_options
from nestguard.cli.supervising import RunCommand, supervise
from nestguard.policy.runs import Kind
from nestguard.supervisor.request import Request


@click.command("exec", cls=RunCommand, context_settings={"allow_interspersed_args": False})
@run_options(without=("prompt-file", "attempts", "workspace", "phase"))
@click.argument("argv", nargs=-1, metavar="-- COMMAND...")
def command(label: str, argv: tuple[str, ...], **options: Any) -> None:
    """Run a plain command as a node of the tree.

    The runs that it starts share one budget, and their failures are its own:

    \b
      nestguard exec --label nightly --tree-budget 5 -- ./orchestrate.sh
    """
    supervise(Request(Kind.EXEC, label, argv, given(options), reads_stdin=True))
