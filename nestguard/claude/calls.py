"""The tool calls of one `claude`: which are open, which were denied, and which keep failing."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from nestguard.policy.outcomes import one_line

# The agent that is not a subagent.
MAIN = ""
_NOT_OFFERED = "No such tool available"
SUBAGENT_TOOLS = ("Agent", "Task")
_REFUSERS = ("dont_ask", "rule", "hook")


class Call(NamedTuple):
    tool: str
    arguments: Mapping[str, Any]
    agent: str = MAIN

    @classmethod
    def of(cls, tool: object, arguments: object, agent: object) -> "Call":
        return cls(str(tool), arguments if isinstance(arguments, dict) else {}, str(agent or MAIN))

    @property
    def detail(self) -> str:
        """The argument that says most about it."""
        keys = ("command", "file_path", "url", "pattern", "skill", "description")
        detail = next((self.arguments[key] for key in keys if key in self.arguments), None)
        return str(detail or json.dumps(self.arguments))

    def describe(self, mask: Callable[[str], str]) -> str:
        """E.g. `Bash(touch x)`. Secrets are masked first, because a cut one could not be."""
        return f"{one_line(self.tool, 60)}({one_line(mask(self.detail), 120)})"

    @property
    def identity(self) -> str:
        """Without what a model rewords from one try to the next."""
        ignored = ("description", "timeout")
        kept = {k: v for k, v in self.arguments.items() if k not in ignored}
        return json.dumps([self.tool, kept], sort_keys=True)


class Failure(NamedTuple):
    call: Call
    # What denied it, in the words of `denial_cause`; None for a call that ran and failed.
    refused_by: str | None
    # How often its agent has made this call and failed, since any call of its last succeeded.
    repeats: int


class Calls:
    def __init__(self) -> None:
        self.denied: set[str] = set()
        #: The paths of the files that calls have read and written.
        self.read: set[str] = set()
        self.written: set[str] = set()
        self._open: dict[str, Call] = {}
        self._refusers: dict[str, str | None] = {}
        self._failed: dict[str, Counter[str]] = {}

    @property
    def running(self) -> dict[str, Call]:
        """Without the calls that only wait for a subagent."""
        return {i: call for i, call in self._open.items() if call.tool not in SUBAGENT_TOOLS}

    def open(self, ident: str, call: Call) -> None:
        self._open.setdefault(ident, call)

    def refuse(self, ident: str, refused_by: str | None) -> None:
        """Ahead of its result. None is for a denial of ours that says nothing about the work."""
        self._refusers.setdefault(ident, refused_by)

    def close(self, result: Mapping[str, Any], meta: Mapping[str, Any]) -> Failure | None:
        """Take in a `tool_result` block, with its entry in the event's `tool_result_meta`."""
        ident = str(result.get("tool_use_id"))
        if (call := self._open.pop(ident, None)) is None:
            return None
        failed = self._failed.pop(call.agent, Counter())
        if not result.get("is_error") or call.tool == "StructuredOutput":
            if path := call.arguments.get("file_path") or call.arguments.get("notebook_path"):
                if call.tool == "Read":
                    self.read.add(str(path))
                elif call.tool in ("Edit", "NotebookEdit", "Write"):
                    self.written.add(str(path))
            return None
        refused_by = self._refusers.pop(ident, "")
        if refused_by is None:
            self.denied.add(ident)
            return None
        if refused_by != "nestguard" and meta.get("refused_by") in _REFUSERS:
            refused_by = meta["refused_by"]
        elif _NOT_OFFERED in str(result.get("content"))[:60]:
            refused_by = "not_offered"
        if refused_by:
            self.denied.add(ident)
        failed[call.identity] += 1
        self._failed[call.agent] = failed
        return Failure(call, refused_by or None, failed[call.identity])

    def forget_agent(self, agent: str) -> None:
        """For a subagent that has ended, maybe in mid-call."""
        self._open = {ident: call for ident, call in self._open.items() if call.agent != agent}
