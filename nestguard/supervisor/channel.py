"""The two-way line to one `claude` process: requests out, answers and events in."""

from __future__ import annotations

import _socket
import contextlib
import itertools
import threading
from collections.abc import Callable, Mapping
from typing import Any

from nestguard.claude import protocol
from nestguard.claude.protocol import Event

# None stands for a request that this CLI does not support.
Answer = dict[str, Any] | None


class Channel:
    def __init__(self, line: _socket.socket) -> None:
        self._line = line
        self.closed = False
        self._sending = threading.Lock()
        self._numbers = itertools.count()
        self._awaited: dict[str, Callable[[Answer], None]] = {}

    @property
    def is_quiet(self) -> bool:
        """Whether a short request can be sent without any risk of blocking."""
        return not (self._awaited or self._sending.locked() or self.closed)

    def send(self, message: Mapping[str, Any]) -> None:
        # If `claude` is gone, its exit tells the story.
        with self._sending, contextlib.suppress(OSError):
            self._line.sendall(protocol.encode(message), getattr(_socket, "MSG_NOSIGNAL", 0))

    def ask(self, then: Callable[[Answer], None], subtype: str, **fields: object) -> None:
        ident = str(next(self._numbers))
        self._awaited[ident] = then
        self.send(protocol.request(ident, subtype, **fields))

    def deliver(self, event: Event) -> None:
        reply = event.get("response")
        if isinstance(reply, dict) and (
            then := self._awaited.pop(str(reply.get("request_id")), None)
        ):
            body = reply.get("response")
            answer = body if isinstance(body, dict) else {}
            then(answer if reply.get("subtype") == "success" else None)

    def end_input(self) -> None:
        self.closed = True
        with contextlib.suppress(OSError):
            self._line.shutdown(_socket.SHUT_WR)
