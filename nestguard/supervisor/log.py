"""A run's log file. Nothing is written to it before secrets are masked.

Kinds of line: `prompt`, `message`, `command`, `when`, `claude` (one stream-json event), `stray` (a
line that was not an event), `stdout`, `stderr`, `verdict` and `truncated`.
"""

from __future__ import annotations

import json
import math
import time
from collections.abc import Iterator
from typing import Any

from nestguard.config import paths
from nestguard.ledger.database import Ledger
from nestguard.supervisor.mask import MAX_SECRET_BYTES, Mask
from nestguard.supervisor.process.spawn import CHUNK_BYTES, Relay, Sink

MAX_LOG_BYTES = 128 * 2**20
TAIL_BYTES = 65_536


class RunLog:
    def __init__(self, ledger: Ledger, run_id: str, mask: Mask | None = None) -> None:
        self.mask = mask or Mask()
        self._ledger = ledger
        self._size = 0
        with ledger.reporting_errors():
            paths.make_private_folder(paths.run_folder(ledger.home, run_id))
            path = paths.log_file(ledger.home, run_id)
            self._file = open(path, "ab", buffering=0, opener=paths.private)  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def text(self, kind: str, text: str) -> None:
        data = json.dumps(self.mask.text(text), ensure_ascii=False)
        self.masked(kind, data.encode(errors="replace"))

    def masked(self, kind: str, json_value: bytes) -> None:
        with self._ledger.reporting_errors():
            if self._file.closed or self._size > MAX_LOG_BYTES:
                return
            self._size += len(json_value)
            if self._size > MAX_LOG_BYTES:
                kind, json_value = "truncated", b'"the log has reached its limit"'
            head = b'{"at":%.3f,"kind":"%s","data":' % (time.time(), kind.encode())
            self._file.write(head + json_value + b"}\n")


class LogReader:
    """Each `read()` gives the time, kind and data of the lines that are new. A line that cannot
    be read has the kind `damaged`."""

    def __init__(self, home: str, run_id: str) -> None:
        self._path, self._offset = paths.log_file(home, run_id), 0

    def read(self, until: float = math.inf) -> Iterator[tuple[float, str, Any]]:
        with open(self._path, "rb") as file:
            file.seek(self._offset)
            for line in file:
                record = parse_line(line)
                # Without its end, it is still being written. Its time is rounded to 1 ms.
                if not line.endswith(b"\n") or record[0] > until + 0.0005:
                    return
                self._offset += len(line)
                yield record


def parse_line(line: bytes) -> tuple[float, str, Any]:
    try:
        record = json.loads(line.decode(errors="replace"))
        at, kind, data = float(record["at"]), str(record["kind"]), record["data"]
    except (ValueError, KeyError, TypeError, RecursionError):
        return 0, "damaged", ""
    return (at, kind, data) if kind != "claude" or isinstance(data, dict) else (at, "damaged", "")


class Output:
    """Logs one stream, passes it on, and remembers its end."""

    def __init__(self, log: RunLog, kind: str, sink: Sink | None = None) -> None:
        self._log, self._kind = log, kind
        self.relay = Relay(sink) if sink else None
        self._tail = b""
        self._unlogged = b""

    def __call__(self, chunk: bytes) -> None:
        self._tail = (self._tail + chunk)[-TAIL_BYTES - MAX_SECRET_BYTES :]
        # Whole lines where possible, so that no secret or character is cut in two.
        data = self._unlogged + chunk
        cut = data.rfind(b"\n") + 1
        if len(data) - cut > CHUNK_BYTES:
            cut = len(data) - MAX_SECRET_BYTES
        cut = self._log.mask.cut_before(data, cut) if chunk else len(data)
        self._unlogged = data[cut:]
        if cut:
            self._log.text(self._kind, data[:cut].decode(errors="replace"))
        if chunk and self.relay:
            self.relay.put(chunk)

    @property
    def tail(self) -> str:
        start = self._log.mask.cut_before(self._tail, len(self._tail) - TAIL_BYTES)
        return self._tail[start:].decode(errors="replace")

    @property
    def last_line(self) -> str:
        return self._log.mask.text(self.tail).rstrip().rpartition("\n")[2]
