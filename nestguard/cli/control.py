"""The commands that act on runs: `status`, `stop`, `tell`, `pause` and `resume`."""

from __future__ import annotations

import contextlib
import functools
import unicodedata
from collections.abc import Callable

import click

from nestguard import supervisor
from nestguard.cli import diagnostics, live_runs
from nestguard.cli.common import settled_ledger
from nestguard.config.settings import Settings
from nestguard.ledger import holds, queries
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import Cause, Refusal
from nestguard.policy.units import parse_label


@click.command("status", context_settings={"ignore_unknown_options": True})
@click.argument("word", type=click.Choice(["ok", "partial", "failed"], case_sensitive=False))
@click.argument("reason", nargs=-1)
def status_command(word: str, reason: tuple[str, ...]) -> None:
    """Report how the current run went. The last report counts."""
    supervisor.report_status(f"{word.upper()} {' '.join(' '.join(reason).split())}".strip())


@click.command("stop")
@click.argument("name", required=False, metavar="[RUN]", shell_complete=live_runs.complete)
@click.option("--label", metavar="NAME", help="Every live run with this label.")
@click.option("--all", "everything", is_flag=True, help="Every live run.")
def stop_command(name: str | None, label: str | None, everything: bool) -> None:
    """Stop runs with everything below them, and return when they are gone.

    RUN is the start of a run's id, a label, or label@Ln. If it names several live runs, they are
    listed and none is stopped. From inside a tree, only the caller's descendants can be stopped.
    """
    if bool(name) + bool(label) + everything != 1:
        raise click.UsageError("name one of RUN, --label NAME and --all")
    with Ledger() as ledger:
        caller = supervisor.enclosing_run(ledger)
        if name:
            run = live_runs.named(ledger, name, caller, ", or stop them all with --label")
            chosen = [] if run.ended else [run]
        else:
            wanted = unicodedata.normalize("NFC", label or "")
            live = live_runs.within_reach(ledger, caller)
            chosen = [run for run in live if everything or run.label == wanted]
        supervisor.stop_runs(ledger, chosen, by_owner=caller is None)
    for run in chosen:
        click.echo(f"stopped {run.key} ({run.id})")
    if not chosen:
        click.echo("nothing to stop: no such run is live")


@click.command("tell", context_settings={"allow_interspersed_args": False})
@click.option("--wait", is_flag=True, help="Return once it is delivered. Put this before RUN.")
@click.argument("name", metavar="RUN", shell_complete=live_runs.complete)
@click.argument("words", nargs=-1, metavar="TEXT")
def tell_command(name: str, words: tuple[str, ...], wait: bool) -> None:
    """Pass a message to a live run's model, which gets it with its next request.

    RUN is as for `stop`. All that follows it is the text, of at most 4,000 characters. From inside
    a tree, only the caller's descendants can be told.
    """
    if words[-1:] == ("--wait",) and len(words) > 1:
        raise click.UsageError("put --wait before RUN; all after RUN is the message")
    text = " ".join(words[1:] if words[:1] == ("--",) else words)
    with supervisor.explaining_sandbox(), settled_ledger() as ledger:
        caller = supervisor.enclosing_run(ledger)
        run = live_runs.model_of(ledger, live_runs.named(ledger, name, caller))
        is_delivered = supervisor.send_message(ledger, run, text, caller, waits=wait)
    if is_delivered:
        click.echo(f"delivered to {run.key} ({run.id})")
    else:
        click.echo(f"sent to {run.key} ({run.id}); its model gets it with its next request")


def _label_or_all(command: Callable[[str], None]) -> Callable[..., None]:
    """Calls the command with the label that was named; "" stands for everything."""

    @click.argument("name", required=False, metavar="[LABEL]")
    @click.option("--label", metavar="NAME", help="The same as the argument.")
    @click.option("--all", "everything", is_flag=True, help="The same as no label.")
    @functools.wraps(command)
    def with_label(name: str | None, label: str | None, everything: bool) -> None:
        if (name is not None) + (label is not None) + everything > 1:
            raise click.UsageError("name one label, or give --all")
        chosen = label if name is None else name
        try:
            subject = "" if chosen is None else parse_label(chosen)
        except ValueError as error:
            raise click.UsageError(str(error)) from None
        command(subject)

    return with_label


@click.command("pause")
@_label_or_all
def pause_command(subject: str) -> None:
    """Refuse new runs, all or those of one label, until `nestguard resume`.

    Live runs go on; `nestguard stop` ends them.
    """
    with Ledger() as ledger:
        supervisor.require_owner(ledger, "pause")
        holds.place(ledger, holds.Hold(Cause.PAUSE, subject, None))
        is_known = not subject or queries.latest(ledger, 1, label=subject)
    click.echo(f"paused {subject or 'everything'}")
    with contextlib.suppress(Refusal, OSError):  # A broken configuration may well have the job.
        if not is_known and subject not in Settings.for_folder().job_names:
            diagnostics.say("warning", f"no run or job has the label {subject}; check its spelling")


@click.command("resume")
@_label_or_all
def resume_command(subject: str) -> None:
    """End one label's pause or, with no label, every pause and usage limit."""
    with Ledger() as ledger:
        supervisor.require_owner(ledger, "resume")
        standing = holds.standing(ledger)
        lifted = [h for h in standing if not subject or h[:2] == (Cause.PAUSE, subject)]
        for hold in lifted:
            holds.lift(ledger, hold)
            paused = hold.cause is Cause.PAUSE
            click.echo(
                f"resumed {hold.subject or 'everything'}" if paused else "lifted a usage limit"
            )
    if subject and holds.Hold(Cause.PAUSE, "", None) in standing:
        click.echo("everything is still paused; `nestguard resume` lifts that")
    elif not lifted:
        click.echo(f"{subject} was not paused" if subject else "nothing was paused")
