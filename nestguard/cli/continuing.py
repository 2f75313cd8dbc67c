"""`continue`."""

from typing import Any

import click

from nestguard.cli.run import MapPrinter
from nestguard.cli.supervising import Printer, finish
from nestguard.continuing import tree
from nestguard.continuing.replay import replay
from nestguard.ledger.database import Ledger
from nestguard.reports import terminal
from nestguard.supervisor import stop_on_signals


@click.command("continue")
@click.argument("run", required=False)
@click.option("--tree-budget", metavar="USD", help="By default as much as the first time.")
@click.option(
    "--max-budget-usd", metavar="USD", help="The cap of the root, and of runs that reached theirs."
)
@click.option("--timeout", metavar="TIME", help="By default as long as the first time.")
@click.option(
    "--allow", metavar="RULE", multiple=True, help="One more rule for the run that was denied."
)
@click.option("--dry-run", is_flag=True, help="Show the action for each run, and start nothing.")
def continue_command(run: str | None, dry_run: bool, **typed: Any) -> None:
    """Finish a tree that did not end OK, and keep the work that did.

    RUN is a label or an id; by default the latest tree.
    """
    changes = tree.parse_changes(typed)
    with Ledger() as ledger:
        root = tree.find(ledger, run)
        if root.is_ok:
            click.echo(f"{root.key} ({root.id}) is OK; there is nothing to continue")
            return
        request = tree.request_for(ledger, root, changes)
        if dry_run:
            lines = tree.preview(ledger, root)
            rows = [("  " * line.depth + line.run, line.action, line.why) for line in lines]
            terminal.print_table(("run", "would be", "why"), rows)
            return
    printer = Printer(request) if request.map is None else MapPrinter(request)
    finish(printer, replay(request, stop_on_signals(), printer))
