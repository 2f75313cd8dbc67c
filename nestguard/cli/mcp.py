"""`mcp`: the delegate tool for a Claude Code that nestguard did not start."""

import contextlib
import itertools
import json
import os
import select
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import click

from nestguard import supervisor
from nestguard.claude import protocol, tools
from nestguard.cli.run import options_of
from nestguard.cli.supervising import report
from nestguard.config.settings import Settings
from nestguard.policy.outcomes import UsageError
from nestguard.policy.runs import Kind
from nestguard.supervisor import StopHandle, stop_on_signals

# Claude Code gives up on a call that stays silent for long.
PROGRESS_SECONDS = 20


@click.command("mcp", params=options_of("mcp"))
def mcp_command(**options: Any) -> None:
    """Offer the delegate tool to an interactive Claude Code, as an MCP server on stdio.

    A session's children are one tree with one budget, and end when the session does. Without
    --timeout, each child has the default timeout, and the session has none.

    \b
      claude mcp add nestguard -- nestguard mcp --label session --allowed-tools "Read,Edit"
    """
    given = {name: value for name, value in options.items() if value != ()}
    if "allowed_tools" not in given:
        given["allowed_tools"] = Settings.for_folder().job(given["label"]).allowed_tools
    if given["allowed_tools"] is None:
        raise UsageError('name the tools that children may have: --allowed-tools "Read,Edit"')
    request = supervisor.parse_request(Kind.GROUP, given.pop("label"), (), given)
    stop = stop_on_signals()
    with supervisor.SessionTree(request) as tree:
        _Stdio(tools.Server([tree.tool])).serve(stop)
    if tree.result:
        report(tree.result)
        sys.exit(tree.result.exit_code)


class _Stdio:
    def __init__(self, server: tools.Server) -> None:
        self._server = server
        self._writing = threading.Lock()
        # Of the calls that are at work.
        self._progress_tokens: set[object] = set()

    def serve(self, stop: StopHandle) -> None:
        for line in self._lines(stop):
            try:
                message = dict(json.loads(line))
                self._server.receive(message, self._reply_to(message))
            except (AttributeError, TypeError, ValueError):
                self._send({"id": None, "error": {"code": -32600, "message": "not JSON-RPC"}})

    def _lines(self, stop: StopHandle) -> Iterator[bytes]:
        lines, counts, due = protocol.LineBuffer(), itertools.count(), 0.0
        while not stop.verdict:
            if select.select([0], [], [], 0.1)[0]:
                if not (chunk := os.read(0, 2**16)):
                    return
                yield from lines.feed(chunk)
            if time.monotonic() > due:
                due = time.monotonic() + PROGRESS_SECONDS
                for token in list(self._progress_tokens):
                    params = {"progressToken": token, "progress": next(counts)}
                    self._send({"method": "notifications/progress", "params": params})

    def _reply_to(self, message: Mapping[str, Any]) -> Callable[[Mapping[str, Any]], None]:
        token = ((message.get("params") or {}).get("_meta") or {}).get("progressToken")
        if token is not None:
            self._progress_tokens.add(token)

        def reply(answer: Mapping[str, Any]) -> None:
            self._progress_tokens.discard(token)
            if "id" in message and "method" in message:
                self._send(answer)

        return reply

    def _send(self, message: Mapping[str, Any]) -> None:
        with self._writing, contextlib.suppress(BrokenPipeError):  # The session has gone.
            print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)
