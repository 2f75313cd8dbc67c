"""The lines that go to and come from `claude` in stream-json."""

import json
import re
from collections.abc import Mapping
from enum import StrEnum
from typing import Any

from nestguard.policy.outcomes import Cause, RunError, UsageError, failed
from nestguard.policy.units import MAX_SECONDS, MAX_USD, to_micro
from nestguard.policy.usage import Usage

Json = Mapping[str, Any]
Event = dict[str, Any]
# The answer to a control request. None stands for one that this CLI does not support.
Answer = dict[str, Any] | None

MAX_LINE_BYTES = 32 * 2**20
REQUESTING = b'{"type":"system","subtype":"status","status":"requesting"'
MESSAGE_DELTA = b'{"type":"stream_event","event":{"type":"message_delta"'
MESSAGE_STOP = b'{"type":"stream_event","event":{"type":"message_stop"'
_DELTAS = (b'{"type":"stream_event"', REQUESTING)
_USAGE_FIELDS = ("inputTokens", "outputTokens", "cacheReadInputTokens", "cacheCreationInputTokens")
_COST_TEXT = r"cost:\s*\$(\d{1,9}\.(\d+))"


class Hook(StrEnum):
    """The hooks at which `claude` waits for our answer."""

    PROMPT = "UserPromptSubmit"
    BEFORE_TOOL = "PreToolUse"
    AFTER_TOOLS = "PostToolBatch"
    SUBAGENT_START = "SubagentStart"
    SUBAGENT_STOP = "SubagentStop"
    STOP = "Stop"


class LineBuffer:
    """Whole lines without their ends, however the bytes were cut."""

    def __init__(self, source: str = "claude printed") -> None:
        self._source, self._pending = source, bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        """An empty chunk is the end of the stream."""
        if not chunk and self._pending:
            chunk = b"\n"
        *ended, rest = chunk.split(b"\n")
        if ended:
            ended[0] = bytes(self._pending) + ended[0]
            self._pending.clear()
        self._pending += rest
        if len(self._pending) > MAX_LINE_BYTES:
            reason = f"{self._source} a line of over {MAX_LINE_BYTES // 2**20} MiB"
            raise RunError(failed(Cause.CLAUDE, reason))
        return ended


def table(value: object) -> dict[str, Any]:
    """A field that should be an object. Anything else counts as an empty one."""
    return value if isinstance(value, dict) else {}


def decode(line: bytes) -> Event | None:
    """None for a line that is not an event."""
    try:
        event = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return event if isinstance(event, dict) and isinstance(event.get("type"), str) else None


def encode(message: Json) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


def is_delta(line: bytes) -> bool:
    """Whether only `--include-partial-messages` brings this line."""
    return line.startswith(_DELTAS)


def is_inside_response(delta: bytes) -> bool:
    return not delta.startswith((REQUESTING, MESSAGE_STOP))


def starts_tool_call(delta: bytes) -> bool:
    """StructuredOutput is an answer, and not a call."""
    return b'"content_block":{"type":"tool_use"' in delta and b'"StructuredOutput"' not in delta


def user_message(prompt: str | list[Json]) -> Event:
    return {"type": "user", "message": {"role": "user", "content": prompt}}


def text_of(user_event: Event) -> str:
    message = user_event.get("message")
    content = message.get("content") if isinstance(message, dict) else ""
    parts = content if isinstance(content, list) else [{"text": content}]
    return "\n".join(str(part.get("text", "")) for part in parts if isinstance(part, dict))


def user_messages(stream_json: str) -> list[Event]:
    """A caller's `--input-format stream-json`, where it is read to its end first."""
    messages = []
    for number, line in enumerate(stream_json.split("\n"), 1):
        if line.strip():
            event = decode(line.encode(errors="replace"))
            if event is None or event["type"] != "user":
                raise UsageError(f'line {number} of stdin is not a {{"type": "user"}} message')
            messages.append(event)
    return messages


def request(ident: str, subtype: str, **fields: object) -> Event:
    body = {"subtype": subtype, **fields}
    return {"type": "control_request", "request_id": ident, "request": body}


def response(ident: str, body: Json) -> Event:
    reply = {"subtype": "success", "request_id": ident, "response": body}
    return {"type": "control_response", "response": reply}


def error(ident: str, text: str) -> Event:
    reply = {"subtype": "error", "request_id": ident, "error": text}
    return {"type": "control_response", "response": reply}


def hooks() -> dict[str, Any]:
    """For `initialize`. By default a hook that we hold would time out, and drop the prompt."""
    return {name: [{"hookCallbackIds": [name], "timeout": MAX_SECONDS}] for name in Hook}


def gave_structured_output(call: Json) -> bool:
    """No request follows such a batch of tool calls, unless the output was rejected."""
    return any(each.get("tool_name") == "StructuredOutput" for each in call.get("tool_calls") or ())


def denial(reason: str) -> dict[str, Any]:
    decision = {"permissionDecision": "deny", "permissionDecisionReason": reason}
    return {"hookSpecificOutput": {"hookEventName": Hook.BEFORE_TOOL, **decision}}


def updated_input(arguments: Json) -> dict[str, Any]:
    """Changes a call's arguments, and leaves the decision on it to the rules."""
    return {"hookSpecificOutput": {"hookEventName": Hook.BEFORE_TOOL, "updatedInput": arguments}}


def context(hook: str, text: str) -> dict[str, Any]:
    """Shows the model `text` with its next request."""
    return {"hookSpecificOutput": {"hookEventName": hook, "additionalContext": text}}


def go_on(reason: str) -> dict[str, Any]:
    """From the Stop hook: one more turn."""
    return {"decision": "block", "reason": reason}


def _amount(value: object, most: float) -> float | None:
    return value if isinstance(value, int | float) and 0 <= value <= most else None


def totals(by_model: object, total_usd: object) -> dict[str, Usage] | None:
    """A session's totals, from a result or from `get_usage`. None if they are unreadable."""
    dollars = _amount(total_usd, MAX_USD)
    if dollars is None:
        return None
    usage = {
        str(model): Usage(
            to_micro(_amount(entry.get("costUSD"), MAX_USD) or 0),
            *(int(_amount(entry.get(name), 1e15) or 0) for name in _USAGE_FIELDS),
        )
        for model, entry in table(by_model).items()
        if isinstance(entry, dict)
    }
    unbooked = to_micro(dollars) - sum(each.cost for each in usage.values())
    if unbooked > len(usage):  # more than rounding explains
        usage["unknown"] = Usage(unbooked)
    return usage


def usage_totals(answer: Answer) -> dict[str, Usage] | None:
    session = (answer or {}).get("session") or {}
    return totals(session.get("model_usage"), session.get("total_cost_usd"))


def unpriced_models(by_model: object) -> list[str]:
    """Claude Code prices a model that it does not know like its default one."""
    return [m for m, entry in table(by_model).items() if table(entry).get("costBasis") == "unknown"]


def cost_floor(answer: Json | None) -> int | None:
    """The least that the rounded figure in `get_session_cost` can stand for."""
    found = re.search(_COST_TEXT, str((answer or {}).get("text")))
    return found and max(0, to_micro(float(found[1]) - 0.5 / 10 ** len(found[2])))
