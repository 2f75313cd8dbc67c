from __future__ import annotations

from typing import Any

import click

from nestguard.cli.run_command import RunCommand
from nestguard.cli.supervising import request_for, supervise


@click.command("exec", cls=RunCommand, context_settings={"allow_interspersed_args": False})
@click.argument("argv", nargs=-1, metavar="-- COMMAND...")
def command(argv: tuple[str, ...], **options: Any) -> None:
    """Run a plain command as a node of the tree.

    The runs that it starts share one budget, and their failures are its own:

    \b
      nestguard exec --label nightly --tree-budget 5 -- ./orchestrate.sh
    """
    supervise(request_for("exec", argv, options))
