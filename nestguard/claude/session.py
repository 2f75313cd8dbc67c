"""One `claude` process's side of the conversation, as a state machine without I/O.

Each public method returns actions for the caller to carry out, in order. One thread calls them all.
"""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from enum import Enum, auto

from nestguard.claude import exit, owner_hooks, permissions, protocol
from nestguard.claude.calls import MAIN, Call, Failure
from nestguard.claude.channel import Action, Channel, Do
from nestguard.claude.commands import Commands
from nestguard.claude.doubts import Doubts, Outside
from nestguard.claude.gate import ANSWER_NOW, Gate
from nestguard.claude.handshake import Confirmed, Expected, Requests, handshake
from nestguard.claude.host import STATE_VARIABLE, Host
from nestguard.claude.launch import Launch
from nestguard.claude.messages import ANSWER_AGAIN
from nestguard.claude.permissions import denial_cause, rules_to_allow
from nestguard.claude.protocol import Answer, Event, Hook
from nestguard.claude.transcript import Fact, Transcript
from nestguard.config.settings import Limits
from nestguard.policy.outcomes import Cause, failed
from nestguard.policy.permissions import DELEGATE_TOOL, STATUS_TOOL
from nestguard.policy.units import format_seconds
from nestguard.policy.usage import Meter

MAX_STRAY_LINES = 1000
# The first 401 may only mean that a token is due to be refreshed.
MAX_LOGIN_FAILURES = 2
# A subagent's text is not streamed, so its long answers look like silence.
SUBAGENT_STALL_FACTOR = 4
# Added once a response has begun. Claude Code passes on a ping only every 10 s, and its own timer,
# which retries a response that sends nothing else, is as long as the default stall_timeout.
PING_SECONDS = 15
# Of one call that fails or is denied, in a row.
WARN_AT_REPEATS, FAIL_AT_REPEATS = 10, 20
_STOP_REPEATING = (
    f"nestguard: this call has failed {WARN_AT_REPEATS} times in a row, and you will be stopped at "
    f"{FAIL_AT_REPEATS}. Do something else, or report that the task has failed."
)


class State(Enum):
    HANDSHAKE = auto()
    IN_TURN = auto()
    # It has given a result or awaits a host's first prompt. It may have work in the background.
    IDLE = auto()
    CLOSING = auto()
    EXITED = auto()


class Trigger(Enum):
    TURN = auto()
    RESULT = auto()
    WAIT = auto()
    CLOSE = auto()
    EXIT = auto()


# A trigger that a state does not list leaves it as it is.
TRANSITIONS = {
    State.HANDSHAKE: {
        Trigger.TURN: State.IN_TURN,
        Trigger.WAIT: State.IDLE,
        Trigger.CLOSE: State.CLOSING,
        Trigger.EXIT: State.EXITED,
    },
    State.IN_TURN: {
        Trigger.RESULT: State.IDLE,
        Trigger.CLOSE: State.CLOSING,
        Trigger.EXIT: State.EXITED,
    },
    State.IDLE: {
        Trigger.TURN: State.IN_TURN,
        Trigger.CLOSE: State.CLOSING,
        Trigger.EXIT: State.EXITED,
    },
    State.CLOSING: {Trigger.EXIT: State.EXITED},
    State.EXITED: {},
}


class Session:
    def __init__(
        self,
        launch: Launch,
        messages: Sequence[Event],
        expected: Expected,
        limits: Limits,
        *,
        clock: Callable[[], float],
        outside: Outside,
        mask: Callable[[str], str] = str,
        host: Host | None = None,
    ) -> None:
        self.state = State.HANDSHAKE
        self.transcript = Transcript(Meter(), mask)
        self.channel = Channel()
        self.gate = Gate(self.channel, self.transcript, clock, outside.has_children)
        self.doubts = Doubts(outside, requires_status=launch.requires_status)
        #: Set when the owner's settings call for other flags.
        self.relaunch: Launch | None = None
        #: Whether it had to be killed after its result.
        self.lingered = False
        #: For the delegate calls of subagents that have a worktree of their own.
        self.folders_of_calls: dict[str, str] = {}
        self._launch, self._limits, self._mask = launch, limits, mask
        self._clock, self._has_children = clock, outside.has_children
        self._host = host or Host()
        self._host.connect(self.channel)
        self._hello: Answer = None
        self._handshake = handshake(launch, expected, self._host)
        self._commands = Commands(
            self.channel, self.transcript, clock, outside.child_starters, self.gate.tell
        )
        self._env, self._end_hook_seconds = expected.env, 0.0
        self._unsent = deque(messages)
        self._held_result: bytes | None = None
        self._heard = self._is_confirmed = False
        self._is_in_response = self._awaits_money = False
        # Such a prompt would start the count of --max-turns anew, or bring a host a stray result.
        self._may_prompt_for_messages = not (
            launch.line.has("--max-turns") or self._host.is_present
        )
        self._stray_lines = 0
        self._last_sign = clock()

    @property
    def may_request(self) -> bool:
        """Whether it is past its handshake, and not yet closing."""
        return self.state in (State.IN_TURN, State.IDLE)

    def start(self) -> list[Action]:
        self._ask_all(next(self._handshake))
        return self.channel.take_actions()

    def receive(self, line: bytes) -> list[Action]:
        if protocol.is_delta(line):
            self._last_sign = self._clock()
            self._is_in_response = protocol.is_inside_response(line)
            self.gate.follow_stream(line)
            if self._launch.line.has("--include-partial-messages"):
                self.channel.do(Do.FORWARD, line)
        elif (event := protocol.decode(line)) is None:
            self._stray(line)
        elif event["type"].startswith("control_") and self._host.takes(event):
            self._last_sign = self._clock()
        elif event["type"] == "control_response":
            self._heard = True
            self.channel.deliver(event)
        elif event["type"] == "control_request":
            self._last_sign = self._clock()
            self._serve(event)
        elif event["type"] == "control_cancel_request":
            self.gate.cancel(str(event.get("request_id")))
        elif event["type"] != "keep_alive":
            self._heard, self._stray_lines, self._last_sign = True, 0, self._clock()
            self._follow(event, line)
        return self.channel.take_actions()

    def hear(self, chunk: bytes) -> list[Action]:
        """More of the host's input. An empty chunk is its end."""
        self._host.feed(chunk, self._launch)
        if self.may_request:
            self._take_prompts()
            self._advance()
        return self.channel.take_actions()

    def tick(self) -> list[Action]:
        if self.state is State.HANDSHAKE and self.channel.is_quiet:
            self._continue_handshake([])
        self.gate.tick(may_read=self.may_request)
        if not self.gate.has_hooks:
            self._commands.start_oldest()
        self._commands.tick()
        self._check_timeout(self._clock())
        return self.channel.take_actions()

    def interrupt(self) -> list[Action]:
        """For a run that is stopping. Ends with Do.INTERRUPTED, once its cost is read."""
        self._move(Trigger.CLOSE)
        self.gate.interrupt(lambda: self.channel.do(Do.INTERRUPTED))
        return self.channel.take_actions()

    def move_to(self, launch: Launch) -> None:
        """`claude` now works in another folder."""
        self._launch = launch

    def exited(self) -> None:
        self._move(Trigger.EXIT)

    def _move(self, trigger: Trigger) -> None:
        self.state = TRANSITIONS[self.state].get(trigger, self.state)

    def _continue_handshake(self, answers: list[Answer]) -> None:
        try:
            requests = self._handshake.send(answers)
        except StopIteration as end:
            self._end_handshake(end.value)
        else:
            self._ask_all(requests)

    def _ask_all(self, requests: Requests) -> None:
        received: dict[str, Answer] = {}

        def collect(subtype: str, answer: Answer) -> None:
            received[subtype] = answer
            if len(received) == len(requests) and self.state is State.HANDSHAKE:
                self._continue_handshake([received[each] for each in requests])

        for subtype, fields in requests.items():
            self.channel.ask(functools.partial(collect, subtype), subtype, **fields)

    def _end_handshake(self, outcome: Confirmed | Launch) -> None:
        if isinstance(outcome, Launch):
            self.relaunch = outcome
            self._move(Trigger.CLOSE)
            self.channel.do(Do.KILL)
            return
        self._is_confirmed, self.transcript.meter = True, Meter(outcome.baseline)
        self.gate.exact_readings = outcome.exact_readings
        env = {**self._env, **outcome.variables}
        has_plugin = self._launch.line.has("--plugin-dir", "--plugin-url")
        has_rival = has_plugin or owner_hooks.may_rewrite_calls(outcome.settings)
        self._commands.configure(env, may_rewrite=not (has_rival or self._host.rewrites_calls))
        self._end_hook_seconds = owner_hooks.end_seconds(outcome.settings, env)
        self.channel.do(Do.CONFIRM, outcome)
        self._hello = outcome.hello
        self._take_prompts()
        self._go_on()

    def _take_prompts(self) -> None:
        self._unsent += self._host.take_prompts(self._hello, self._launch)
        if self._host.has_interrupted and self.state is State.IN_TURN:
            self.transcript.cost_may_be_short |= self.gate.requests.any_may_be_cut
        self._host.has_interrupted &= self.state is State.IN_TURN

    def _advance(self) -> None:
        """A host's next prompt does not wait for work in the background."""
        transcript = self.transcript
        if self.state is not State.IDLE or self._awaits_money:
            return
        if transcript.is_at_rest or (self._unsent and self._host.is_present):
            has_ended = not (self._unsent or self._host.is_open)
            if has_ended and transcript.result and not transcript.first_error:
                if self._may_prompt_for_messages and self._has_messages():
                    self._awaits_money = True
                    self.gate.reserve_turn(self._prompt_for_messages)
                    return
                self._queue_question()
            self._go_on()

    def _has_messages(self) -> bool:
        return bool(self.gate.messages.waiting) and self.gate.has_hooks and self._has_turn()

    def _prompt_for_messages(self, is_granted: bool) -> None:
        """For those that the Stop hook could not carry. The prompt's own hook does."""
        self._awaits_money, self._may_prompt_for_messages = False, is_granted
        if is_granted and self.state is State.IDLE:
            self.transcript.keep_answer()
            self.transcript.reopen_answer()
            self._unsent.append(protocol.user_message(ANSWER_AGAIN))
            self._go_on()
        else:
            self._advance()

    def _go_on(self) -> None:
        """Send the next prompt, wait for one, or finish."""
        is_capped = (self.transcript.result or {}).get("subtype") == "error_max_budget_usd"
        # A host sees an error, and decides for itself.
        has_failed = self.transcript.first_error and not self._host.is_present
        if has_failed or is_capped or self.gate.out_of_money:
            self._close()
        elif self._unsent:
            self.gate.cost_is_final, self._last_sign = False, self._clock()
            self.transcript.prompted()
            self._move(Trigger.TURN)
            self.channel.do(Do.RELEASE, self._unsent.popleft())
        elif self._host.is_open:
            self._move(Trigger.WAIT)
            self.transcript.idle = True
            # What admission has reserved must not keep other runs waiting.
            if self.gate.requests.cancel_unstarted():
                self.channel.do(Do.SETTLE)
        else:
            self._close()

    def _close(self) -> None:
        self._move(Trigger.CLOSE)
        self._last_sign = self._clock()
        self.gate.read_last(lambda: self.channel.do(Do.END_INPUT))

    def _stray(self, line: bytes) -> None:
        self._stray_lines += 1
        self.channel.do(Do.LOG_STRAY, line[:2000])
        if self._stray_lines == MAX_STRAY_LINES:
            reason = "claude prints lines that are not stream-json"
            self.channel.do(Do.STOP, failed(Cause.CLAUDE, reason))

    def _follow(self, event: Event, line: bytes) -> None:
        transcript, kind, subtype = self.transcript, event["type"], event.get("subtype")
        in_background = len(transcript.background_tasks)
        self._record(transcript.feed(event))
        if len(transcript.background_tasks) > in_background:
            self.doubts.note_background_start()
        for failure in transcript.take_failures():
            self._call_failed(failure)
        self.gate.follow(event)
        if kind == "result":
            self._move(Trigger.RESULT)
            if self._host.has_interrupted:
                self._host.has_interrupted = False
                transcript.forgive_interruption()
        elif subtype == "init" and self._is_confirmed:
            self._move(Trigger.TURN)
        if transcript.login_failures >= MAX_LOGIN_FAILURES:
            self.channel.do(Do.STOP, exit.bad_login("the API answers 401"))
        if subtype != "session_state_changed":
            self._pass_on(event, line)
        elif self._host.is_open and self._env.get(STATE_VARIABLE):
            self.channel.do(Do.FORWARD, protocol.encode({**event, "sdk_host_only": True}).rstrip())
        if kind == "result" or subtype == "session_state_changed":
            if self.state is State.HANDSHAKE and transcript.first_error and transcript.is_at_rest:
                self._close()
            self._advance()

    def _pass_on(self, event: Event, line: bytes) -> None:
        """All but the last result, which the caller prints with the verdict in it.

        A host whose input is open waits for each result, and so gets it at once.
        """
        self.channel.do(Do.LOG, line)
        is_result = event["type"] == "result"
        if self._held_result and (is_result or event.get("subtype") == "init"):
            self.channel.do(Do.FORWARD, self._held_result)
            self._held_result = None
        wants_all = self._launch.line.has("--forward-subagent-text")
        wants_all = wants_all or bool(self._host.asks_for.get("forwardSubagentText"))
        if is_result and not self._host.is_open:
            self._held_result = line
        elif wants_all or not self.transcript.is_foreground_subagent_text(event):
            self.channel.do(Do.FORWARD, line)

    def _record(self, facts: list[Fact]) -> None:
        for fact in facts:
            self.channel.do(Do.RECORD, fact)
            has_failed = fact.kind == "subagent_ended" and fact.data["status"] != "completed"
            if has_failed and not self.gate.out_of_money:
                text = f"a subagent {fact.data['status']}: {fact.data['reason']}"
                self.channel.do(Do.NOTICE, text)

    def _call_failed(self, failure: Failure) -> None:
        call, refused_by, count = failure
        text = what = call.describe(self._mask)
        if refused_by:
            why = self._mask(denial_cause(self._launch, call.tool, call.arguments, refused_by))
            text = f"{what}: {why}"
            if count == 1:
                wanted = rules_to_allow(self._launch, call.tool, call.arguments, refused_by)
                rules = [rule for rule in wanted if self._mask(rule) == rule]
                denial = {"call": what, "why": why, "rules": rules}
                self.channel.do(Do.RECORD, Fact("denial", denial))
            if call.agent == MAIN:
                self.doubts.note_denial(text)
        if count == WARN_AT_REPEATS:
            self.gate.tell(call.agent, _STOP_REPEATING)
        elif count == FAIL_AT_REPEATS:
            reason = f"made one call {count} times in a row, in vain: {text}"
            if call.agent == MAIN:
                cause = Cause.TOOLS if refused_by else Cause.CLAUDE
                self.channel.do(Do.STOP, failed(cause, f"it {reason}"))
            else:
                self.channel.do(Do.NOTICE, f"a subagent was stopped, since it {reason}")
                self.gate.stop_subagent(call.agent)

    def _serve(self, event: Event) -> None:
        ident, request = str(event.get("request_id")), event.get("request")
        request = request if isinstance(request, dict) else {}
        if request.get("subtype") == "hook_callback":
            self._hook(ident, str(request.get("callback_id")), request.get("input") or {})
        elif request.get("subtype") == "mcp_message":
            self.channel.do(Do.SERVE, (ident, request.get("message") or {}))
        else:
            self.channel.do(Do.SEND, protocol.error(ident, "not supported"))

    def _hook(self, ident: str, hook: str, call: Event) -> None:
        if folder := permissions.new_folder(call):
            self.channel.do(Do.MOVE, folder)
        is_main_batch = hook == Hook.AFTER_TOOLS and not call.get("agent_id")
        if is_main_batch:
            self.doubts.note_results_heard()
        if hook == Hook.BEFORE_TOOL:
            self.channel.do(Do.RELEASE, protocol.response(ident, self._before_tool(call)))
        elif hook == Hook.STOP:
            self._before_stop(ident, call)
        elif is_main_batch and self._only_reported(call) and not self._has_messages():
            # Its answer is kept, so a further response would be paid for and dropped.
            self.channel.do(Do.RELEASE, protocol.response(ident, {"continue": False}))
        else:
            self.gate.arrive(ident, hook, call)

    def _before_stop(self, ident: str, call: Event) -> None:
        transcript, answer = self.transcript, str(call.get("last_assistant_message") or "")
        is_last = not (call.get("background_tasks") or self._unsent or self._host.is_open)
        # After structured output, Claude Code takes no further turn from this hook.
        can_block = not self._launch.line.has("--json-schema")

        def messages() -> Event:
            if not transcript.is_answer_kept:
                transcript.keep_answer(answer)
            transcript.reopen_answer()
            # The model would see them twice in the reason.
            context = protocol.context(Hook.STOP, self.gate.messages.hand_over())
            return context | protocol.go_on(ANSWER_AGAIN)

        def asked() -> Event:
            transcript.is_only_reporting = True
            return protocol.go_on(str(question))

        if can_block and self._has_messages() and not self._unsent:
            self.gate.ask(ident, messages)
        elif can_block and is_last and (question := self._question()):
            transcript.keep_answer(answer)
            self.gate.ask(ident, asked)
        else:
            self.channel.do(Do.RELEASE, protocol.response(ident, {}))

    def _only_reported(self, batch: Event) -> bool:
        called = {each.get("tool_name") for each in batch.get("tool_calls") or ()}
        is_report = self.transcript.is_answer_kept and called == {STATUS_TOOL}
        return is_report and self.doubts.has_reported_since_asked

    def _has_turn(self) -> bool:
        max_turns = self._launch.line.last("--max-turns") or ""
        is_within = not max_turns.isdecimal() or self.transcript.turns < int(max_turns)
        return is_within and not self.gate.out_of_money

    def _question(self, background: Sequence[str] = ()) -> str | None:
        can_report = self._launch.offers_status and self._has_turn()
        return self.doubts.question(background) if can_report else None

    def _queue_question(self, background: Sequence[str] = ()) -> bool:
        """As a prompt of its own, where the Stop hook could not ask it."""
        if question := self._question(background):
            self.transcript.keep_answer()
            self.transcript.is_only_reporting = True
            self._unsent.appendleft(protocol.user_message(question))
        return bool(question)

    def _before_tool(self, hook_input: Event) -> Event:
        ident, calls = str(hook_input.get("tool_use_id")), self.transcript.calls
        call = Call.of(*map(hook_input.get, ("tool_name", "tool_input", "agent_id")))
        calls.open(ident, call)  # A hook can come before the event of its call.
        self.gate.requests.tool_starts(call.agent)
        if call.tool == STATUS_TOOL and call.agent != MAIN:
            calls.refuse(ident, None)
            return protocol.denial("Only the main agent reports. Say in your answer how it went.")
        if self.gate.answers and call.tool != "StructuredOutput":
            calls.refuse(ident, None)
            return protocol.denial(ANSWER_NOW)
        if reason := permissions.objection(hook_input, self._launch):
            calls.refuse(ident, "nestguard")
            return protocol.denial(reason)
        if call.tool == DELEGATE_TOOL and (own := permissions.worktree_of_subagent(hook_input)):
            self.folders_of_calls[ident] = own
        return self._commands.start(ident, call)

    def _end_background_work(self) -> None:
        """It may be a build that the model waits for, or a server that it no longer needs."""
        commands = self.transcript.background_tasks
        if not commands:
            self._close()
        elif self._queue_question(commands):
            self._go_on()
        else:
            self.doubts.abandon(commands)
            for command in commands:
                self.channel.do(Do.NOTICE, f"stopped `{command}`, which ran in the background")
            self._move(Trigger.CLOSE)
            self._last_sign = self._clock()
            self.gate.interrupt(lambda: self.channel.do(Do.END_INPUT))

    def _timeout(self) -> float:
        """How long `claude` may be silent now."""
        transcript, limits = self.transcript, self._limits
        if self.state is State.CLOSING:
            return limits.linger_timeout + self._end_hook_seconds
        if transcript.subagents:
            return limits.stall_timeout * SUBAGENT_STALL_FACTOR
        if self.state is State.IN_TURN and self._is_in_response:
            return limits.stall_timeout + PING_SECONDS
        if self.state is State.IDLE and (self.doubts.has_asked or not transcript.background_tasks):
            return limits.linger_timeout
        # A background command may bring another turn, or be a server that never ends.
        return limits.stall_timeout if self._heard else limits.start_timeout

    def _check_timeout(self, now: float) -> None:
        has_answered = self.state is State.IDLE and not self.transcript.subagents
        is_working = not has_answered and self.state is not State.CLOSING
        if self.gate.next_request or (is_working and self.transcript.waits_on_a_command):
            self._last_sign = now
        if self._host.owes_an_answer or (has_answered and self._host.is_open):
            self._last_sign = now
        if now - self._last_sign <= (timeout := self._timeout()):
            return
        if self._has_children():
            self._last_sign = now
        elif self.state is State.CLOSING:
            self.lingered = True
            self.channel.do(Do.KILL)
        elif has_answered:
            self._end_background_work()
        else:
            what = "was silent for" if self._heard else "did not start within"
            key = "stall_timeout" if self._heard else "start_timeout"
            reason = f"claude {what} {format_seconds(timeout)} ([limits] {key})"
            self.channel.do(Do.STOP, failed(Cause.TIMEOUT, reason))
