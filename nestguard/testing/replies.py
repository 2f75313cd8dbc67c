"""What a scripted model is asked, and what it answers."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

DEFAULT_USD = 0.01

_MARK = re.compile(r"\[\[([^\[\]\n]+)\]\]")


@dataclass(frozen=True)
class Reply:
    """One response: text, tool calls, an HTTP error, or silence."""

    text: str = ""
    calls: tuple[tuple[str, Mapping[str, Any]], ...] = ()
    usd: float = DEFAULT_USD
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)
    delay: float = 0.0


def say(text: str, *, usd: float = DEFAULT_USD, delay: float = 0.0) -> Reply:
    """End the turn with this answer."""
    return Reply(text=text, usd=usd, delay=delay)


def tool(name: str, /, *, usd: float = DEFAULT_USD, **arguments: Any) -> Reply:
    """Call one tool."""
    return Reply(calls=((name, arguments),), usd=usd)


def bash(command: str, *, usd: float = DEFAULT_USD) -> Reply:
    """Run a command in the Bash tool."""
    return tool("Bash", command=command, usd=usd)


def agent(*prompts: str, kind: str = "general-purpose", usd: float = DEFAULT_USD) -> Reply:
    """Start one built-in subagent for each prompt, all in one turn."""
    arguments = [{"description": kind, "prompt": text, "subagent_type": kind} for text in prompts]
    return Reply(calls=tuple(("Agent", each) for each in arguments), usd=usd)


def error(
    status: int, message: str = "scripted error", headers: Mapping[str, str] | None = None
) -> Reply:
    """Answer with an HTTP error."""
    return Reply(text=message, status=status, headers=headers or {}, usd=0)


def stall() -> Reply:
    """Accept the request and never answer."""
    return Reply(delay=float("inf"), usd=0)


def _texts(content: str | list[dict[str, Any]]) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [block["text"] for block in content if block.get("type") == "text"]


@dataclass
class Request:
    """One call to the scripted API."""

    body: dict[str, Any]
    headers: dict[str, str]
    size: int
    at: float
    billed_usd: float = 0.0

    @property
    def prompt(self) -> str:
        """The first user message, without the context that the CLI wraps around it."""
        texts = _texts(self.body["messages"][0]["content"])
        return "\n".join(text for text in texts if not text.startswith("<system-reminder>"))

    @property
    def script(self) -> str:
        """The first `[[mark]]` in the prompt."""
        mark = _MARK.search(self.prompt)
        return mark[1] if mark else ""

    @property
    def step(self) -> int:
        """How many replies the conversation has had."""
        return sum(message["role"] == "assistant" for message in self.body["messages"])

    @property
    def tools(self) -> list[str]:
        """The tools that the model was offered."""
        names = (offered["name"] for offered in self.body.get("tools", []))
        return [name for name in names if name != "DeferredToolPlaceholder"]

    @property
    def tool_results(self) -> list[str]:
        """What the model's tool calls have returned, oldest first."""
        return [
            "\n".join(_texts(block.get("content", "")))
            for message in self.body["messages"]
            if not isinstance(message["content"], str)
            for block in message["content"]
            if block.get("type") == "tool_result"
        ]
