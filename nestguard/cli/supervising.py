"""What the commands that start a run have in common: signals, output and the exit code."""

from __future__ import annotations

import functools
import itertools
import json
import os
import select
import signal
import stat
import sys
from collections.abc import Sequence
from typing import IO, Any, NoReturn

from nestguard import workspace
from nestguard.claude import arguments, owner_hooks, program, protocol
from nestguard.cli import diagnostics
from nestguard.policy.outcomes import Cause, Outcome, UsageError
from nestguard.policy.runs import ADOPTED, RUN_ID, Kind, Run
from nestguard.policy.units import format_cost, format_usd, to_micro
from nestguard.reports.terminal import Table
from nestguard.supervisor import (
    Listener,
    Request,
    Result,
    parse_request,
    retry_hint,
    stop_on_signals,
)

MAX_HELD_BYTES = 16 * 2**20
# Output that neither the Bash tool nor `| head` would cut.
SHORT_BYTES, SHORT_LINES = 2000, 5


def supervise(request: Request) -> NoReturn:
    """Run the request, print what it gives, and exit with its code."""
    printer = Printer(request)
    finish(printer, workspace.run(request, stop_on_signals(), printer))


def finish(printer: Printer, result: Result) -> NoReturn:
    # Nothing is left to stop, and a blocked write must not outlast a signal.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    code = printer.finish(result)
    is_in_hook = owner_hooks.is_marked(os.environ.get, os.environ.get(RUN_ID, ""))
    # From a hook, exit 2 would mean "block".
    sys.exit(1 if is_in_hook and result.cause is Cause.CALL else code)


def request_for(command: str, argv: Sequence[str], values: dict[str, Any]) -> Request:
    """From the options' values as click names them."""
    # A repeatable option that was not given is an empty tuple.
    options = {name: value for name, value in values.items() if value != ()}
    kind = Kind.EXEC if command == "exec" else Kind.CLAUDE
    request = parse_request(kind, options.pop("label"), argv, options)
    return request._replace(reads_stdin=command != "map")


def adopt(claude_args: Sequence[str]) -> None:
    """What the `claude` shim calls: it makes a plain call a child of its caller."""
    line = arguments.parse(claude_args)
    if line.spends_nothing:
        path = program.locate()
        os.execve(path, [path, *claude_args], os.environ)
    # Without a terminal, `claude` prints and exits even without -p.
    argv = claude_args if os.isatty(1) else ("-p", *claude_args)
    request = Request(Kind.CLAUDE, ADOPTED, argv, reads_stdin=True, adopted=True)
    if line.prompt in arguments.UNSUPERVISED_COMMANDS and not line.has("--print"):
        refusal = UsageError(f"`claude {line.prompt}` cannot be supervised; use claude -p")
        request = request._replace(verdict=refusal.verdict)
    supervise(request)


class Printer(Listener):
    """Stdout as `claude` or the command would have printed it, and the verdict beside it."""

    def __init__(self, request: Request) -> None:
        self._kind = request.kind
        self._nested = self._finished = False
        self._read_by_model = False
        self._at_line_start = True
        self._printed_result: object = None
        self._write_error: OSError | None = None
        self._held: dict[int, IO[bytes]] = {}
        line = arguments.parse(() if request.kind is Kind.EXEC else request.argv)
        self.format = line.output_format
        self._saves = workspace.is_used_by(request)
        if request.kind is not Kind.CLAUDE:
            self.stdout = functools.partial(self._write, 1)
            self.stderr = functools.partial(self._write, 2)
        elif self.format == "stream-json" and not self._saves:
            self.events = self._write_event
        elif self.format == "json" and line.has("--verbose") and not self._saves:
            self.format, self.events = "json-array", self._hold_event

    def planned(self, run: Run, under_a_model: bool) -> None:
        diagnostics.bind(run_id=run.id, label=run.label)
        self._nested = bool(run.ancestor_ids)
        self._read_by_model = under_a_model or "CLAUDECODE" in os.environ
        if under_a_model and self._kind is not Kind.CLAUDE:
            # The Bash tool cuts long output, so the verdict has to come first.
            self.stdout = functools.partial(self._hold_some, 1)
            self.stderr = functools.partial(self._hold_some, 2)

    def waiting(self, run: Run, reason: str) -> None:
        if diagnostics.is_watched():
            diagnostics.say("info", f"{run.key} waits: {reason}", run_id=run.id)

    def _write(self, descriptor: int, data: bytes) -> None:
        if descriptor == 1 and data:
            self._at_line_start = data.endswith(b"\n")
        rest = memoryview(data)
        try:
            while rest:
                try:
                    rest = rest[os.write(descriptor, rest) :]
                except BlockingIOError:
                    select.select([], [descriptor], [])
        except BrokenPipeError:
            # `| head` has what it wanted. Only a command that is still writing needs to know.
            if self._kind is Kind.EXEC and not self._finished:
                raise
        except OSError as error:
            if descriptor == 1:
                self._write_error = error

    def _write_event(self, line: bytes) -> None:
        if b'"type":"result"' in line and (event := protocol.decode(line)):
            self._printed_result = event.get("uuid")
        self._write(1, line)

    def _hold_some(self, descriptor: int, data: bytes) -> None:
        """A command that prints without end must not fill the disk."""
        self._hold(descriptor, data)
        if self._held[descriptor].tell() > MAX_HELD_BYTES:
            self._release(descriptor)

    def _release(self, descriptor: int) -> None:
        with self._held.pop(descriptor) as held:
            held.seek(0)
            while chunk := held.read(2**16):
                self._write(descriptor, chunk)

    def _hold(self, descriptor: int, data: bytes) -> None:
        if descriptor not in self._held:
            import tempfile  # With shutil and random, it takes 4 ms.

            self._held[descriptor] = tempfile.SpooledTemporaryFile(2**20)  # noqa: SIM115
        self._held[descriptor].write(data)

    def _hold_event(self, line: bytes) -> None:
        self._hold(1, line.rstrip(b"\n") + b",")

    def _print(self, text: str) -> None:
        self._write(1, text.encode(errors="replace"))

    def _places_of_verdict(self, result: Result) -> tuple[bool, bool]:
        """Whether it goes first on stderr, and last on stdout. A model that reads both streams as
        one gets it once, unless a pipe may cut off either end."""
        try:
            if not (self._read_by_model and os.path.sameopenfile(1, 2)):
                return True, True
        except OSError:
            return True, True
        if self._is_short(result):
            return False, True
        return True, not stat.S_ISREG(os.fstat(1).st_mode)

    def _is_short(self, result: Result) -> bool:
        printed = result.stderr.encode()
        if self._kind is Kind.CLAUDE:
            printed += result.text.encode(errors="replace")
        for held in self._held.values():
            held.seek(0)
            printed += held.read(SHORT_BYTES + 1)
        is_streamed = self.format == "stream-json"
        return (
            not is_streamed and len(printed) <= SHORT_BYTES and printed.count(b"\n") <= SHORT_LINES
        )

    def finish(self, result: Result) -> int:
        """Returns the exit code."""
        self._finished = True
        diagnostics.bind(run_id=result.run_id, label=result.label)
        if self._read_by_model:  # Fresh money and more tools are for the owner to give.
            result = result._replace(continue_command=None)
        first, last = self._places_of_verdict(result)
        # A caller that kept stdin open has had its last result already.
        is_printed = self._printed_result and self._printed_result == (result.raw or {}).get("uuid")
        # `2>&1` must give a script what plain `claude` would. An OK run's notices are in its JSON,
        # and its root reports them too.
        is_in_json = self.format != "text" and not is_printed
        is_said_elsewhere = is_in_json or (self._nested and not self._read_by_model)
        if not result.ok or result.plan or not is_said_elsewhere or diagnostics.is_watched():
            report(result, offers_retry=self._nested, with_verdict=first)
        self._write(2, result.stderr.encode())
        if result.plan:
            self._print(_plan_text(result.plan, self.format))
            return 0
        is_array = self.format == "json-array"
        if is_array:
            self._print("[")
        for descriptor in list(self._held):
            self._release(descriptor)
        if self.format in ("json", "json-array", "stream-json"):
            if not is_printed:
                self._print(json_line(result, "]" if is_array else ""))
        else:
            if self._kind is Kind.CLAUDE and result.path:
                self._print(saved_line(result))
            elif self._kind is Kind.CLAUDE and (result.text or result.cause is Cause.NONE):
                self._print(result.text.removesuffix("\n") + "\n")
            # On a terminal, stderr has just said it.
            if last and not result.ok and not (os.isatty(1) and os.isatty(2) and not result.text):
                if not self._at_line_start:
                    self._print("\n")
                self._print(f"nestguard: {result.verdict}\n")
        if self._write_error:
            diagnostics.say("error", f"cannot write to stdout: {self._write_error.strerror}")
            return result.exit_code or 1
        return result.exit_code


def report(result: Result, *, offers_retry: bool = False, with_verdict: bool = True) -> None:
    """Say on stderr what went wrong, and what else is worth knowing."""
    if not result.ok:
        if with_verdict:
            diagnostics.say("error", result.verdict, **result.summary())
        if result.cause is not Cause.COMMAND:  # A command's output has been passed on.
            for line in result.output.splitlines():
                diagnostics.say("info", f"| {line}")
        for line in result.other_failures:
            diagnostics.say("error", f"also: {line}")
        if result.log and result.outcome is not Outcome.REFUSED:
            diagnostics.say("info", f"log: {result.log} (nestguard logs {result.run_id})")
        if offers_retry and (hint := retry_hint(result)):
            diagnostics.say("info", hint)
        if result.continue_command:
            diagnostics.say("info", f"to continue: {result.continue_command}")
    for notice in result.notices:
        diagnostics.say("warning", f"notice: {notice}")
    if result.ok and not result.plan and diagnostics.is_watched():
        cost = format_cost(to_micro(result.subtree_cost_usd), result.cost_exact)
        diagnostics.say("info", f"{result.verdict}, {cost}", **result.summary())


def saved_line(result: Result) -> str:
    """All that a parent gets of an answer that is in the workspace."""
    columns = (result.outcome.upper(), result.path or result.item, result.reason)
    return "\t".join(filter(None, columns)) + "\n"


def json_line(result: Result, closing: str = "") -> str:
    """`claude`'s result object, or one like it, with the verdict under `nestguard`."""
    stand_in = {
        "type": "result",
        "subtype": "success" if result.ok else "error_during_execution",
        "is_error": not result.ok,
        "total_cost_usd": result.subtree_cost_usd,
    }
    fields = {
        "result": result.text,
        **(result.raw or stand_in),
        "nestguard": result.kept_summary or result.summary(),
    }
    if result.structured_output is not None:
        fields["structured_output"] = result.structured_output
    if result.path:
        fields["result"] = saved_line(result).rstrip()
        fields.pop("structured_output", None)
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":")) + closing + "\n"


def _plan_text(plan: dict[str, Any], output_format: str) -> str:
    if output_format != "text":
        return json.dumps(plan, ensure_ascii=False) + "\n"
    rows: list[tuple[str | None, str | None]] = []
    for name, value in plan.items():
        if name.endswith("_usd") and value:
            name, value = name.removesuffix("_usd"), format_usd(to_micro(value))
        if value is not None:
            shown = (", ".join(value) or "none") if isinstance(value, list) else value
            label = name.replace("_", " ") + ":"
            rows += itertools.zip_longest([label], str(shown).splitlines())
    return f"{Table((), rows)}\n"
