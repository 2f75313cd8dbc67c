"""`task` and `workspace`. Agents call `task claim` in loops, so it loads as little as it can."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import click

import nestguard
from nestguard.board.board import BOARD_VARIABLE, DEFAULT_ATTEMPTS, Board, MoveResult, standing
from nestguard.cli import diagnostics
from nestguard.cli.common import encoding_option, json_option
from nestguard.config.text import read_text
from nestguard.ledger.tasks import TaskState
from nestguard.policy.outcomes import UsageError
from nestguard.policy.units import to_micro
from nestguard.reports import periods, terminal

CONFLICT, NO_SUCH_TASK, NOTHING_TO_CLAIM = 1, 2, 75
MAX_ITEMS = 200_000
_STATES = ", ".join(TaskState)
_folder = click.option(
    "--workspace", "folder", metavar="DIR", help="The workspace: $NESTGUARD_WORKSPACE by default."
)


@click.group("task")
def task_command() -> None:
    """Divide tasks so that each is done once, and leave notes for teammates.

    Exit codes: 1 for a conflict, 2 for no such task, 75 for nothing to claim.
    """


def _on_board(function: Callable[..., None]) -> Callable[..., None]:
    @click.option(
        "--board", metavar="NAME", help=f"By default ${BOARD_VARIABLE}, else the project's board."
    )
    @click.option(
        "--agent", "--as", metavar="NAME", help="Who you are: by default the run's label, or owner."
    )
    @functools.wraps(function)
    def opened(board: str | None, agent: str | None, **values: Any) -> None:
        with Board(board, agent=agent) as opened_board:
            function(opened_board, **values)

    return opened


def _refuse(message: str, code: int) -> NoReturn:
    diagnostics.say("error", message)
    sys.exit(code)


def _report(as_json: bool, text: str, /, **facts: object) -> None:
    if as_json:
        terminal.print_json(facts)
    else:
        click.echo(text)


@task_command.command("add")
@click.argument("task", metavar="ID", required=False)
@click.argument("text", default="")
@click.option(
    "--items",
    metavar="FILE",
    help="A task for each line, or each row with an id and a text; - is stdin.",
)
@click.option("--format", "form", metavar="FORM", help="lines, csv, jsonl or json, as for map.")
@encoding_option("the items")
@click.option(
    "--after", "--depends-on", metavar="ID", multiple=True, help="Must be done first. Repeatable."
)
@click.option(
    "--max-attempts",
    metavar="N",
    default=DEFAULT_ATTEMPTS,
    show_default=True,
    help="How often it may be claimed.",
)
@json_option
@_on_board
def add(
    board: Board,
    task: str | None,
    items: str | None,
    form: str | None,
    encoding: str,
    as_json: bool,
    **details: Any,
) -> None:
    """Add a task. One that exists keeps its state, and gains the dependencies."""
    if task is not None and items is None:
        new = board.add(task, **details)
        found = board.get(task)
        text = f"added {found.id}" if new else f"{found.id} exists, and is {standing(found)}"
        _report(as_json, text, added=new, given=1, task=found._asdict())
    elif items is not None and task is None:
        tasks = _read_tasks(items, form, encoding, details.pop("text"))
        new = board.add_each(tasks, **details)
        _report(as_json, f"added {new} of {len(tasks)}", added=new, given=len(tasks))
    else:
        raise click.UsageError("give either an ID or --items FILE")


def _read_tasks(path: str, form: str | None, encoding: str, text: str) -> list[tuple[str, str]]:
    """Each task's id and text. `text` is for those that have none of their own."""
    from nestguard import supervisor
    from nestguard.fanout import items

    if form not in (None, *items.FORMATS):
        raise UsageError(f"--format is one of {', '.join(items.FORMATS)}")
    supervisor.require_readable(path, "--items")
    tasks = []
    for number, source in enumerate(items.read(path, ["id"], form, encoding), 1):
        if number > MAX_ITEMS:
            raise UsageError(f"{path} has over {MAX_ITEMS:,} items; split it")
        values = items.values_of(source)
        if not (name := values.get("" if isinstance(source, str) else "id")):
            raise UsageError(f"item {number} has no id; add it, or remove the item")
        if number == 1 and (unused := sorted(values.keys() - {"", "id", "text"})):
            diagnostics.say("warning", f"only id and text are read, not {', '.join(unused)}")
        tasks.append((name, values.get("text") or text))
    return tasks


@task_command.command("claim")
@click.argument("task", metavar="[ID]", required=False)
@json_option
@_on_board
def claim(board: Board, task: str | None, as_json: bool) -> None:
    """Take the oldest open task, or this one, and print its id.

    Of racing claims exactly one wins. A run's claim is released when the run ends.
    """
    if (claimed := board.claim(task)) is None:
        if task is not None:
            _refuse(f"conflict: {task} is {standing(board.get(task))}; take another", CONFLICT)
        left = ", ".join(f"{count} {state}" for state, count in board.counts().items())
        _refuse(f"nothing to claim on the board {board.name}: {left or 'empty'}", NOTHING_TO_CLAIM)
    _report(as_json, claimed.id, **claimed._asdict())


@task_command.command("move")
@click.argument("task", metavar="ID")
@click.option("--from", "old", metavar="STATE", required=True, help=f"One of {_STATES}.")
@click.option("--to", "new", metavar="STATE", required=True, help="Any of those but blocked.")
@json_option
@_on_board
def move(board: Board, task: str, old: str, new: str, as_json: bool) -> None:
    """Change a task's state in one atomic step. Finding it changed already is a success.

    In JSON, the result is moved, already, conflict or no_such_task.
    """
    moved = board.move(task, old, new)
    if moved or as_json:
        _report(as_json, moved.message, **moved._asdict())
    if moved.result is MoveResult.CONFLICT:
        _refuse(f"conflict: {moved.message}", CONFLICT)
    if moved.result is MoveResult.NO_SUCH_TASK:
        _refuse(moved.message, NO_SUCH_TASK)


@task_command.command("list")
@click.option("--state", metavar="STATE", help=f"One of {_STATES}.")
@json_option
@_on_board
def list_(board: Board, state: str | None, as_json: bool) -> None:
    """List the tasks, oldest first."""
    found = board.list(state)
    if as_json:
        terminal.print_json({"board": board.name, "tasks": [task._asdict() for task in found]})
    elif found:
        rows = (
            (t.id, t.state, f"{t.attempt}/{t.max_attempts}", t.agent, ", ".join(t.after), t.text)
            for t in found
        )
        terminal.print_table(("task", "state", "attempt", "last claim", "after", "text"), rows)
    else:
        terminal.print_line(f"no {f'{state} ' if state else ''}task is on the board {board.name}")


@task_command.command("note")
@click.argument("words", nargs=-1, required=True, metavar="[ID] TEXT")
@click.option("--to", metavar="NAME", help="A label, run id or agent. By default, everyone.")
@_on_board
def note(board: Board, words: tuple[str, ...], to: str | None) -> None:
    """Leave a note for teammates, about a task or not."""
    if len(words) > 1:
        board.note(" ".join(words[1:]), task=words[0], to=to)
    elif words[0] in board:
        raise UsageError(f"{words[0]} is a task; put the note's text after it")
    else:
        board.note(words[0], to=to)


@task_command.command("inbox")
@click.option("--all", "everything", is_flag=True, help="Every note on the board, read or not.")
@click.option("--task", metavar="ID", help="Every note on this task, read or not.")
@json_option
@_on_board
def inbox(board: Board, everything: bool, task: str | None, as_json: bool) -> None:
    """Print the notes for you that you have not read yet."""
    found = board.notes(task) if everything or task is not None else board.inbox()
    if as_json:
        listed = [{**each._asdict(), "at": periods.iso_time(each.at)} for each in found]
        terminal.print_json({"board": board.name, "notes": listed})
        return
    if not found:
        unread = "" if everything or task is not None else "unread "
        diagnostics.say("info", f"no {unread}notes on the board {board.name}")
    for each in found:
        to = f" to {each.recipient}" if each.recipient else ""
        about = f" on {each.task}" if each.task else ""
        head = f"{periods.format_time(each.at)} {each.sender}{to}{about}: "
        for number, line in enumerate(each.text.splitlines()):
            # Indented, so that a line of the text cannot pass for another sender's note.
            terminal.print_line("    " if number else head, line)


@click.group("workspace")
def workspace_command() -> None:
    """Read and write versioned files, so that no update is lost."""


@workspace_command.command("get")
@click.argument("name")
@_folder
@json_option
def get(name: str, folder: str | None, as_json: bool) -> None:
    """Print a file, and its version on stderr. NAME is e.g. draft/ch1."""
    content, version = nestguard.Workspace(folder).get(name)
    if as_json:
        terminal.print_json({"name": name, "version": version, "content": content})
    else:
        click.echo(f"version {version}", err=True)
        click.echo(content.encode("utf-8", "surrogateescape"), nl=False)


@workspace_command.command("put")
@click.argument("name")
@click.argument("content", required=False, metavar="[TEXT]")
@click.option(
    "--if-version",
    type=click.IntRange(0),
    metavar="N",
    help="Refuse with exit 75 unless the file is at this version. 0: it must not exist.",
)
@click.option("--file", default="-", metavar="PATH", help="Read the text from here, not stdin.")
@encoding_option("stdin or --file")
@_folder
def put(
    name: str,
    content: str | None,
    file: str,
    encoding: str,
    if_version: int | None,
    folder: str | None,
) -> None:
    """Write TEXT or stdin to a file, whole, and print its new version."""
    from nestguard import supervisor

    if content is not None and file != "-":
        raise click.UsageError("the text was given twice; keep TEXT or --file")
    workspace = nestguard.Workspace(folder)
    supervisor.require_readable(file, "--file")
    if content is None and not (content := read_text(file, encoding)):
        raise click.UsageError('the text is empty; pipe the text in, or give "" to empty the file')
    click.echo(workspace.put(name, content, if_version=if_version))


@workspace_command.command("list")
@_folder
@json_option
def list_files(folder: str | None, as_json: bool) -> None:
    """Show the manifest: each file's status, version and cost."""
    entries = nestguard.Workspace(folder).entries()
    if as_json:
        terminal.print_json([entry._asdict() for entry in entries])
    elif not entries:
        click.echo("The workspace is empty; `nestguard map --workspace DIR` fills it.")
    else:
        rows = [
            (e.path, e.status, e.version, terminal.Money(to_micro(e.cost_usd)), e.reason)
            for e in entries
        ]
        headers = ("path", "status", "version", "cost", "reason")
        terminal.print_table(headers, rows, right=("version", "cost"), optional=("reason",))
