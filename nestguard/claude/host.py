"""The program that keeps a run's stream-json stdin open, such as the Agent SDK. No I/O.

Its prompts, hooks and in-process tools pass to and from `claude`. Nothing that could widen the
run's permissions or limits does.
"""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from nestguard.claude import permissions, protocol
from nestguard.claude.channel import Channel, Do
from nestguard.claude.launch import Launch, system_prompt
from nestguard.claude.protocol import Answer, Event, Hook, table
from nestguard.claude.tools import SERVER
from nestguard.policy.outcomes import Cause, Refusal, UsageError, failed, one_line

# Set by a host that wants to hear when the session is idle.
STATE_VARIABLE = "CLAUDE_CODE_SDK_READS_SESSION_STATE"
# Keeps its ids apart from ours.
_PREFIX = "host:"
_FIELDS = {
    *("agents", "appendSystemPrompt", "excludeDynamicSections", "forwardSubagentText", "hooks"),
    *("jsonSchema", "sdkMcpServerConfigs", "sdkMcpServers", "skills", "subtype", "systemPrompt"),
    *("systemPromptSnapshot", "title"),
}
_HOOKS = {
    *Hook,
    *("Notification", "PermissionDenied", "PostCompact", "PostToolUse", "PostToolUseFailure"),
    *("PreCompact", "SessionEnd", "SessionStart", "StopFailure"),
}
_REQUESTS = {
    *("background_tasks", "get_binary_version", "get_context_usage", "get_session_cost"),
    *("get_usage", "interrupt", "mcp_reconnect", "mcp_status", "set_max_thinking_tokens"),
    *("set_model", "stop_task"),
}
_WIDENS = "could widen the run's permissions or limits, so nestguard refuses it"


def greeting(start: bytes) -> dict[str, Any]:
    """What the first line asks for, if that is an `initialize` request."""
    event = protocol.decode(start.lstrip().partition(b"\n")[0]) or {}
    request = table(event.get("request")) if event.get("type") == "control_request" else {}
    if request.get("subtype") != "initialize":
        return {}
    fields = {name: value for name, value in request.items() if value is not None}
    hooks = table(fields.get("hooks"))
    unknown = {name for name in fields.keys() - _FIELDS if fields[name]}
    for name in sorted(unknown | (hooks.keys() - _HOOKS)):
        raise Refusal(Cause.TOOLS, f"{name} in the initialize request {_WIDENS}; remove it")
    try:
        fields["hooks"] = {
            name: [_prefixed(matcher) for matcher in matchers]
            for name, matchers in fields.get("hooks", {}).items()
        }
        fields["sdkMcpServers"] = list(fields.get("sdkMcpServers", ()))
    except (AttributeError, KeyError, TypeError):
        raise UsageError("the initialize request on stdin is malformed; correct it") from None
    return fields


def _prefixed(matcher: Mapping[str, Any]) -> dict[str, Any]:
    return {**matcher, "hookCallbackIds": [_PREFIX + each for each in matcher["hookCallbackIds"]]}


class Host:
    """Outlives a `claude` that has to be started again."""

    def __init__(
        self, start: bytes | None = None, admit: Callable[[Event], None] = lambda _: None
    ) -> None:
        """`start` is what has been read of stdin; None for a run without a host.

        `admit` sees each prompt, and may raise a Refusal.
        """
        self.is_present = self.is_open = start is not None
        self.has_interrupted = False
        self.asks_for = greeting(start or b"")
        self._admit, self._lines = admit, protocol.LineBuffer("stdin has")
        # All but its answers wait here until `claude` is confirmed.
        self._backlog: deque[bytes] = deque(self._lines.feed(start) if start else ())
        self._is_greeted = False

    @property
    def rewrites_calls(self) -> bool:
        return bool(self.asks_for.get("hooks", {}).get(Hook.BEFORE_TOOL))

    @property
    def owes_an_answer(self) -> bool:
        return bool(self._asked)

    def connect(self, channel: Channel) -> None:
        """To a new `claude`."""
        self._channel = channel
        self._asked: dict[str, Event] = {}

    def merged(self, ours: Mapping[str, Any], launch: Launch) -> dict[str, Any]:
        """`claude` takes hooks and servers only from its first `initialize`."""
        if not (theirs := self.asks_for):
            return dict(ours)
        both = {**theirs, **ours}
        del both["subtype"]
        both["hooks"] = {
            name: [*ours["hooks"].get(name, ()), *theirs["hooks"].get(name, ())]
            for name in (*ours["hooks"], *theirs["hooks"])
        }
        both["sdkMcpServers"] = [*theirs["sdkMcpServers"], *ours.get("sdkMcpServers", ())]
        configs = "sdkMcpServerConfigs"
        both[configs] = {**table(theirs.get(configs)), **ours.get(configs, {})}
        if appended := theirs.get("appendSystemPrompt"):
            both["appendSystemPrompt"] = f"{system_prompt(launch)}\n\n{appended}".lstrip()
        return both

    def takes(self, event: Event) -> bool:
        """Passes on a control message of `claude`'s if it is for the host, and says whether."""
        ident, request = str(event.get("request_id")), table(event.get("request"))
        reply, callback = table(event.get("response")), str(request.get("callback_id"))
        if event["type"] == "control_response":
            if not (ident := str(reply.get("request_id"))).startswith(_PREFIX):
                return False
            self._tell({**event, "response": {**reply, "request_id": ident.removeprefix(_PREFIX)}})
        elif event["type"] == "control_cancel_request":
            if self._asked.pop(ident, None) is None:
                return False
            self._tell(event)
        elif callback.startswith(_PREFIX):
            self._ask(ident, {**request, "callback_id": callback.removeprefix(_PREFIX)})
        elif request.get("subtype") == "mcp_message" and request.get("server_name") != SERVER:
            self._ask(ident, request)
        else:
            return False
        return True

    def _tell(self, event: Event) -> None:
        self._channel.do(Do.FORWARD, protocol.encode(event).rstrip())

    def _ask(self, ident: str, request: Event) -> None:
        if self.is_open:
            self._asked[ident] = request
            self._tell({"type": "control_request", "request_id": ident, "request": request})
        else:
            self._channel.do(Do.SEND, protocol.error(ident, "stdin is closed"))

    def feed(self, chunk: bytes, launch: Launch) -> None:
        """More of stdin. An empty chunk is its end."""
        for line in self._lines.feed(chunk):
            event = protocol.decode(line)
            if event and event["type"] == "control_response":
                self._answer(table(event.get("response")), launch)
            else:
                self._backlog.append(line)
        if not chunk:
            self.is_open = False
            for ident in list(self._asked):
                self._ask(ident, self._asked.pop(ident))

    def _answer(self, reply: Event, launch: Launch) -> None:
        if (request := self._asked.pop(str(reply.get("request_id")), None)) is None:
            return
        call = table(request.get("input"))
        if call.get("hook_event_name") == Hook.BEFORE_TOOL and "response" in reply:
            reply = {**reply, "response": _narrowed(table(reply["response"]), call, launch)}
        self._channel.do(Do.SEND, {"type": "control_response", "response": reply})

    def take_prompts(self, hello: Answer, launch: Launch) -> list[Event]:
        """Serves its requests too. `hello` is the answer that `claude` gave to `initialize`."""
        prompts = []
        try:
            while self._backlog:
                if not (line := self._backlog.popleft()).strip():
                    continue
                match event := protocol.decode(line) or {}:
                    case {"type": "user"}:
                        self._admit(event)
                        prompts.append(event)
                    case {"type": "control_request", "request_id": str(ident), "request": dict()}:
                        self._serve(ident, event["request"], hello, launch)
                    case {"type": "control_cancel_request", "request_id": str(ident)}:
                        self._channel.do(Do.SEND, {**event, "request_id": _PREFIX + ident})
                    case {"type": "keep_alive"}:
                        pass
                    case _:
                        raise UsageError("a line of stdin is no user message or control request")
        except Refusal as refusal:
            self._channel.do(Do.STOP, failed(refusal.verdict.cause, refusal.verdict.reason))
        return prompts

    def _serve(self, ident: str, request: Event, hello: Answer, launch: Launch) -> None:
        subtype, mode = str(request.get("subtype")), request.get("mode")
        if subtype == "initialize":
            is_plain = not any(value for name, value in request.items() if name != "subtype")
            if is_plain or (self.asks_for and not self._is_greeted):
                self._tell(protocol.response(ident, hello or {}))
            else:
                self._tell(protocol.error(ident, "send initialize once, as the first line"))
            self._is_greeted = True
            return
        keeps_mode = mode in ("default", "dontAsk") and launch.mode != "plan"
        if subtype == "set_permission_mode" and (keeps_mode or mode == "plan"):
            request = {"subtype": subtype, "mode": launch.mode if keeps_mode else mode}
        elif subtype not in _REQUESTS:
            text = f"the control request {one_line(subtype, 60)} {_WIDENS}"
            self._channel.do(Do.NOTICE, text)
            self._tell(protocol.error(ident, text))
            return
        self.has_interrupted |= subtype == "interrupt"
        message = {"type": "control_request", "request_id": _PREFIX + ident, "request": request}
        self._channel.do(Do.SEND, message)


def _narrowed(answer: Event, call: Event, launch: Launch) -> Event:
    """A PreToolUse hook's "allow" would beat the tool list, so the list decides instead."""
    output = dict(table(answer.get("hookSpecificOutput")))
    if "updatedInput" in output:
        rewritten = {**call, "tool_input": table(output["updatedInput"])}
        if reason := permissions.objection(rewritten, launch):
            return protocol.denial(reason)
    if output.get("permissionDecision") == "allow":
        del output["permissionDecision"]
    narrowed = {**answer, "hookSpecificOutput": output} if output else dict(answer)
    if narrowed.get("decision") != "block":
        narrowed.pop("decision", None)
    return narrowed
