"""What a session asks of its caller, and the control requests whose answers it awaits."""

import itertools
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from nestguard.claude import protocol
from nestguard.claude.protocol import Answer, Event


class Do(Enum):
    """Each kind of action, with what its value is."""

    SEND = auto()  # a message
    # A message that lets `claude` go on, and so is not for a run that is stopping.
    RELEASE = auto()
    END_INPUT = auto()
    KILL = auto()
    END_COMMAND = auto()  # the text of a Bash command that has timed out
    STOP = auto()  # a Verdict
    INTERRUPTED = auto()
    CONFIRM = auto()  # the handshake's Confirmed
    MOVE = auto()  # the folder in which `claude` now works
    RECORD = auto()  # a Fact
    # Book the cost and the reservations, and decide on the requests that wait at the gate.
    SETTLE = auto()
    SERVE = auto()  # the id of a control request, and its message for nestguard's MCP server
    DELIVERED = auto()  # a Message that is in the request now going out
    NOTICE = auto()  # a text
    LOG = auto()  # an event's line
    LOG_STRAY = auto()  # a line that is not an event
    FORWARD = auto()  # an event's line, for the caller's stdout


class Action(NamedTuple):
    do: Do
    value: Any = None


class Channel:
    def __init__(self) -> None:
        self._actions: list[Action] = []
        self._numbers = itertools.count()
        self._awaited: dict[str, Callable[[Answer], None]] = {}

    @property
    def is_quiet(self) -> bool:
        return not self._awaited

    def do(self, do: Do, value: Any = None) -> None:
        self._actions.append(Action(do, value))

    def take_actions(self) -> list[Action]:
        actions, self._actions = self._actions, []
        return actions

    def ask(self, then: Callable[[Answer], None], subtype: str, /, **fields: object) -> None:
        ident = str(next(self._numbers))
        self._awaited[ident] = then
        self.do(Do.SEND, protocol.request(ident, subtype, **fields))

    def deliver(self, event: Event) -> None:
        reply = protocol.table(event.get("response"))
        if then := self._awaited.pop(str(reply.get("request_id")), None):
            answer = protocol.table(reply.get("response"))
            then(answer if reply.get("subtype") == "success" else None)
