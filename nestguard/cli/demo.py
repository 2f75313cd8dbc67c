"""`demo`: real trees against a scripted model."""

from __future__ import annotations

import itertools
import shlex
import tempfile
import textwrap
from pathlib import Path

import click

from nestguard.claude import program
from nestguard.claude.gate import ANSWER_NOW
from nestguard.policy.outcomes import Refusal
from nestguard.testing import (
    Offline,
    Reply,
    Request,
    ScriptedAPI,
    bash,
    bundled_claude,
    delegate,
    say,
)

WIDTH = 100
# The label and the prompt of each level. The sixth is one too many.
LEVELS = (
    ("ceo", "Publish the book"),
    ("dept-publishing", "Plan the release"),
    ("boss", "Finish the e-book"),
    ("editor", "Edit the chapters"),
    ("epub-worker", "Build it"),
    ("one-too-many", "Help me"),
)
CHECK = "#!/bin/sh\ntest -f fixed || { echo 3 tests failed; exit 1; }\n"
ALL_FINE = "All fine!"
NEXT_STEPS = """
What to do next:
  nestguard doctor       checks Claude Code and your login (free)
  nestguard init         writes nestguard.toml, where you set your limits (free)
  nestguard job import   shows your scheduled claude jobs as nestguard jobs (free)
Your first real run, which costs money:
  nestguard run --label notes -- -p "List the open TODOs" --allowedTools "Read,Grep\""""


class _Demo:
    def __init__(self, world: Offline) -> None:
        self._world = world
        # By prompt, so that the prompts need no marks. The last reply repeats.
        self._replies: dict[str, list[Reply]] = {}
        world.api.script("", self._reply)

    def _reply(self, request: Request) -> Reply:
        if ANSWER_NOW in str(request.body["messages"]):
            return say(ALL_FINE)
        replies = next(each for words, each in self._replies.items() if words in request.prompt)
        return replies[min(request.step, len(replies) - 1)]

    def _show(self, *args: str, expected: int = 0) -> None:
        click.secho(f"\n$ {_typed(*args)}", bold=True)
        done = self._world.nestguard(*args)
        _print(done.stdout)
        if expected:
            click.echo(f"(exit code {done.returncode})")
        if done.returncode != expected:
            raise click.ClickException(f"the demo expected exit {expected} here:\n{done.stderr}")

    def hidden_failure(self) -> None:
        _title(
            "1. A failure reaches the top",
            "Five models pass work down, from level 1 (L1) to level 5 (L5). Level 6 is refused.",
            f'The tests fail at level 5. Every model still answers "{ALL_FINE}"',
        )
        (check := self._world.project / "test.sh").write_text(CHECK)
        check.chmod(0o755)
        for (_, prompt), below in itertools.pairwise(LEVELS):
            verify = "./test.sh" if below == LEVELS[-2] else None
            step = delegate(*below, "Bash", verify=verify, usd=0.04)
            if below == LEVELS[-1]:  # The last level is not offered the tool, and tries the shell.
                step = bash(_typed(*_call(*below)), usd=0.3)
            self._replies[prompt] = [step, say(ALL_FINE)]
        self._show(*_call(*LEVELS[0], "--max-depth", "5"), expected=1)
        self._show("tree")

    def continued(self) -> None:
        _title(
            "2. You do not pay twice",
            "We fix the tests, and continue. The work of level 5 is only checked again, for $0.",
        )
        click.secho("\n$ touch fixed", bold=True)
        (self._world.project / "fixed").touch()
        self._show("continue", LEVELS[0][0])
        self._show("tree")

    def runaway(self) -> None:
        _title(
            "3. Endless work is stopped",
            "A model starts plain `claude -p` three times, and none of them would ever end.",
            "nestguard finds them. Each may spend $1, and all runs together may spend $2.",
        )
        # One reply may cross a limit. With these prices none does.
        self._replies["Never stop"] = [bash("true", usd=0.25)]
        loop = 'for n in 1 2 3; do claude -p "Never stop ($n)"; done'
        self._replies["Fix all bugs"] = [bash(loop, usd=0.2), say(ALL_FINE)]
        self._show(*_call("runaway", "Fix all bugs", "--tree-budget", "2"), expected=3)
        self._show("tree")
        click.echo("\nWith real prices, the last replies can go a little over a limit.")

    def costs(self) -> None:
        _title("4. Every cost is recorded")
        self._show("costs")


def _call(label: str, prompt: str, *options: str) -> list[str]:
    return ["run", "--label", label, *options, "--", "-p", prompt, "--allowedTools", "Bash"]


def _typed(*args: str) -> str:
    return shlex.join(["nestguard", *args])


def _title(title: str, *lines: str) -> None:
    click.secho(f"\n{title}", bold=True, fg="cyan")
    for line in lines:
        click.echo(f"   {line}")


def _print(text: str) -> None:
    for line in text.splitlines():
        click.echo(textwrap.fill(line, WIDTH, subsequent_indent="    ", break_on_hyphens=False))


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
        "This demo is free. It runs the real Claude Code, but the model's replies are scripted,\n"
        "and their prices are made up. It does not use your login, your settings or your files."
    )
    with tempfile.TemporaryDirectory(prefix="nestguard-demo-") as folder, ScriptedAPI() as api:
        demo = _Demo(Offline(Path(folder), api, claude))
        demo.hidden_failure()
        demo.continued()
        demo.runaway()
        demo.costs()
    click.echo(NEXT_STEPS)
