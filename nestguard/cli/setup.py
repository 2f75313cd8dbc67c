"""The commands that set up and maintain: `init`, `doctor`, `demo` and `prune`."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

import click

from nestguard import supervisor
from nestguard.claude import program
from nestguard.cli import diagnostics
from nestguard.cli.common import json_option, settled_ledger
from nestguard.config import paths
from nestguard.config.load import FILE_NAME
from nestguard.jobs.doctor import examine, user_folder
from nestguard.jobs.pruning import Pruning
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import Refusal, UsageError
from nestguard.reports import terminal
from nestguard.reports.periods import parse_moment
from nestguard.testing import Offline, ScriptedAPI, bash, bundled_claude, delegate, say

_STYLES = {"ok": "green", "warning": "yellow", "error": "red"}
MAX_NAMED = 10
WRAPPER = "claude-run.sh"
LEVELS = ("ceo", "dept-publishing", "boss", "editor", "epub-worker")
ALL_FINE = say("All fine!")
CHECK = "test -f fixed || { echo 3 tests failed; exit 1; }"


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
@click.option("--dry-run", is_flag=True, help="Say what would go, and drop nothing.")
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


def _call(label: str, *options: str) -> list[str]:
    return ["run", "--label", label, *options, "--", "-p", f"[[{label}]]", "--allowedTools", "Bash"]


def _typed(args: list[str]) -> str:
    return shlex.join(["nestguard", *args])


def _show(world: Offline, args: list[str], expected: int = 0) -> None:
    click.secho(f"\n$ {_typed(args)}", bold=True)
    done = world.nestguard(*args)
    click.echo(done.stdout, nl=False)
    if expected:
        click.echo(f"(exit {done.returncode})")
    if done.returncode != expected:
        raise click.ClickException(f"the demo expected exit {expected} here:\n{done.stderr}")


def _hidden_failure(world: Offline) -> None:
    click.echo(
        "\n1. Five levels. The fifth is refused a sixth, and fails its check.\n"
        "   Each model above it has used the delegate tool, and says that all is fine."
    )
    for label, below in zip(LEVELS, (*LEVELS[1:], "one-too-many"), strict=True):
        check = CHECK if below == LEVELS[-1] else None
        step = delegate(below, f"[[{below}]]", "Bash", verify=check, usd=0.04)
        if label == LEVELS[-1]:  # It is not offered the tool, and tries the shell.
            step = bash(_typed(_call(below)), usd=0.3)
        world.api.script(label, step, ALL_FINE, ALL_FINE, ALL_FINE)
    _show(world, _call(LEVELS[0], "--max-depth", "5"), expected=1)
    _show(world, ["tree"])


def _runaway(world: Offline) -> None:
    click.echo(
        "\n2. A runaway. The model bypasses nestguard, and starts five plain `claude -p` that\n"
        "   never stop. They become its children, and share its $3."
    )
    world.api.script("forever", bash("true", usd=0.07))
    loop = 'for n in 1 2 3 4 5; do claude -p "[[forever]] $n"; done'
    world.api.script("runaway", bash(loop, usd=0.07), ALL_FINE)
    _show(world, _call("runaway", "--tree-budget", "3"), expected=3)
    _show(world, ["tree"])


def _continued(world: Offline) -> None:
    click.echo(
        "\n4. Fix the cause of the first tree's failure, and continue it. The fifth level's work\n"
        "   is only checked again, and the levels above it go on where they were."
    )
    click.secho("\n$ touch fixed", bold=True)
    (world.project / "fixed").touch()
    _show(world, ["continue", LEVELS[0]])
    _show(world, ["tree"])


def _claude() -> Path:
    try:
        return Path(program.locate())
    except Refusal:
        if program.chosen() or (bundled := bundled_claude()) is None:
            raise
        return bundled


@click.command("demo")
def demo_command() -> None:
    """Run two real trees against a scripted model. It needs no key and spends nothing."""
    claude = _claude()
    click.echo(
        f"The processes, tools and guards are real: {claude}\n"
        "The model's replies are scripted and come from this machine, so nothing is spent.\n"
        "The demo has a home folder and a ledger of its own."
    )
    with tempfile.TemporaryDirectory(prefix="nestguard-demo-") as folder, ScriptedAPI() as api:
        world = Offline(Path(folder), api, claude)
        _hidden_failure(world)
        _runaway(world)
        click.echo("\n3. Every dollar is on the ledger, by label and level.")
        _show(world, ["costs"])
        _continued(world)
