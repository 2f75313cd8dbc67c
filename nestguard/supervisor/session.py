"""One `claude` process from start to end.

A reader thread holds the conversation and may block; the supervisor's thread keeps the time.
"""

from __future__ import annotations

import functools
import os
import signal
import time
from collections import deque
from collections.abc import Iterator, Mapping

from nestguard.claude import endings, gate, protocol
from nestguard.claude.launch import Launch
from nestguard.claude.protocol import Event
from nestguard.claude.transcript import Fact, Transcript, describe_call
from nestguard.policy.outcomes import Cause, failed
from nestguard.policy.units import format_seconds
from nestguard.policy.usage import Meter
from nestguard.supervisor import handshake
from nestguard.supervisor.channel import Answer, Channel
from nestguard.supervisor.ignition import Started
from nestguard.supervisor.node import Node
from nestguard.supervisor.output import Output
from nestguard.supervisor.process import Worker, chunks
from nestguard.supervisor.spending import LAST_WORD, Spending

READING_SECONDS = 1.0
MAX_STRAY_LINES = 1000
# The first 401 may only mean that a token is due to be refreshed.
MAX_LOGIN_FAILURES = 2
# A subagent's text is not streamed, so its long answers look like silence.
SUBAGENT_PATIENCE = 4


class _Ended(Exception):
    pass


class Session:
    def __init__(self, node: Node, started: Started) -> None:
        self._node = node
        self._launch, self._child, self._line = started
        self._limits = node.plan.settings.limits
        self._channel = Channel(started.line)
        self._unsent = deque(node.plan.messages)
        self._held_result: bytes | None = None
        self._gated = self._heard = self._finishing = False
        self._stray_lines = 0
        self._last_sign = self._last_reading = time.monotonic()
        self.seen = Transcript(Meter(), node.mask.text)
        self.spending = Spending(node, self._channel, self.seen)
        self.stderr = Output(node.log, "stderr")
        self.prompted = self.lingered = False
        self.relaunch: Launch | None = None

    def run(self) -> int:
        """Returns `claude`'s exit code."""
        self._node.mask_secrets()
        self._child.pump("stderr", self.stderr)
        self._child.readers.append(Worker(self._converse))
        # The one signal on which `claude` still reports its cost.
        self._node.supervise(self._child, signal.SIGINT, self._keep_time)
        code = self._child.popen.returncode
        return -signal.SIGKILL if code is None else code

    def _converse(self) -> None:
        self._lines = protocol.lines(self._chunks())
        try:
            self._begin()
            for line in self._lines:
                self._take(line)
        except _Ended:
            pass
        except protocol.LineTooLong as error:
            self._node.stop(failed(Cause.CLAUDE, str(error)))

    def _chunks(self) -> Iterator[bytes]:
        # Our own copy, so that the end of the session cannot close it under a blocked reader.
        with open(os.dup(self._line.fileno()), "rb") as line:
            yield from chunks(line.fileno(), self._child.swept)

    def _begin(self) -> None:
        try:
            terms = handshake.shake(self._node, self._launch, self._ask)
        except handshake.Relaunch as wanted:
            self.relaunch = wanted.launch
            self._child.signal(signal.SIGKILL)
            raise _Ended from None
        self.seen.meter, self.spending.exact_readings, self._gated = terms
        self._node.log.text("prompt", self._node.plan.prompt)
        self._go_on()

    def _ask(self, requests: Mapping[str, Mapping[str, object]]) -> list[Answer]:
        answers: dict[str, Answer] = {}
        for subtype, fields in requests.items():
            self._channel.ask(functools.partial(answers.__setitem__, subtype), subtype, **fields)
        while len(answers) < len(requests):
            if (line := next(self._lines, None)) is None:
                raise _Ended
            self._take(line)
        self._heard = True
        return [answers[subtype] for subtype in requests]

    def _go_on(self) -> None:
        """Send the next prompt, or finish."""
        if self._node.check_for_stop():
            return
        if self._unsent and self.seen.first_error is None:
            self.prompted, self._node.cost_is_final = True, False
            self.seen.prompted()
            self._channel.send(self._unsent.popleft())
        else:
            self._finish()

    def _finish(self) -> None:
        def close(final: bool) -> None:
            self._node.cost_is_final |= final
            self._channel.end_input()

        if not self._finishing:
            self._finishing, self._last_sign = True, time.monotonic()
            # A result can be older than what background work has spent.
            self.spending.read_exactly(close) if self.seen.used_background else close(False)

    def _take(self, line: bytes) -> None:
        node = self._node
        if protocol.is_delta(line):
            self._last_sign = time.monotonic()
            if self._launch.line.has("--include-partial-messages"):
                self._pass_on(line)
        elif (event := protocol.decode(line)) is None:
            self._stray_lines += 1
            node.log.text("stray", line[:2000].decode(errors="replace"))
            if self._stray_lines == MAX_STRAY_LINES:
                node.stop(failed(Cause.CLAUDE, "claude prints lines that are not stream-json"))
        elif event["type"] == "control_response":
            self._channel.deliver(event)
        elif event["type"] == "control_request":
            self._last_sign = time.monotonic()
            self._serve(event)
        elif event["type"] not in ("control_cancel_request", "keep_alive"):
            self._heard, self._stray_lines, self._last_sign = True, 0, time.monotonic()
            self._follow(event, line)

    def _follow(self, event: Event, line: bytes) -> None:
        node, seen, kind = self._node, self.seen, event["type"]
        self._record(seen.feed(event))
        is_state = event.get("subtype") == "session_state_changed"
        if kind == "result":
            self.spending.book()
            node.cost_is_final = seen.has_cost and not seen.used_background
        # Before the handshake is over, nothing may release the prompt.
        has_had_a_turn = seen.result and (self.prompted or seen.first_error)
        if (kind == "result" or is_state) and has_had_a_turn and seen.is_at_rest:
            self._go_on()
        elif kind == "user" and not self._gated:
            self.spending.read()
        if seen.login_failures >= MAX_LOGIN_FAILURES:
            node.stop(endings.bad_login("the API answers 401"))
        if not is_state:
            node.log.masked("claude", node.mask.line(line))
            if self._held_result and (kind == "result" or event.get("subtype") == "init"):
                self._pass_on(self._held_result)
                self._held_result = None
            if kind == "result":
                self._held_result = line
            else:
                self._pass_on(line)

    def _pass_on(self, line: bytes) -> None:
        if sink := self._node.listener.events:
            sink(line + b"\n")
            self._last_sign = time.monotonic()

    def _record(self, facts: list[Fact]) -> None:
        for kind, data in facts:
            self._node.event(kind, **data)
            if kind == "subagent_ended" and data["status"] != "completed":
                self._node.notice(f"a subagent {data['status']}: {data['reason']}")

    def _serve(self, event: Event) -> None:
        ident, request = str(event.get("request_id")), event.get("request")
        if isinstance(request, dict) and request.get("subtype") == "hook_callback":
            # A child's admission counts on its parent's cost being fresh.
            self.spending.read(lambda: self._open_gate(ident, request))
        else:
            self._channel.send(protocol.response(ident, None))

    def _open_gate(self, ident: str, request: Event) -> None:
        node, name = self._node, str(request.get("callback_id"))
        if node.check_for_stop():
            return  # Unanswered, the gate keeps `claude` from making another request.
        call, reply = request.get("input") or {}, {}
        self.seen.passes_gate(call, entering=name == protocol.BEFORE_TOOL)
        if name != protocol.BEFORE_TOOL:
            words, node.words_for_model = node.words_for_model, []
            if words := words + [LAST_WORD] * bool(self.spending.overdrawn):
                reply = protocol.context(name, "\n".join(words))
        elif self.spending.overdrawn and call.get("tool_name") != "StructuredOutput":
            self.seen.overlook(str(call.get("tool_use_id")))
            reply = protocol.denial(LAST_WORD)
        elif reason := gate.objection(call, self._launch):
            what = describe_call(call.get("tool_name"), call.get("tool_input"), node.mask.text)
            self._record(self.seen.deny(str(call.get("tool_use_id")), what))
            reply = protocol.denial(reason)
        self._channel.send(protocol.response(ident, reply))

    def _keep_time(self) -> None:
        now, seen, limits = time.monotonic(), self.seen, self._limits
        if self.prompted and now - self._last_reading > READING_SECONDS and self._channel.is_quiet:
            self._last_reading = now
            self.spending.read()
        silence = now - self._last_sign
        if silence < min(limits.linger_timeout, limits.start_timeout, limits.stall_timeout):
            return
        answered = seen.result is not None and not seen.in_turn and not seen.subagents
        if self._finishing or answered:
            # A background command may bring another turn, or be a server that never ends.
            awaited = seen.background_tasks and not self._finishing
            patience = limits.stall_timeout if awaited else limits.linger_timeout
            if silence > patience and not self._waits_on_a_child():
                self._end_lingering()
        elif seen.waits_on_a_command:
            self._last_sign = now
        elif not self._heard:
            self._stop_after(silence, limits.start_timeout, "did not start within", "start_timeout")
        else:
            patience = limits.stall_timeout * (SUBAGENT_PATIENCE if seen.subagents else 1)
            self._stop_after(silence, patience, "was silent for", "stall_timeout")

    def _waits_on_a_child(self) -> bool:
        if waits := self._node.has_live_children():
            self._last_sign = time.monotonic()
        return waits

    def _end_lingering(self) -> None:
        if self._finishing:
            self.lingered = True
            self._child.signal(signal.SIGKILL)
        else:
            self._finish()

    def _stop_after(self, silence: float, limit: float, what: str, key: str) -> None:
        if silence > limit and not self._waits_on_a_child():
            reason = f"claude {what} {format_seconds(limit)} ([limits] {key})"
            self._node.stop(failed(Cause.TIMEOUT, reason))
