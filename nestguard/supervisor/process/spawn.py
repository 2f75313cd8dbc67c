"""Starting a process, and moving its bytes without ever blocking the supervisor."""

import contextlib
import os
import queue
import select
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Generic, NamedTuple, TypeVar

from nestguard.policy.outcomes import Cause, RunError, failed
from nestguard.supervisor.process import descriptors

T = TypeVar("T")
Sink = Callable[[bytes], None]

CHUNK_BYTES = 65_536
MAX_QUEUED_CHUNKS = 16


class Worker(threading.Thread, Generic[T]):
    """A call on a thread of its own. `concurrent.futures` would load `logging` for every run."""

    def __init__(self, work: Callable[[], T]) -> None:
        super().__init__(daemon=True)
        self.done = threading.Event()
        self._work = work
        self._error: BaseException | None = None
        self.start()

    def run(self) -> None:
        try:
            self._value = self._work()
        except BaseException as error:
            self._error = error
        finally:
            self.done.set()

    def result(self) -> T:
        """Waits for the call, and returns or raises what it did."""
        self.done.wait()
        if self._error:
            raise self._error
        return self._value


class Relay:
    """Feeds a sink that may block, such as a pipe that nobody reads, from another thread."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._chunks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._moved = threading.Event()
        self.worker = Worker(self._copy)

    def _copy(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            while chunk := self._chunks.get():
                self._sink(chunk)
                self._moved.set()

    def put(self, chunk: bytes) -> None:
        """An empty chunk ends it."""
        self._chunks.put(chunk)

    def has_room(self, timeout: float) -> bool:
        self._moved.clear()
        return self._chunks.qsize() < MAX_QUEUED_CHUNKS or self._moved.wait(timeout)


class _Stream(NamedTuple):
    file: IO[bytes] | socket.socket
    # Gets each chunk, and then an empty one.
    handle: Sink
    relay: Relay | None


def read_chunk(descriptor: int) -> bytes:
    """Empty at the end, also of a socket that was reset."""
    try:
        return os.read(descriptor, CHUNK_BYTES)
    except ConnectionError:
        return b""


def _named_descriptors(argv: Sequence[str]) -> list[int]:
    """Those that a shell's `<(...)` stands for. Our own are not inheritable."""
    numbers = {word.rpartition("/dev/fd/")[2] for word in argv if "/dev/fd/" in word}
    named = [int(n) for n in numbers if n.isdecimal() and os.path.exists(f"/dev/fd/{n}")]
    return [descriptor for descriptor in named if descriptor > 2 and os.get_inheritable(descriptor)]


class Child:
    """A process in a session of its own, so that it never gets the terminal."""

    def __init__(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        cwd: str,
        *,
        stdin: int | None = subprocess.DEVNULL,
        duplex: bool = False,
        before_exec: Callable[[], object] | None = None,
    ) -> None:
        """With `duplex`, its stdin and stdout are one socket. Unlike a pipe, that can signal the
        end of input while a watchdog shares it."""
        self.socket: socket.socket | None = None
        self._streams: dict[int, _Stream] = {}
        self._relays: list[Relay] = []
        self._unsent = bytearray()
        self._ends_input = False
        self._sending = threading.RLock()
        #: Just before the process began, on the monotonic clock.
        self.started = time.monotonic()
        stdout = subprocess.PIPE
        try:
            with descriptors.private() as keep_private, contextlib.ExitStack() as theirs:
                if duplex:
                    self.socket, far_end = socket.socketpair()
                    stdin = stdout = theirs.enter_context(far_end).fileno()
                self._popen = subprocess.Popen(
                    argv,
                    bufsize=0,
                    env=env,
                    cwd=cwd,
                    stdin=stdin,
                    stdout=stdout,
                    stderr=subprocess.PIPE,
                    start_new_session=True,
                    preexec_fn=before_exec,
                    pass_fds=_named_descriptors(argv),
                )
                stdout_end, stderr_end = self.socket or self._popen.stdout, self._popen.stderr
                assert stdout_end and stderr_end
                self._files = {"stdout": stdout_end, "stderr": stderr_end}
                for file in self._files.values():
                    keep_private(file)
        except (OSError, ValueError) as error:
            if self.socket:
                self.socket.close()
            is_missing = isinstance(error, FileNotFoundError)
            cause = Cause.NOT_FOUND if is_missing else Cause.NOT_EXECUTABLE
            why = getattr(error, "strerror", None) or error
            raise RunError(failed(cause, f"cannot start {argv[0]}: {why}")) from None
        self.pid = self._popen.pid

    @property
    def exit_code(self) -> int | None:
        return self._popen.poll()

    def signal(self, number: int) -> None:
        with contextlib.suppress(OSError):
            self._popen.send_signal(number)

    def wait(self, timeout: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._popen.wait(timeout)

    def read(self, name: str, handle: Sink, relay: Relay | None = None) -> None:
        """Have `pump()` hand "stdout" or "stderr" to `handle`, as fast as `relay` takes it."""
        file = self._files[name]
        self._streams[file.fileno()] = _Stream(file, handle, relay)
        if relay:
            self._relays.append(relay)

    def send(self, data: bytes, *, last: bool = False) -> None:
        """Any thread may call this."""
        with self._sending:
            self._unsent += data
            self._ends_input |= last
            self._flush()

    def _flush(self) -> None:
        assert self.socket is not None
        flags = socket.MSG_DONTWAIT | getattr(socket, "MSG_NOSIGNAL", 0)
        try:
            while self._unsent:
                del self._unsent[: self.socket.send(self._unsent[:CHUNK_BYTES], flags)]
            if self._ends_input:
                self.socket.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # If the process is gone, its exit tells the story.

    def pump(self, timeout: float) -> bool:
        """Move what bytes can be moved, waiting up to `timeout` for some. False if none could."""
        poll = select.poll()
        for descriptor, stream in list(self._streams.items()):
            if stream.relay and stream.relay.worker.done.is_set():
                self._end(descriptor)
                stream.file.close()  # Our own reader has gone: tell the process, as a shell would.
            elif stream.relay is None or stream.relay.has_room(timeout):
                writes = self._unsent and stream.file is self.socket
                poll.register(descriptor, select.POLLIN | (select.POLLOUT if writes else 0))
            else:
                timeout = 0
        if not self._streams:
            self.wait(timeout)
            return False
        ready = poll.poll(timeout * 1000)
        for descriptor, events in ready:
            if events & select.POLLOUT:
                self.send(b"")
            if events & ~select.POLLOUT:
                self._read(descriptor)
        return bool(ready)

    def _read(self, descriptor: int) -> None:
        if chunk := read_chunk(descriptor):
            self._streams[descriptor].handle(chunk)
        else:
            self._end(descriptor)

    def _end(self, descriptor: int) -> None:
        stream = self._streams.pop(descriptor)
        stream.handle(b"")
        if stream.relay:
            stream.relay.put(b"")

    def drain(self, timeout: float) -> bool:
        """Once nothing is left that could write, pass on the rest, without waiting for the end of
        a pipe. False while a sink keeps that waiting."""
        while self._streams:
            if not all(
                each.relay.has_room(timeout) for each in self._streams.values() if each.relay
            ):
                return False
            if not self.pump(0):
                for descriptor in list(self._streams):
                    self._end(descriptor)
        for relay in self._relays:
            if not relay.worker.done.wait(timeout):
                return False
            relay.worker.result()
        return True

    def close(self) -> None:
        for relay in self._relays:
            relay.put(b"")
        with self._sending:
            for file in self._files.values():
                file.close()
