"""A stream-json event as the steps that a person wants to read."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import NamedTuple

from nestguard.claude.calls import MAIN, SUBAGENT_TOOLS, Call
from nestguard.claude.protocol import Event
from nestguard.claude.transcript import blocks


class Step(NamedTuple):
    kind: str
    text: str


class Subagents:
    """Numbers one run's subagents as its log starts them, since siblings may look alike."""

    def __init__(self) -> None:
        self._by_call: dict[str, int] = {}
        self.by_task: dict[str, int] = {}

    def author_of(self, event: Event) -> int | None:
        """None for the main thread. Give it every event, in order."""
        if event.get("subtype") == "task_started" and event.get("task_type") == "local_agent":
            self.by_task.setdefault(
                str(event.get("task_id")), self._number(event.get("tool_use_id"))
            )
        call = event.get("parent_tool_use_id")
        return self._number(call) if call else None

    def _number(self, call: object) -> int:
        return self._by_call.setdefault(str(call), len(self._by_call) + 1)


def steps(event: Event) -> Iterator[Step]:
    if event.get("subtype") == "api_retry":
        yield Step("retry", _retry(event))
    for block in blocks(event):
        match block.get("type"):
            case "text" if event.get("type") == "assistant":
                kind, text = "error" if event.get("error") else "says", str(block.get("text"))
            case "text":
                kind, text = "prompt", str(block.get("text"))
            case "tool_use":
                kind, text = "tool", f"{block.get('name')}({_arguments(block.get('input'))})"
            case "tool_result":
                kind = "error" if block.get("is_error") else "result"
                text = _text(block.get("content", ""))
            case _:
                continue
        yield Step(kind, text.rstrip())


class Phase(StrEnum):
    MODEL = "model"
    TOOL = "tool"
    SUBAGENTS = "subagents"
    RETRY = "retry"
    # It has given a result.
    IDLE = "idle"


def latest_phase(backwards: Iterable[tuple[float, Event]]) -> tuple[Phase, str, float] | None:
    """Where the main thread is, with a detail, and since when. Reads back one response at most."""
    answered: set[object] = set()
    oldest_open: Call | None = None
    response = since = None
    for at, event in backwards:
        kind, subtype = event.get("type"), event.get("subtype")
        if event.get("parent_tool_use_id"):
            continue
        if kind == "result" or subtype in ("init", "api_retry"):
            if since:
                break
            if subtype == "api_retry":
                return Phase.RETRY, _retry(event), at
            return Phase.IDLE if kind == "result" else Phase.MODEL, "", at
        if not (content := blocks(event)):
            continue
        since = since or at
        if kind == "assistant":
            if response not in (None, event["message"].get("id")):
                break
            response = event["message"].get("id")
        for block in reversed(content):
            if block.get("type") == "tool_result":
                answered.add(block.get("tool_use_id"))
            elif block.get("type") == "tool_use" and block.get("id") not in answered:
                oldest_open = Call.of(block.get("name"), block.get("input"), MAIN)
    if since is None:
        return None
    if oldest_open is None:
        return Phase.MODEL, "", since
    if oldest_open.tool in SUBAGENT_TOOLS:
        return Phase.SUBAGENTS, "", since
    return Phase.TOOL, f"{oldest_open.tool}: {oldest_open.detail}", since


def _retry(event: Event) -> str:
    return f"{event.get('error')} ({event.get('error_status')})"


def _arguments(given: object) -> str:
    if isinstance(given, dict) and "command" in given:
        return str(given["command"])
    return json.dumps(given, ensure_ascii=False)


def _text(content: object) -> str:
    if not isinstance(content, list):
        return str(content)
    parts = (part for part in content if isinstance(part, dict))
    return "\n".join(str(part.get("text", f"[{part.get('type')}]")) for part in parts)
