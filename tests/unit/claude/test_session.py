"""The session's states, timers and gate, on a clock that the test moves."""

import json

import pytest

from nestguard.claude import arguments, protocol
from nestguard.claude.channel import Do
from nestguard.claude.doubts import Outside
from nestguard.claude.gate import ANSWER_NOW
from nestguard.claude.handshake import Expected
from nestguard.claude.launch import Launch
from nestguard.claude.messages import Message
from nestguard.claude.requests import TAIL_SECONDS
from nestguard.claude.session import TRANSITIONS, Session, State
from nestguard.config.settings import Limits, Model
from nestguard.policy.budget import Purpose, RequestKind
from nestguard.policy.outcomes import Cause, partial

LIMITS = Limits(start_timeout=30, stall_timeout=600, linger_timeout=5)
RESULT = {"type": "result", "subtype": "success", "result": "hi", "total_cost_usd": 0}
SPENT = partial(Cause.MONEY, "spent")


class Claude:
    """Plays `claude`: answers control requests, and keeps the session's other actions."""

    def __init__(self, *, answers=True):
        self.now, self.usd, self.has_children, self.answers = 0.0, 0.0, False, answers
        self.actions, self.asked = [], []
        launch = Launch("claude", arguments.parse(["-p"]), "/", ["Bash"], ["Bash"], [], Model())
        self.session = Session(
            launch,
            [protocol.user_message("hi")],
            Expected(None, dict, lambda: True),
            LIMITS,
            clock=lambda: self.now,
            outside=Outside(lambda: self.has_children),
        )
        self.gate = self.session.gate
        self.perform(self.session.start())

    def perform(self, actions):
        for do, value in actions:
            if do is not Do.SEND or value["type"] != "control_request":
                self.actions.append((do, value))
            elif self.answers:
                self.asked.append(value["request"])
                body = {"text": f"cost: ${self.usd:.6f}", "claude_code_version": "2.1.358"}
                self.say(protocol.response(value["request_id"], body))

    def say(self, event):
        self.perform(self.session.receive(json.dumps(event, separators=(",", ":")).encode()))

    def hook(self, name, **call):
        self.say(protocol.request("h", "hook_callback", callback_id=name, input=call))

    def wait(self, seconds):
        self.now += seconds
        self.perform(self.session.tick())

    def did(self, do):
        self.perform(self.session.channel.take_actions())
        return [value for each, value in self.actions if each is do]


def test_every_state_can_exit_and_none_returns_to_the_handshake():
    assert TRANSITIONS.keys() == set(State)
    for state, moves in TRANSITIONS.items():
        assert State.HANDSHAKE not in moves.values()
        assert (State.EXITED in moves.values()) == (state is not State.EXITED)


def test_the_prompt_waits_for_the_handshake():
    assert Claude(answers=False).did(Do.RELEASE) == []
    assert Claude().did(Do.RELEASE) == [protocol.user_message("hi")]


def test_a_result_ends_the_input():
    (claude := Claude()).say(RESULT)
    assert claude.session.state is State.CLOSING and claude.did(Do.END_INPUT)


@pytest.mark.parametrize(
    ("answers", "seconds", "key"), [(False, 30, "start"), (True, 600, "stall")]
)
def test_silence_is_a_timeout(answers, seconds, key):
    claude = Claude(answers=answers)
    claude.wait(seconds - 1)
    assert claude.did(Do.STOP) == []
    claude.wait(2)
    assert f"{key}_timeout" in claude.did(Do.STOP)[0].reason


@pytest.mark.parametrize(("last", "is_stopped"), [("message_start", False), ("message_stop", True)])
def test_a_response_that_has_begun_outlasts_claudes_own_timer(last, is_stopped):
    (claude := Claude()).say({"type": "stream_event", "event": {"type": last}})
    claude.wait(605)
    assert bool(claude.did(Do.STOP)) == is_stopped
    claude.wait(15)
    assert "stall_timeout" in claude.did(Do.STOP)[0].reason


@pytest.mark.parametrize("cause", ["a command", "a child", "money"])
def test_waiting_is_not_a_stall(cause):
    claude = Claude()
    claude.has_children = cause == "a child"
    if cause != "a child":
        claude.hook("PreToolUse" if cause == "a command" else "PostToolBatch", tool_name="Bash")
    for _ in range(3):
        claude.wait(601)
    assert claude.did(Do.STOP) == []


def test_a_claude_that_lingers_after_its_result_is_killed():
    (claude := Claude()).say(RESULT)
    claude.wait(4)
    assert not claude.did(Do.KILL)
    claude.wait(2)
    assert claude.did(Do.KILL) and claude.session.lingered


def test_a_background_command_is_awaited_until_the_stall_timeout():
    claude = Claude()
    claude.say({"type": "system", "subtype": "background_tasks_changed", "tasks": [{}]})
    claude.say(RESULT)
    claude.wait(599)
    assert claude.session.state is State.IDLE
    claude.wait(2)
    assert "still runs" in str(claude.did(Do.RELEASE)[-1])
    claude.say(RESULT)
    claude.wait(6)
    assert claude.did(Do.END_INPUT) and not claude.did(Do.STOP)


def test_a_request_is_held_until_it_is_granted():
    claude = Claude()
    claude.hook("SubagentStart", agent_id="s")
    assert len(claude.did(Do.RELEASE)) == 1
    claude.gate.grant(7)
    assert len(claude.did(Do.RELEASE)) == 2 and claude.gate.requests.reserved == 7


def test_responses_that_end_together_each_get_a_price_no_lower_than_their_own():
    claude = Claude()
    for agent in "ab":
        claude.hook("SubagentStart", agent_id=agent)
        claude.gate.grant(7)
    claude.usd = 1.0
    for agent in "ab":
        claude.hook("SubagentStop", agent_id=agent)
    prices = claude.gate.requests.take_prices()
    assert [kind for kind, _ in prices] == [RequestKind(True, True)] * 2
    assert all(500_000 <= price <= 10**6 for _, price in prices)
    assert claude.gate.requests.reserved == 0


@pytest.mark.parametrize(("usd", "seconds"), [(0.5, 2), (0, TAIL_SECONDS + 1)])
def test_a_subagent_in_a_long_tool_call_gives_its_reservation_back(usd, seconds):
    claude = Claude()
    claude.hook("SubagentStart", agent_id="s")
    claude.gate.grant(7)
    claude.hook("PreToolUse", agent_id="s", tool_name="Bash")
    claude.wait(1.1)
    assert claude.gate.requests.reserved == 7  # Its response may still be streaming.
    claude.usd = usd
    claude.wait(seconds / 2)
    claude.wait(seconds / 2 + 1)
    claude.wait(0.3)
    assert claude.gate.requests.reserved == 0


@pytest.mark.parametrize(("result", "is_delivered"), [("", True), ("blocked by a hook", False)])
def test_a_message_outlives_only_the_empty_result_of_a_queued_prompt(result, is_delivered):
    claude, message = Claude(), Message(1, "the owner", "go north")
    claude.gate.messages.waiting.append(message)
    claude.hook("UserPromptSubmit")
    claude.gate.grant(7)
    claude.say({**RESULT, "num_turns": 0, "result": result})
    claude.gate.follow_stream(protocol.REQUESTING)
    assert (message in claude.did(Do.DELIVERED)) == is_delivered


def test_without_money_subagents_are_stopped_and_the_main_thread_answers():
    claude = Claude()
    claude.hook("PostToolBatch", agent_id="s")
    claude.hook("PostToolBatch")
    claude.gate.refuse(SPENT)
    assert claude.gate.next_request.purpose is Purpose.ANSWER
    claude.gate.grant(1)
    assert ANSWER_NOW in json.dumps(claude.did(Do.RELEASE)[-1])
    assert {"subtype": "stop_task", "task_id": "s"} in claude.asked
