"""Holds each model request at a hook until its price is reserved, and reads the cost. No I/O.

The caller looks at `next_request`, asks the ledger, and calls `grant()` or `refuse()`.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple

from nestguard.claude import protocol
from nestguard.claude.calls import MAIN
from nestguard.claude.channel import Channel, Do
from nestguard.claude.messages import ANSWER_AGAIN, Messages
from nestguard.claude.protocol import Answer, Event, Hook
from nestguard.claude.requests import Requests
from nestguard.claude.transcript import Transcript
from nestguard.policy.budget import LATER, Purpose, RequestKind
from nestguard.policy.outcomes import Verdict

ANSWER_NOW = "The budget is spent. Call no more tools, and write your final answer now."
READING_SECONDS = 1.0
# After this, a request that has not gone out may be waiting for a hook that starts a child.
UNSTARTED_SECONDS = 3.0


class Waiting(NamedTuple):
    agent: str
    kind: RequestKind
    purpose: Purpose
    # The hook's control request. None for a request that passed no hook, and has gone out.
    ident: str | None
    hook: str
    # For a turn after the work has ended, which hears whether there is money for it.
    then: Callable[[bool], None] | None = None


class Gate:
    def __init__(
        self,
        channel: Channel,
        transcript: Transcript,
        clock: Callable[[], float],
        has_children: Callable[[], bool],
    ) -> None:
        self.requests = Requests(clock)
        self.exact_readings = False
        #: `--bare` takes our hooks and calls none, which shows only at its first request.
        self.has_hooks = True
        self.is_metered = True
        #: False from a prompt until a reading that is known to be the last.
        self.cost_is_final = True
        #: Set once a request was refused. Subagents are then stopped, and the main thread answers.
        self.out_of_money: Verdict | None = None
        #: How many requests the main thread has had since.
        self.answers = 0
        #: What each agent should hear with its next request.
        self.for_model: defaultdict[str, list[str]] = defaultdict(list)
        self.messages = Messages()
        self._channel, self._transcript = channel, transcript
        self._clock, self._has_children = clock, has_children
        self._waiting: deque[Waiting] = deque()
        self._last_reading = clock()
        self._response_has_ended = self._is_interrupted = self._has_seen_hook = False

    @property
    def next_request(self) -> Waiting | None:
        if not self._waiting:
            return None
        first = self._waiting[0]
        return first._replace(purpose=Purpose.ANSWER) if self.out_of_money else first

    def grant(self, price: int) -> None:
        agent, _, _, ident, hook, then = self._waiting.popleft()
        flight = self.requests.grant(agent, price)
        if self.out_of_money:
            self.answers += 1
        if ident is None:
            flight.has_started = True
        elif then:
            then(True)
        else:
            self._open(ident, hook, agent)

    def refuse(self, verdict: Verdict) -> None:
        if then := self._waiting[0].then:  # The work has ended, so nothing is cut short.
            self._waiting.popleft()
            then(False)
            return
        if self.out_of_money:
            self._waiting.clear()
            self._channel.do(Do.STOP, self.out_of_money)
            return
        self.out_of_money = verdict
        waiting, self._waiting = self._waiting, deque()
        for request in waiting:
            self._enqueue(request)

    def stop(self, verdict: Verdict) -> None:
        """Refuse the next request where not even an answer may be paid for."""
        if self._waiting[0].then:
            self.refuse(verdict)
        else:
            self._waiting.clear()
            self._channel.do(Do.STOP, verdict)

    def cancel(self, ident: str) -> None:
        self._waiting = deque(each for each in self._waiting if each.ident != ident)

    def arrive(self, ident: str, hook: str, call: Event) -> None:
        """A hook that comes between two of an agent's requests, or after its last."""
        agent = str(call.get("agent_id") or MAIN)
        flight, self._has_seen_hook = self.requests.of(agent), True
        if hook == Hook.PROMPT and flight and not flight.has_started:
            self._open(ident, hook, agent)  # It was reserved at admission, or at the last hook.
            return
        if hook == Hook.SUBAGENT_START:
            # A forked skill takes the main thread's turn.
            self.requests.cancel_unstarted()
        if hook == Hook.SUBAGENT_STOP or protocol.gave_structured_output(call):
            self._land(agent, lambda: self._channel.do(Do.RELEASE, protocol.response(ident, {})))
            return

        def wait() -> None:
            kind = self.requests.kind_of_next(agent)
            self._enqueue(Waiting(agent, kind, Purpose.WORK, ident, hook))

        self._land(agent, wait)

    def reserve_turn(self, then: Callable[[bool], None], ident: str = "") -> None:
        waiting = Waiting(MAIN, LATER, Purpose.WORK, ident, Hook.STOP, then)
        self._land(MAIN, lambda: self._enqueue(waiting))

    def ask(self, ident: str, reply: Callable[[], Event]) -> None:
        """Have the Stop hook bring one more turn, if there is money for it."""

        def answer(is_granted: bool) -> None:
            self._channel.do(Do.RELEASE, protocol.response(ident, reply() if is_granted else {}))

        self.reserve_turn(answer, ident)

    def tell(self, agent: str, words: str) -> None:
        self.for_model[agent].append(words)

    def stop_subagent(self, agent: str) -> None:
        self._channel.ask(lambda _: None, "stop_task", task_id=agent)

    def follow_stream(self, line: bytes) -> None:
        """The main thread's partial messages, which say when its requests begin and end."""
        if line.startswith(protocol.REQUESTING):
            self._response_has_ended, self.has_hooks = False, self._has_seen_hook
            for message in self.messages.take_handed_over():
                self._channel.do(Do.DELIVERED, message)
            if (flight := self.requests.of(MAIN)) and not flight.has_started:
                flight.has_started = True
                return
            # A continuation, a retry after a refusal, or a run that has no hooks.
            self.requests.settle(self.requests.land(MAIN))
            self._enqueue(Waiting(MAIN, self.requests.kind_of_next(MAIN), Purpose.WORK, None, ""))
            self._channel.do(Do.SETTLE)
        elif line.startswith(protocol.MESSAGE_DELTA):
            self._response_has_ended = True
        elif self.out_of_money and not self.has_hooks and protocol.starts_tool_call(line):
            self._channel.do(Do.STOP, self.out_of_money)  # Nothing could hold its next request.
        elif line.startswith(protocol.MESSAGE_STOP):
            if self._response_has_ended:
                self._land(MAIN)
            else:
                self._transcript.cost_may_be_short = True

    def follow(self, event: Event) -> None:
        """After the transcript has had the event."""
        transcript = self._transcript
        if event.get("subtype") == "task_notification":
            agent = str(event.get("task_id"))
            self._waiting = deque(each for each in self._waiting if each.agent != agent)
            if self.requests.of(agent):
                self._land(agent)
        elif event["type"] == "result":
            # Of prompts that were queued together, all but the last get an empty result.
            if event.get("num_turns") or event.get("result") or event.get("is_error"):
                self.messages.take_handed_over()  # No request has followed their hook.
            flight = self.requests.land(MAIN)
            self.requests.read(transcript.meter.spent)
            self.requests.settle(flight)
            self._channel.do(Do.SETTLE)
            if not self._is_interrupted:
                self.cost_is_final = transcript.has_cost and not transcript.has_worked_aside
            # Subagents outlive Claude Code's own cap, and each end of one would bring a new turn.
            has_work_left = transcript.subagents or transcript.background_tasks
            if has_work_left and (self.answers or event.get("subtype") == "error_max_budget_usd"):
                self._channel.do(Do.STOP, self.out_of_money)

    def tick(self, *, may_read: bool) -> None:
        now, flight = self._clock(), self.requests.of(MAIN)
        has_changed = self.requests.settle_overdue()
        is_late = flight and not flight.has_started and now > flight.granted_at + UNSTARTED_SECONDS
        if is_late and self._has_children():
            has_changed |= self.requests.cancel_unstarted()
        if may_read and now > self._last_reading + READING_SECONDS and self._channel.is_quiet:
            self._read(lambda: self._channel.do(Do.SETTLE))
        elif has_changed or self._waiting:
            self._channel.do(Do.SETTLE)

    def interrupt(self, then: Callable[[], None]) -> None:
        """Only after an interruption does Claude Code count the input of requests in flight."""
        self._waiting.clear()
        if self.cost_is_final:
            then()
            return
        self._is_interrupted = True
        self._transcript.cost_may_be_short |= self.requests.any_may_be_cut
        for agent in self._transcript.subagents:
            # After its own cap has tripped, an interruption no longer reaches them.
            self.stop_subagent(agent)
        # The rough reading first, since the exact one may wait for the network.
        self._channel.ask(lambda _: self._read(lambda: self.read_last(then)), "interrupt")

    def read_last(self, then: Callable[[], None]) -> None:
        """A result can be older than what subagents and background work have spent."""

        def take(is_taken: bool) -> None:
            self.cost_is_final = is_taken
            self._channel.do(Do.SETTLE)
            then()

        if self._is_interrupted or self._transcript.has_worked_aside:
            self._channel.do(Do.SETTLE)
            self._read_exactly(take)
        else:
            then()

    def _enqueue(self, request: Waiting) -> None:
        if self._is_interrupted:
            return
        if request.agent != MAIN and self.out_of_money:
            self.stop_subagent(request.agent)
        elif request.ident is None:
            self._waiting.appendleft(request)
        else:
            self._waiting.append(request)

    def _open(self, ident: str, hook: str, agent: str) -> None:
        words = self.for_model.pop(agent, [])
        if agent == MAIN and self.messages.waiting:
            words.append(self.messages.hand_over())
            if self._transcript.is_answer_kept:
                self._transcript.reopen_answer()
                words.append(ANSWER_AGAIN)
        if self.out_of_money:
            words.append(ANSWER_NOW)
        reply = protocol.context(hook, "\n".join(words)) if words else {}
        self._channel.do(Do.RELEASE, protocol.response(ident, reply))

    def _land(self, agent: str, then: Callable[[], None] = lambda: None) -> None:
        flight = self.requests.land(agent)

        def settle() -> None:
            self.requests.settle(flight)
            then()
            self._channel.do(Do.SETTLE)

        self._read(settle)

    def _read(self, then: Callable[[], None]) -> None:
        transcript, self._last_reading = self._transcript, self._clock()

        def take_floor(answer: Answer) -> None:
            if (floor := protocol.cost_floor(answer)) is None:
                self.is_metered = False
            else:
                transcript.meter.read_floor(floor, transcript.model)
                self.requests.read(transcript.meter.spent)
            then()

        def unless_taken(is_taken: bool) -> None:
            then() if is_taken else self._channel.ask(take_floor, "get_session_cost")

        self._read_exactly(unless_taken) if self.exact_readings else unless_taken(False)

    def _read_exactly(self, then: Callable[[bool], None]) -> None:
        def take(answer: Answer) -> None:
            is_taken = self._transcript.read_usage(answer)
            self.requests.read(self._transcript.meter.spent)
            if not is_taken or (answer or {}).get("rate_limits_available"):
                self.exact_readings = False
            then(is_taken)

        self._channel.ask(take, "get_usage", skip_behaviors=True)
