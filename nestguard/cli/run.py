"""`run`, `exec` and `map`, as click reads them."""

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click

from nestguard import supervisor
from nestguard.cli import diagnostics
from nestguard.cli.common import encoding_option, refuse_repeats
from nestguard.cli.shortcut import OPTIONS, OPTIONS_OF
from nestguard.cli.supervising import (
    Printer,
    finish,
    json_line,
    request_for,
    saved_line,
    supervise,
)
from nestguard.fanout import items
from nestguard.fanout import map as fanout
from nestguard.fanout.map import Progress
from nestguard.policy.outcomes import UsageError
from nestguard.policy.runs import UNNAMED, Kind, Run
from nestguard.policy.units import format_usd, to_micro
from nestguard.reports import terminal
from nestguard.supervisor import Request, Result, parse_request, stop_on_signals, value_of

if TYPE_CHECKING:
    from rich.progress import Progress as Bar


def options_of(command: str) -> list[click.Parameter]:
    return [
        click.Option([f"--{option}"], metavar=metavar, help=text, **more)
        for option, (metavar, text, more) in OPTIONS.items()
        if option in OPTIONS_OF[command]
    ]


class RunCommand(click.Command):
    def __init__(self, name: str, params: list[click.Parameter], **settings: Any) -> None:
        super().__init__(name, params=[*options_of(name), *params], **settings)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A mistyped option is a refusal like any other, which a parent must not overlook."""
        words = list(args)
        try:
            refuse_repeats(self, ctx.parent, args)
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            usage = f"Usage: nestguard {self.name} --label NAME [OPTIONS] -- ARGUMENTS"
            kind = Kind.EXEC if self.name == "exec" else Kind.CLAUDE
            rest = words[words.index("--") + 1 :] if "--" in words else []
            refusal = UsageError(f"{error.format_message()} {usage}")
            label = value_of("--label", words) or UNNAMED
            options = {
                "status_file": value_of("--status-file", words),
                "task": value_of("--task", words),
                "prompt_file": value_of("--prompt-file", words),
                "dry_run": "--dry-run" in words,
            }
            supervise(parse_request(kind, label, rest, options)._replace(verdict=refusal.verdict))


@click.command("run", cls=RunCommand)
@click.argument("claude_args", nargs=-1, metavar="-- CLAUDE_ARGS...")
def run_command(claude_args: tuple[str, ...], **options: Any) -> None:
    """Run `claude -p` with limits, and record it.

    What follows -- is a claude command line. It needs a tool list, there or in nestguard.toml.
    A root run may spend $3, unless that line has --max-budget-usd.

    \b
      nestguard run --label docs -- -p "Fix the typos" --allowedTools "Read,Edit"
    """
    supervise(request_for("run", claude_args, options))


@click.command("exec", cls=RunCommand, context_settings={"allow_interspersed_args": False})
@click.argument("argv", nargs=-1, metavar="-- COMMAND...")
def exec_command(argv: tuple[str, ...], **options: Any) -> None:
    """Run a plain command as a run of the tree.

    The runs that it starts share one budget, and their failures are its own:

    \b
      nestguard exec --label nightly --tree-budget 5 -- ./orchestrate.sh
    """
    supervise(request_for("exec", argv, options))


class _MapCommand(RunCommand):
    """Items stand before `--`, and the `claude` command line after it."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:at])
        ctx.params["claude_args"] = args[at + 1 :]
        return rest


@click.command("map", cls=_MapCommand)
@click.option("--items", "file", metavar="FILE", help="A file of lines, CSV or JSON.")
@click.option(
    "--format",
    "form",
    type=click.Choice(items.FORMATS, case_sensitive=False),
    help="The form of the items, where the file's name and content do not show it.",
)
@encoding_option("the items")
@click.option("--jobs", "-j", metavar="N", help="Items at a time: max_parallel by default.")
@click.option("--fail-fast", is_flag=True, help="Stop the others once an item is not OK.")
@click.option(
    "--resume",
    is_flag=True,
    help="Keep OK items with the same prompt and inputs whose check passes.",
)
@click.option(
    "--json", "as_json", is_flag=True, help="A JSON line for each item, then one for all."
)
@click.argument("listed", nargs=-1, metavar="[ITEM]... -- CLAUDE_ARGS...")
def map_command(
    listed: tuple[str, ...],
    claude_args: list[str],
    file: str | None,
    form: str | None,
    encoding: str,
    as_json: bool,
    **options: Any,
) -> None:
    """Run one prompt for each item, as one tree with one budget.

    Items come from the arguments, --items or stdin. {} in the prompt, --allowedTools,
    --verify and --status-file stands for the item, and {column} for one of its columns. Outside
    a tree, the items count for --max-runs only if it is given.

    \b
      nestguard map --label book --items chapters.txt -- -p "Edit {}" --allowedTools "Read,Edit"
    """

    def supply(wanted: Sequence[str]) -> Iterable[items.Source]:
        if listed and file:
            raise UsageError("items were given twice; keep the arguments or --items")
        if file:
            supervisor.require_readable(file, "--items")
        elif not (listed or supervisor.stdin_has_data()):
            raise UsageError("no items were given; name them before --, or use --items FILE")
        return listed or items.read(file or "-", wanted, form, encoding)

    map_options = fanout.MapOptions(*(options.pop(name) for name in fanout.MapOptions._fields))
    if as_json:
        claude_args = ["--output-format=json", *claude_args]
    # --encoding is for the items, so an error about the prompt file must not suggest it.
    request = request_for("map", claude_args, options).with_options(encoding=None)
    printer = MapPrinter(request)
    finish(printer, fanout.run_map(request, supply, map_options, stop_on_signals(), printer))


class MapPrinter(Printer, Progress):
    """A line or an answer for each item, and on a terminal the progress."""

    def __init__(self, request: Request) -> None:
        super().__init__(request._replace(kind=Kind.GROUP))
        self._bar: Bar | None = None
        self._spent = self._not_ok = 0
        self._key = request.label

    def started(self, run: Run) -> None:
        self._key = run.label

    def begins(self, count: int, statement: str, warnings: list[str]) -> None:
        diagnostics.say("info", f"{self._key}: {statement}")
        for warning in warnings:
            diagnostics.say("warning", f"notice: {warning}")
        if os.isatty(2):
            from rich import progress
            from rich.console import Console

            self._bar = progress.Progress(
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TextColumn("{task.description}", markup=False),
                progress.TimeElapsedColumn(),
                console=Console(stderr=True),
                transient=True,
                redirect_stdout=False,
            )
            self._task = self._bar.add_task(format_usd(0), total=count)
            self._bar.start()

    def item_ended(self, item: items.Item, result: Result, skipped: bool) -> None:
        if self.format != "text":
            text = terminal.safe_json(json_line(result))
        elif self._saves:
            text = saved_line(result)
        else:
            reason = " (earlier)" if skipped else ""
            if result.reason:
                reason = f": {result.reason}"
            answer = result.text and terminal.safe_lines(result.text).rstrip("\n") + "\n"
            text = f"== {result.item}: {result.outcome.upper()}{reason}\n{answer}"
        self._spent += to_micro(result.subtree_cost_usd)
        self._not_ok += not result.ok
        if self._bar:
            self._bar.stop()
        assert self.stdout is not None
        self.stdout(text.encode(errors="replace"))
        if self._bar:
            state = f"{format_usd(self._spent)} spent, {self._not_ok} not OK"
            self._bar.update(self._task, advance=1, description=state)
            self._bar.start()

    def finish(self, result: Result) -> int:
        if self._bar:
            self._bar.stop()
        return super().finish(result)
