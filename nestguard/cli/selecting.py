"""How the commands that show the ledger choose their runs."""

import functools
from collections.abc import Callable
from typing import Any

import click

from nestguard.ledger import queries, runs
from nestguard.ledger.database import Ledger
from nestguard.policy.runs import Run
from nestguard.policy.units import parse_label
from nestguard.reports import periods, terminal

MAX_ROWS = 10**9

run_argument = click.argument("name", required=False, metavar="[RUN]")
label_option = click.option(
    "--label", metavar="NAME", type=parse_label, help="Only runs with this label."
)
since_option = click.option(
    "--since", metavar="TIME", help="From then: 2026-03-01, '2026-03-01 09:30', today or 30d."
)


def period_options(command: Callable[..., None]) -> Callable[..., None]:
    """Calls the command with a `period` and a `zone`."""

    @since_option
    @click.option("--until", metavar="TIME", help="Up to then. A day or a month is included whole.")
    @click.option(
        "--timezone", metavar="ZONE", help="Such as Asia/Tokyo or UTC; by default the machine's."
    )
    @functools.wraps(command)
    def with_period(
        since: str | None, until: str | None, timezone: str | None, **rest: Any
    ) -> None:
        zone = periods.parse_zone(timezone)
        command(period=periods.parse_period(since, until, zone), zone=zone, **rest)

    return with_period


def say_nothing_found(ledger: Ledger, *, as_json: bool = False, empty: object = None) -> None:
    if as_json:
        terminal.print_json(empty)
    elif queries.is_empty(ledger):
        terminal.print_line(
            f"No runs yet in {ledger.home}. Start one with `nestguard run`, "
            "or try `nestguard demo`, which is free."
        )
    else:
        terminal.print_line("No runs match. `nestguard runs` lists the latest.")


def chosen_run(ledger: Ledger, name: str | None) -> Run | None:
    """None when no name is given and there is no run at all."""
    if name is None and queries.is_empty(ledger):
        return None
    run = runs.named(ledger, name and terminal.safe(name))
    is_by_id = name is not None and run.id.startswith(name.lower()) and run.label != name
    return run if is_by_id else queries.with_wrappers(ledger, run)
