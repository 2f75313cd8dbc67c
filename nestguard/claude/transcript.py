"""Follows one `claude` process's events and keeps what a verdict needs. No I/O."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from nestguard.claude import protocol
from nestguard.claude.calls import MAIN, Call, Calls, Failure
from nestguard.claude.protocol import Answer, Event
from nestguard.claude.usage_limits import UsageReport, read_report
from nestguard.policy.outcomes import one_line
from nestguard.policy.permissions import STATUS_TOOL
from nestguard.policy.usage import Meter


class Fact(NamedTuple):
    """Something worth an event in the ledger."""

    kind: str
    data: dict[str, Any]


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
        #: A response broke or was cut, or a model has no known price.
        self.cost_may_be_short = False
        self.unpriced_models: set[str] = set()
        self._lost_a_connection = False
        self.answers: list[str] = []
        # The main thread's latest words, which a result omits when they cross the budget.
        self._last_words = ""
        self.error_kind = ""
        self.login_failures = 0
        #: The last that was heard of a subscription's limits.
        self.usage = UsageReport()
        self._usage_reports: list[UsageReport] = []
        self.in_turn = False
        self.idle = False
        self.reports_idle = False
        #: What each is, in the model's words.
        self.background_tasks: list[str] = []
        #: How many responses the main thread has had.
        self.turns = 0
        self.used_background = False
        self.subagents: set[str] = set()
        # Every subagent so far, and whether it ran in the foreground.
        self._have_started: dict[str, bool] = {}
        self.calls = Calls()
        self._failures: list[Failure] = []
        #: It was asked for its status, and has done no further work since.
        self.is_only_reporting = False
        #: What ended that last request, which is no failure of the work before it.
        self.reporting_error: str | None = None
        self._kept_answer: str | None = None
        self._reopened_answer = ""
        self._structured_output: object = None
        self._message_id: object = None

    @property
    def text(self) -> str:
        """All that it has answered so far."""
        latest = self._kept_answer or self._last_words or self._reopened_answer
        return "\n\n".join(filter(None, [*self.answers, latest]))

    @property
    def is_answer_kept(self) -> bool:
        return self._kept_answer is not None

    @property
    def waits_on_a_command(self) -> bool:
        return bool(self.calls.running) or len(self.background_tasks) > len(self.subagents)

    @property
    def is_at_rest(self) -> bool:
        return self.idle and not self.in_turn and not self.background_tasks

    @property
    def has_worked_aside(self) -> bool:
        """Whether anything could have spent beside the main thread's turns."""
        return self.used_background or bool(self._have_started)

    def describe_running(self) -> list[str]:
        """Its open calls, or else its background work."""
        calls = [call.describe(self._mask) for call in self.calls.running.values()]
        return calls or self.background_tasks

    def is_foreground_subagent_text(self, event: Event) -> bool:
        """Plain `claude` prints this only with `--forward-subagent-text`."""
        is_text = all(block.get("type") in ("text", "thinking") for block in blocks(event))
        is_foreground = self._have_started.get(str(event.get("agent_id")), False)
        return event["type"] == "assistant" and is_foreground and is_text

    def keep_answer(self, text: str | None = None) -> None:
        """The answer so far, or else the last one, stays the answer whatever it says next."""
        if text is None:
            text = self.answers.pop() if self.answers else ""
        self._kept_answer = text

    def reopen_answer(self) -> None:
        """The next answer replaces the kept one, which stands only if no other comes."""
        self._reopened_answer, self._kept_answer = self._kept_answer or "", None
        self.is_only_reporting = False

    def forgive_interruption(self) -> None:
        """A turn that the host has interrupted is no error, unless it stays the last."""
        reason = str((self.result or {}).get("terminal_reason"))
        if self.first_error is self.result and reason.startswith("aborted"):
            self.first_error = None

    def take_failures(self) -> list[Failure]:
        """The calls that have failed or were denied since the last look."""
        failures, self._failures = self._failures, []
        return failures

    def take_usage_reports(self) -> list[UsageReport]:
        reports, self._usage_reports = self._usage_reports, []
        return reports

    def read_usage(self, answer: Answer) -> bool:
        """Take in the answer to `get_usage`. False if it is unreadable."""
        session = (answer or {}).get("session") or {}
        return self._read(session.get("model_usage"), session.get("total_cost_usd"))

    def _read(self, by_model: object, total_usd: object) -> bool:
        if (usage := protocol.totals(by_model, total_usd)) is None:
            return False
        self.meter.read(usage)
        self.unpriced_models.update(set(protocol.unpriced_models(by_model)) & self.meter.own.keys())
        self.cost_may_be_short |= bool(self.unpriced_models or (self._lost_a_connection and usage))
        return True

    def prompted(self) -> None:
        self.in_turn, self.idle = True, False

    def feed(self, event: Event) -> list[Fact]:
        """Unknown events and fields pass: a newer CLI is no error."""
        match event["type"]:
            case "assistant":
                self._assistant(event)
            case "user":
                self._tool_results(event)
            case "result":
                self._result(event)
            case "system":
                return self._system(event)
            case "tool_progress" if isinstance(retry := event.get("subagent_retry"), dict):
                self._lost_a_connection |= retry.get("error_status") is None
            case "conversation_reset":
                self.meter.reset()
            case "rate_limit_event" if isinstance(info := event.get("rate_limit_info"), dict):
                self.usage = read_report(info)
                self._usage_reports.append(self.usage)
        return []

    def _assistant(self, event: Event) -> None:
        main_thread = not event.get("parent_tool_use_id")
        if main_thread:
            self.error_kind = str(event.get("error") or "")
        if not event.get("error"):
            self.login_failures = 0
            # Only the fallback after a broken stream comes whole, with its stop reason.
            if isinstance(message := event.get("message"), dict) and message.get("stop_reason"):
                self.cost_may_be_short |= message.get("model") != "<synthetic>"
        for block in blocks(event):
            if main_thread and event["message"].get("id") != self._message_id:
                self._message_id, self._last_words = event["message"].get("id"), ""
                self.turns += 1
            if block.get("type") == "text" and main_thread and not event.get("error"):
                self._last_words += str(block.get("text", ""))
            elif block.get("type") == "tool_use":
                agent = event.get("agent_id") or event.get("parent_tool_use_id")
                call = Call.of(block.get("name"), block.get("input"), agent)
                self.calls.open(str(block.get("id")), call)
                if call.tool not in (STATUS_TOOL, "StructuredOutput"):
                    self.is_only_reporting = False
                if call.tool == "StructuredOutput" and self._kept_answer is None:
                    self._structured_output = call.arguments

    def _tool_results(self, event: Event) -> None:
        listed = event.get("tool_result_meta")
        entries = (
            (each for each in listed if isinstance(each, dict)) if isinstance(listed, list) else ()
        )
        meta = {str(each.get("id")): each for each in entries}
        for block in blocks(event):
            if failure := self.calls.close(block, meta.get(str(block.get("tool_use_id")), {})):
                self._failures.append(failure)

    def _result(self, event: Event) -> None:
        if self._kept_answer is not None:
            event = self._with_kept_answer(event)
        self.result, self.in_turn = event, False
        self.idle = not self.reports_idle
        if event.get("is_error") and self.first_error is None:
            self.first_error = event
        self.has_cost = self._read(event.get("modelUsage"), event.get("total_cost_usd"))
        said = self._kept_answer or self._last_words
        answer = (said if event.get("is_error") else event.get("result")) or self._reopened_answer
        if answer and isinstance(answer, str):
            self.answers.append(answer)
        self._last_words, self._reopened_answer, self._kept_answer = "", "", None
        # Some denials, such as that of a skill's own command, show only here.
        denials = event.get("permission_denials")
        for each in denials if isinstance(denials, list) else ():
            if isinstance(each, dict) and str(each.get("tool_use_id")) not in self.calls.denied:
                self.calls.denied.add(str(each.get("tool_use_id")))
                call = Call.of(each.get("tool_name"), each.get("tool_input"), MAIN)
                self._failures.append(Failure(call, "dont_ask", 1))

    def _with_kept_answer(self, result: Event) -> Event:
        if result.get("is_error"):
            if not self.is_only_reporting:
                return result
            self.reporting_error = str(result.get("result") or result.get("subtype"))
            result = {key: value for key, value in result.items() if key != "errors"}
            result.update(is_error=False, subtype="success", api_error_status=None)
        # We end the turn ourselves, once it has reported.
        kept = {**result, "result": self._kept_answer, "terminal_reason": "completed"}
        kept["stop_reason"] = "end_turn"
        if self._structured_output is not None:
            kept["structured_output"] = self._structured_output
            kept["result"] = json.dumps(
                self._structured_output, separators=(",", ":"), ensure_ascii=False
            )
        return kept

    def _system(self, event: Event) -> list[Fact]:
        task = str(event.get("task_id"))
        match event.get("subtype"):
            case "init":
                self.prompted()
                self.is_only_reporting &= self.is_answer_kept
                self.model = str(event.get("model", self.model))
                self.session_id = str(event.get("session_id", ""))
            case "session_state_changed":
                self.reports_idle, self.idle = True, event.get("state") == "idle"
            case "background_tasks_changed" if isinstance(event.get("tasks"), list):
                tasks = (each if isinstance(each, dict) else {} for each in event["tasks"])
                named = (self._mask(str(each.get("description", "a command"))) for each in tasks)
                self.background_tasks = [one_line(name, 120) for name in named]
                self.used_background |= bool(self.background_tasks)
            case "api_retry":
                self.login_failures += event.get("error_status") == 401
                self._lost_a_connection |= event.get("error_status") is None
            case "permission_denied":
                self.calls.refuse(str(event.get("tool_use_id")), "dont_ask")
            case "task_started" if event.get("task_type") == "local_agent":
                self.subagents.add(task)
                self._have_started[task] = not event.get("is_backgrounded")
                data = {
                    "id": task,
                    "name": one_line(str(event.get("subagent_type", "agent")), 60),
                    "description": one_line(self._mask(str(event.get("description", ""))), 120),
                    "depth": event.get("spawn_depth", 1),
                }
                return [Fact("subagent_started", data)]
            case "task_notification" if task in self.subagents:
                self.subagents.remove(task)
                self.calls.forget_agent(task)
                status = one_line(str(event.get("status")), 20)
                # Without an HTTP status, its last response may have broken in mid-stream.
                has_status = re.search(r"API Error: \d{3}\b", str(event.get("summary")))
                self.cost_may_be_short |= status == "failed" and not has_status
                reason = (
                    ""
                    if status == "completed"
                    else one_line(self._mask(str(event.get("summary", ""))))
                )
                return [Fact("subagent_ended", {"id": task, "status": status, "reason": reason})]
        return []
