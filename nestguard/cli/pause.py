from __future__ import annotations

import click

from nestguard.ledger import holds
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import Cause
from nestguard.policy.units import parse_label
from nestguard.supervisor import lineage


def one_label(name: str | None, label: str | None) -> str:
    """The label that the argument or the option names; "" stands for everything."""
    if name is not None and label is not None:
        raise click.UsageError("name one label")
    chosen = label if name is None else name
    try:
        return "" if chosen is None else parse_label(chosen)
    except ValueError as error:
        raise click.UsageError(str(error)) from None


@click.command("pause")
@click.argument("name", required=False, metavar="[LABEL]")
@click.option("--label", metavar="NAME", help="The same as the argument.")
def command(name: str | None, label: str | None) -> None:
    """Refuse new runs, all or those of one label, until `nestguard resume`.

    Live runs go on; `nestguard stop` ends them.
    """
    subject = one_label(name, label)
    with Ledger() as ledger:
        lineage.require_owner(ledger, "pause")
        holds.place(ledger, holds.Hold(Cause.PAUSE, subject, None))
    click.echo(f"paused {subject or 'everything'}")
