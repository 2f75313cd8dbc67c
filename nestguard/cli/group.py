"""The click group. A command's module loads only when it is used."""

import importlib

import click

from nestguard.cli import diagnostics
from nestguard.version import VERSION

# By module: its heading in the help, and its commands. Each is the function `NAME_command`.
SECTIONS = {
    "run": ("Run", {
        "run": "Run claude -p under every guard.",
        "exec": "Run a plain command as a run of the tree.",
        "map": "Run one prompt for each of many items.",
    }),
    "continuing": ("Finish", {"continue": "Finish a tree that did not end OK."}),
    "mcp": ("Serve", {"mcp": "Offer the delegate tool to an interactive Claude Code."}),
    "reports": ("Inspect", {
        "costs": "Show what was spent.",
        "runs": "List runs.",
        "tree": "Show one tree, with its verdicts and costs.",
        "logs": "Show what a tree did, in time order.",
        "report": "Write an HTML report.",
        "audit": "Find work that was doubled, retried too often or miscounted.",
    }),
    "control": ("Control", {
        "status": "Report how the current run went.",
        "stop": "Stop runs, with everything below them.",
        "tell": "Pass a message to a live run's model.",
        "pause": "Refuse new runs.",
        "resume": "Lift a pause or a usage limit.",
    }),
    "teamwork": ("Work together", {
        "task": "Use the task board.",
        "workspace": "Read and write versioned files.",
    }),
    "job": ("Schedule", {"job": "Run, list and install scheduled jobs."}),
    "setup": ("Set up", {
        "init": "Write a configuration and a skill.",
        "doctor": "Check the set-up, at no cost.",
        "prune": "Drop old logs and keep the costs.",
    }),
    "demo": ("Try", {"demo": "Watch the guards at work, at no cost."}),
    "compare": ("Compare", {"compare": "Measure variants of a design on golden tasks."}),
}  # fmt: skip


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for _, summaries in SECTIONS.values() for name in summaries]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for module_name, (_, summaries) in SECTIONS.items():
            if cmd_name in summaries:
                module = importlib.import_module(f"nestguard.cli.{module_name}")
                command: click.Command = getattr(module, f"{cmd_name}_command")
                command.short_help = summaries[cmd_name]
                return command
        return None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, summaries in SECTIONS.values():
            with formatter.section(heading):
                formatter.write_dl(list(summaries.items()))

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        from nestguard.cli.common import refuse_repeats  # `--help` needs no ledger.

        name, command, rest = super().resolve_command(ctx, args)
        # The commands that start a run check for themselves, since they record a refusal.
        if command and name not in SECTIONS["run"][1]:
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
