"""Keeping what a process prints."""

from __future__ import annotations

from nestguard.supervisor.process import CHUNK_BYTES
from nestguard.supervisor.request import Sink
from nestguard.supervisor.runlog import RunLog

TAIL_BYTES = 65_536


class Output:
    """Logs one stream, passes it on, and remembers its end."""

    def __init__(self, log: RunLog, kind: str, sink: Sink | None = None) -> None:
        self._log, self._kind, self._sink = log, kind, sink
        self._tail = b""
        self._unlogged = b""

    def __call__(self, chunk: bytes) -> None:
        self._tail = (self._tail + chunk)[-TAIL_BYTES:]
        # Whole lines where possible, so that no secret or character is cut in two.
        data = self._unlogged + chunk
        cut = data.rfind(b"\n") + 1
        if not chunk or len(data) - cut > CHUNK_BYTES:
            cut = len(data)
        self._unlogged = data[cut:]
        if cut:
            self._log.text(self._kind, data[:cut].decode(errors="replace"))
        if chunk and self._sink:
            self._sink(chunk)

    @property
    def tail(self) -> str:
        return self._tail.decode(errors="replace")

    @property
    def last_line(self) -> str:
        return self._log.mask.text(self.tail.rstrip().rpartition("\n")[2])
