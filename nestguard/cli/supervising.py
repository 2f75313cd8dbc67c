"""What the commands that start a run have in common: signals, and recording wrong calls."""

from __future__ import annotations

import signal
import sys
from typing import NoReturn

import click

from nestguard.cli.printing import Printer
from nestguard.policy.outcomes import WrongCall, stopped
from nestguard.policy.runs import UNNAMED, Kind
from nestguard.supervisor.request import Request, StopHandle
from nestguard.supervisor.result import Result
from nestguard.teamwork import single


def stop_on_signals() -> StopHandle:
    handle = StopHandle()

    def stop(number: int, _frame: object) -> None:
        handle.request(stopped(number, signal.Signals(number).name))

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP):
        # `nohup` asks for hangups to be ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, stop)
    return handle


def supervise(request: Request) -> NoReturn:
    """Run the request, print what it gives, and exit with its code."""
    printer = Printer(request)
    finish(printer, single.run(request, stop_on_signals(), printer))


def finish(printer: Printer, result: Result) -> NoReturn:
    # Nothing is left to stop, and a blocked write must not outlast a signal.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    sys.exit(printer.finish(result))


class RunCommand(click.Command):
    """A mistyped option is a refusal like any other, which a parent must not overlook."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words = list(args)
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            mend = f"Usage: nestguard {self.name} --label NAME [OPTIONS] -- ARGUMENTS"
            kind = Kind.EXEC if self.name == "exec" else Kind.CLAUDE
            rest = words[words.index("--") + 1 :] if "--" in words else []
            refusal = WrongCall(f"{error.format_message()} {mend}")
            supervise(Request(kind, _label_in(words), rest, {}, refusal=refusal))


def _label_in(words: list[str]) -> str:
    for word, following in zip(words, [*words[1:], UNNAMED], strict=False):
        name, equals, value = word.partition("=")
        if name == "--label":
            return value if equals else following
    return UNNAMED
