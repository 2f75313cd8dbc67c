"""Follows one `claude` process's events and keeps what a verdict needs. No I/O."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from nestguard.claude import protocol
from nestguard.claude.protocol import Event
from nestguard.policy.outcomes import one_line
from nestguard.policy.usage import Meter

_NOT_OFFERED = "No such tool available"
_SUBAGENT_TOOLS = ("Agent", "Task")


class Fact(NamedTuple):
    """Something worth an event in the ledger."""

    kind: str
    data: dict[str, Any]


def describe_call(tool: object, arguments: object, mask: Callable[[str], str] = str) -> str:
    """E.g. `Bash(touch x)`. Secrets are masked first, because a cut one could not be."""
    if not isinstance(arguments, dict):
        return one_line(str(tool), 60)
    keys = ("command", "file_path", "url", "pattern", "skill", "description")
    detail = next((arguments[key] for key in keys if key in arguments), None)
    return f"{one_line(str(tool), 60)}({one_line(mask(str(detail or json.dumps(arguments))), 120)})"


def blocks(event: Mapping[str, Any]) -> list[dict[str, Any]]:
    message = event.get("message")
    content = message.get("content") if isinstance(message, dict) else None
    return [b for b in content if isinstance(b, dict)] if isinstance(content, list) else []


class Transcript:
    def __init__(self, meter: Meter, mask: Callable[[str], str] = str) -> None:
        self._mask = mask
        self.meter = meter
        self.model = "unknown"
        self.session_id = ""
        self.result: Event | None = None
        self.first_error: Event | None = None
        self.has_cost = False
        self.answers: list[str] = []
        # The main thread's latest words, which a result omits when they cross the budget.
        self.last_words = ""
        self.error_kind = ""
        self.login_failures = 0
        self.limit_resets_at: float | None = None
        self.limit_reached = False
        self.in_turn = False
        self.idle = False
        self.reports_idle = False
        self.background_tasks = 0
        self.used_background = False
        self.subagents: set[str] = set()
        self.open_calls: dict[str, str] = {}
        self._denied: set[str] = set()
        self._last_call = ("", "")
        self._message_id: object = None

    @property
    def gave_up_on(self) -> str | None:
        """The last tool call, if it was denied."""
        ident, call = self._last_call
        return call if ident in self._denied else None

    @property
    def waits_on_a_command(self) -> bool:
        calls = list(self.open_calls.values())
        commands = [call for call in calls if call.partition("(")[0] not in _SUBAGENT_TOOLS]
        return bool(commands) or self.background_tasks > len(self.subagents)

    @property
    def is_at_rest(self) -> bool:
        return self.idle and not self.in_turn and not self.background_tasks

    def passes_gate(self, call: Mapping[str, Any], *, entering: bool) -> None:
        """The calls of subagents' subagents are not in the stream; this is all we see of them."""
        ident = str(call.get("tool_use_id"))
        if entering:
            self.open_calls.setdefault(ident, describe_call(call.get("tool_name"), None))
        else:
            self.open_calls.pop(ident, None)

    def overlook(self, ident: str) -> None:
        """Count a call's denial neither as a notice nor as giving up."""
        self._denied.add(ident)
        self._last_call = ("", "")

    def prompted(self) -> None:
        self.in_turn, self.idle = True, False

    def feed(self, event: Event) -> list[Fact]:
        """Unknown events and fields pass: a newer CLI is no error."""
        match event["type"]:
            case "assistant":
                self._assistant(event)
            case "user":
                return list(self._tool_results(event))
            case "result":
                return self._result(event)
            case "system":
                return self._system(event)
            case "conversation_reset":
                self.meter.reset()
            case "rate_limit_event" if isinstance(info := event.get("rate_limit_info"), dict):
                on_overage = info.get("isUsingOverage") is True
                self.limit_reached = info.get("status") == "rejected" and not on_overage
                resets = info.get("resetsAt")
                valid = isinstance(resets, int | float) and 0 < resets < 1e11
                self.limit_resets_at = resets if valid else None
        return []

    def _assistant(self, event: Event) -> None:
        main_thread = not event.get("parent_tool_use_id")
        if main_thread:
            self.error_kind = str(event.get("error") or "")
        if not event.get("error"):
            self.login_failures = 0
        for block in blocks(event):
            if main_thread and event["message"].get("id") != self._message_id:
                self._message_id, self.last_words = event["message"].get("id"), ""
            if block.get("type") == "text" and main_thread and not event.get("error"):
                self.last_words += str(block.get("text", ""))
            elif block.get("type") == "tool_use" and block.get("name") != "StructuredOutput":
                call = describe_call(block.get("name"), block.get("input"), self._mask)
                self._last_call = (str(block.get("id")), call)
                self.open_calls[str(block.get("id"))] = call

    def _tool_results(self, event: Event) -> Iterator[Fact]:
        for block in blocks(event):
            ident = str(block.get("tool_use_id"))
            call = self.open_calls.pop(ident, None)
            if call and block.get("is_error") and _NOT_OFFERED in str(block.get("content"))[:60]:
                yield from self.deny(ident, call)

    def deny(self, ident: str, call: str) -> list[Fact]:
        if ident in self._denied:
            return []
        self._denied.add(ident)
        return [Fact("denial", {"call": call})]

    def _result(self, event: Event) -> list[Fact]:
        self.result, self.in_turn = event, False
        self.idle = not self.reports_idle
        if event.get("is_error") and self.first_error is None:
            self.first_error = event
        usage = protocol.totals(event.get("modelUsage"), event.get("total_cost_usd"))
        self.has_cost = usage is not None
        if usage is not None:
            self.meter.read(usage)
        answer = self.last_words if event.get("is_error") else event.get("result")
        if answer and isinstance(answer, str):
            self.answers.append(answer)
        self.last_words = ""
        denials = event.get("permission_denials")
        return [
            fact
            for each in (denials if isinstance(denials, list) else ())
            if isinstance(each, dict)
            for fact in self.deny(
                str(each.get("tool_use_id")),
                describe_call(each.get("tool_name"), each.get("tool_input"), self._mask),
            )
        ]

    def _system(self, event: Event) -> list[Fact]:
        task = str(event.get("task_id"))
        match event.get("subtype"):
            case "init":
                self.prompted()
                self.model = str(event.get("model", self.model))
                self.session_id = str(event.get("session_id", ""))
            case "session_state_changed":
                self.reports_idle, self.idle = True, event.get("state") == "idle"
            case "background_tasks_changed" if isinstance(event.get("tasks"), list):
                self.background_tasks = len(event["tasks"])
                self.used_background |= self.background_tasks > 0
            case "api_retry":
                self.login_failures += event.get("error_status") == 401
            case "permission_denied":
                ident = str(event.get("tool_use_id"))
                call = self.open_calls.get(ident) or describe_call(event.get("tool_name"), None)
                return self.deny(ident, call)
            case "task_started" if event.get("task_type") == "local_agent":
                self.subagents.add(task)
                data = {
                    "id": task,
                    "name": one_line(str(event.get("subagent_type", "agent")), 60),
                    "description": one_line(self._mask(str(event.get("description", ""))), 120),
                    "depth": event.get("spawn_depth", 1),
                }
                return [Fact("subagent_started", data)]
            case "task_notification" if task in self.subagents:
                self.subagents.remove(task)
                status = one_line(str(event.get("status")), 20)
                reason = (
                    ""
                    if status == "completed"
                    else one_line(self._mask(str(event.get("summary", ""))))
                )
                return [Fact("subagent_ended", {"id": task, "status": status, "reason": reason})]
        return []
