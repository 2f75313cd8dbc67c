"""A Messages API on loopback that plays scripts and keeps its own bill."""

from __future__ import annotations

import contextlib
import json
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from nestguard.testing.replies import Reply, Request, say

Step = Reply | Callable[[Request], Reply]

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    529: "overloaded_error",
}


class ScriptedAPI:
    """Answers each conversation from the script that its prompt marks as `[[name]]`."""

    def __init__(self) -> None:
        self.requests: list[Request] = []
        self._scripts: dict[str, tuple[Step, ...]] = {"": (say("ok"),)}
        self._server = _Server(self)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.closing.set()
        self._server.shutdown()
        self._server.server_close()

    def script(self, name: str, *steps: Step) -> str:
        """Set a conversation's replies, the last of which repeats. Returns the prompt's mark.

        The script named "" answers prompts that have no known mark.
        """
        self._scripts[name] = steps
        return f"[[{name}]]"

    def seen(self, name: str) -> list[Request]:
        """The requests of the conversations marked `[[name]]`."""
        return [request for request in self.requests if request.script == name]

    @property
    def billed_usd(self) -> float:
        """The price of every response that was sent in full."""
        return round(sum(request.billed_usd for request in self.requests), 6)

    def reply_to(self, request: Request) -> Reply:
        steps = self._scripts.get(request.script, self._scripts[""])
        step = steps[min(request.step, len(steps) - 1)]
        return step(request) if callable(step) else step


class _Server(ThreadingHTTPServer):
    request_queue_size = 256
    block_on_close = False

    def __init__(self, api: ScriptedAPI) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.api = api
        self.closing = threading.Event()


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    disable_nagle_algorithm = True

    def handle(self) -> None:
        # Clients are killed in mid-request on purpose.
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_POST(self) -> None:
        size = int(self.headers.get("Content-Length", 0))
        raw = self.rfile.read(size)
        if self.path.partition("?")[0] != "/v1/messages" or len(raw) < size:
            self.send_error(404)
            return
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(json.loads(raw), headers, size, time.time())
        self.server.api.requests.append(request)
        reply = self.server.api.reply_to(request)
        if self.server.closing.wait(min(reply.delay, threading.TIMEOUT_MAX)):
            return
        if reply.status != 200:
            kind = _ERROR_TYPES.get(reply.status, "api_error")
            body = {"type": "error", "error": {"type": kind, "message": reply.text}}
            self._send(reply, "application/json", json.dumps(body))
            return
        price = _usd_per_output_token(model := request.body["model"])
        tokens = round(reply.usd / price)
        events = _events(reply, model, tokens)
        stream = "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events)
        request.billed_usd = tokens * price
        try:
            self._send(reply, "text/event-stream", stream)
        except ConnectionError:
            request.billed_usd = 0

    def _send(self, reply: Reply, content_type: str, body: str) -> None:
        self.send_response(reply.status)
        for name, value in {"Content-Type": content_type, **reply.headers}.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())


def _usd_per_output_token(model: str) -> float:
    """Claude Code's list price for its default models: today's, and that of older versions."""
    return (25 if re.match(r"claude-opus-(4-[5-9]|5$)", model) else 20) / 1_000_000


def _events(reply: Reply, model: str, output_tokens: int) -> Iterator[dict[str, Any]]:
    message: dict[str, Any] = {
        "id": f"msg_{uuid.uuid4().hex}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [],
        "stop_reason": None,
        "usage": {"input_tokens": 0, "output_tokens": 0},
    }
    yield {"type": "message_start", "message": message}
    blocks: list[tuple[dict[str, Any], dict[str, Any]]] = []
    if reply.text or not reply.calls:
        blocks.append(({"type": "text", "text": ""}, {"type": "text_delta", "text": reply.text}))
    for name, arguments in reply.calls:
        start = {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex}", "name": name, "input": {}}
        blocks.append((start, {"type": "input_json_delta", "partial_json": json.dumps(arguments)}))
    for index, (block, delta) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {
        "type": "message_delta",
        "delta": {"stop_reason": "tool_use" if reply.calls else "end_turn"},
        "usage": {"output_tokens": output_tokens},
    }
    yield {"type": "message_stop"}
