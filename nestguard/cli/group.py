"""The click group. A command's module loads only when it is used."""

import importlib

import click

from nestguard.cli import diagnostics
from nestguard.version import VERSION

# By heading in the help: each command's module and summary. It is the function `NAME_command`.
SECTIONS = {
    "Run": {
        "run": ("run", "Run claude -p with limits, and record it."),
        "exec": ("run", "Run a plain command as a run of the tree."),
        "map": ("run", "Run one prompt for each of many items."),
        "continue": ("continuing", "Finish a tree that did not end OK."),
        "job": ("job", "Import, install, run and list scheduled jobs."),
        "mcp": ("mcp", "Offer the delegate tool to an interactive Claude Code."),
    },
    "Inspect": {
        "costs": ("costs", "Show what was spent."),
        "runs": ("watching", "List runs."),
        "tree": ("watching", "Show one tree, with its verdicts and costs."),
        "logs": ("watching", "Show what a tree did, in time order."),
        "report": ("report", "Write an HTML report."),
        "audit": ("audit", "Find work that was done twice, retried too often or miscounted."),
        "compare": ("compare", "Measure variants of a design on your own tasks."),
    },
    "Control": {
        "status": ("control", "Report how the current run went."),
        "stop": ("control", "Stop runs, with everything below them."),
        "tell": ("control", "Pass a message to a live run's model."),
        "pause": ("control", "Refuse new runs."),
        "resume": ("control", "End a pause or a usage limit."),
    },
    "Work together": {
        "task": ("teamwork", "Use the task board."),
        "workspace": ("teamwork", "Read and write versioned files."),
    },
    "Set up": {
        "demo": ("demo", "Watch the guards at work, at no cost."),
        "init": ("setup", "Write a configuration and a skill."),
        "doctor": ("setup", "Check the set-up, at no cost."),
        "prune": ("setup", "Drop old logs and keep the costs."),
    },
}
COMMANDS = {name: entry for section in SECTIONS.values() for name, entry in section.items()}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module_name, summary = COMMANDS[cmd_name]
        module = importlib.import_module(f"nestguard.cli.{module_name}")
        command: click.Command = getattr(module, f"{cmd_name}_command")
        command.short_help = summary
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, section in SECTIONS.items():
            with formatter.section(heading):
                formatter.write_dl([(name, summary) for name, (_, summary) in section.items()])

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        from nestguard.cli.common import refuse_repeats  # `--help` needs no ledger.

        name, command, rest = super().resolve_command(ctx, args)
        # The commands that start a run check for themselves, since they record a refusal.
        if command and name not in ("run", "exec", "map"):
            refuse_repeats(command, ctx, rest)
        return name, command, rest

    def invoke(self, ctx: click.Context) -> object:
        with diagnostics.reporting_refusals():
            return super().invoke(ctx)


@click.group("nestguard", cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, message="%(prog)s %(version)s")
@click.option(
    "--log-format",
    type=click.Choice(diagnostics.FORMATS, case_sensitive=False),
    default="text",
    envvar=diagnostics.FORMAT_VARIABLE,
    show_envvar=True,
    help="The form of nestguard's own messages on stderr.",
)
def cli(log_format: str) -> None:
    """Supervise nested `claude -p` processes."""
    diagnostics.configure(log_format)
