"""The click side of the commands that start a run."""

from __future__ import annotations

from typing import Any

import click

from nestguard.cli.options import OPTIONS, OPTIONS_OF
from nestguard.cli.supervising import supervise
from nestguard.policy.outcomes import WrongCall
from nestguard.policy.runs import UNNAMED, Kind
from nestguard.supervisor.request import Request


class RunCommand(click.Command):
    def __init__(self, name: str, params: list[click.Parameter], **settings: Any) -> None:
        shared = [
            click.Option([f"--{option}"], metavar=metavar, help=text, **more)
            for option, (metavar, text, more) in OPTIONS.items()
            if option in OPTIONS_OF[name]
        ]
        super().__init__(name, params=[*shared, *params], **settings)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A mistyped option is a refusal like any other, which a parent must not overlook."""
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
