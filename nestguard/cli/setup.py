"""The commands that set up and maintain: `init`, `doctor` and `prune`."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from importlib.resources import files
from pathlib import Path

import click

from nestguard import supervisor
from nestguard.cli import diagnostics
from nestguard.cli.common import json_option, settled_ledger
from nestguard.config import paths
from nestguard.config.load import FILE_NAME
from nestguard.jobs.doctor import examine, user_folder
from nestguard.jobs.pruning import Pruning
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import UsageError
from nestguard.reports import terminal
from nestguard.reports.periods import parse_moment

_STYLES = {"ok": "green", "warning": "yellow", "error": "red"}
MAX_NAMED = 10
WRAPPER = "claude-run.sh"


@click.command("init")
@click.option("--user", is_flag=True, help="For all your projects, instead of this folder.")
@click.option(
    "--wrapper",
    is_flag=True,
    help=f"Also write {WRAPPER} here, for scripts that call `claude_run LABEL ARGS...`.",
)
def init_command(user: bool, wrapper: bool) -> None:
    """Write a commented nestguard.toml, and a skill that teaches Claude Code to delegate.

    A file that exists is left as it is.
    """
    with Ledger() as ledger:
        supervisor.require_owner(ledger, "init")
    config = Path(paths.user_config_file() if user else FILE_NAME)
    skill = (user_folder() if user else Path(".claude")) / "skills" / "nestguard" / "SKILL.md"
    # The configuration is private, since it may come to hold webhook addresses.
    is_new = _create(config, _template("starter.toml"), 0o600)
    _create(skill, _template("SKILL.md"), 0o644)
    if wrapper and not _create(Path(WRAPPER), _wrapper(), 0o644):
        click.echo(f"  to replace it: mv {WRAPPER} {WRAPPER}.old && nestguard init --wrapper")
    above = (folder / FILE_NAME for folder in Path.cwd().parents)
    if is_new and not user and (hidden := next(filter(os.path.exists, above), None)):
        diagnostics.say("warning", f"runs in this folder now read {config} instead of {hidden}")
    scope = "--scope user " if user else ""
    server = shlex.join([*supervisor.PYTHON, "nestguard", "mcp", "--label", "session"])
    click.echo(
        "to let interactive sessions delegate, with the tools that their children may have:\n"
        f'  claude mcp add {scope}nestguard -- {server} --allowed-tools "Read,Edit"'
    )
    click.echo("next: `nestguard doctor` checks the set-up")


def _template(name: str) -> bytes:
    return (files("nestguard.jobs") / "templates" / name).read_bytes()


def _wrapper() -> bytes:
    """With the path of this nestguard in its last line, since a scheduler's PATH is short."""
    text = _template(WRAPPER)
    folders = (os.path.dirname(os.path.abspath(each)) for each in (sys.argv[0], sys.executable))
    if found := shutil.which("nestguard", path=os.pathsep.join(folders)):
        before, variable, _ = text.rpartition(b"_nestguard_installed=")
        return before + variable + os.fsencode(f"{shlex.quote(found)}\n")
    return text


def _create(path: Path, content: bytes, mode: int) -> bool:
    if os.path.lexists(path):
        click.echo(f"kept {path}, which exists")
        return False
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; fix that and try again") from None
    click.echo(f"wrote {path}")
    return True


@click.command("doctor")
@json_option
def doctor_command(as_json: bool) -> None:
    """Check claude, its login, the configuration, the ledger and the installed jobs.

    It costs nothing, and names the fix for each error. Exits 1 on an error, and 0 on warnings.
    """
    findings = list(examine())
    is_ok = all(finding.level != "error" for finding in findings)
    if as_json:
        terminal.print_json({"ok": is_ok, "findings": [each._asdict() for each in findings]})
    else:
        rows: list[tuple[object, str]] = []
        for level, topic, text, fix in findings:
            rows.append((terminal.Styled(level, _STYLES[level]), f"{topic}: {text}"))
            if fix:
                rows.append(("", f"fix: {fix}"))
        terminal.print_table((), rows)
    sys.exit(0 if is_ok else 1)


@click.command("prune")
@click.option(
    "--older-than",
    "--days",
    "age",
    metavar="TIME",
    default="30d",
    show_default=True,
    help="Days, an age such as 12h, 8w or 3mo, or a date such as 2026-03-01.",
)
@click.option("--dry-run", is_flag=True, help="Say what would be deleted, and keep it.")
@json_option
def prune_command(age: str, dry_run: bool, as_json: bool) -> None:
    """Drop the logs and answers of trees that ended long ago, and merged worktrees.

    Costs, verdicts, workspaces, work that is not merged, and live trees stay. So does what a
    newer, unfinished continuation needs. A pruned tree cannot be continued.
    """
    before, _ = parse_moment("--older-than", f"{age}d" if age.isdecimal() else age, None)
    with settled_ledger(owner_command="prune") as ledger, ledger.reporting_errors():
        pruning = Pruning(ledger, before, dry_run)
        pruning.run()
    if as_json:
        facts = ("dry_run", "runs", "freed_bytes", "worktrees", "kept_branches", "cannot_continue")
        terminal.print_json({name: getattr(pruning, name) for name in facts})
        return
    verb = "would drop" if dry_run else "dropped"
    count = "1 run" if pruning.runs == 1 else f"{pruning.runs:,} runs"
    size = f"{pruning.freed_bytes / 1e6:,.1f} MB"
    click.echo(f"{verb} the logs of {count} ({size}); all costs are kept")
    if lost := sorted(pruning.cannot_continue):
        more = f" and {len(lost) - MAX_NAMED:,} more" if len(lost) > MAX_NAMED else ""
        named = ", ".join(lost[:MAX_NAMED]) + more
        click.echo(f"without them, these unfinished trees cannot be continued: {named}")
    if pruning.worktrees:
        click.echo(f"{verb} merged worktrees and their branches: {pruning.worktrees:,}")
    for branch in pruning.kept_branches:
        click.echo(f"kept {branch} and its worktree, which may hold work that is not merged")
