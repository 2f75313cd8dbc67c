"""Starting a process, and reading from it without ever waiting for the end of a pipe."""

from __future__ import annotations

import contextlib
import os
import selectors
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

from nestguard.policy.outcomes import Cause, Verdict, failed
from nestguard.supervisor.request import Sink

CHUNK_BYTES = 65_536


class CannotStart(Exception):
    def __init__(self, program: str, error: OSError | ValueError) -> None:
        cause = Cause.NOT_FOUND if isinstance(error, FileNotFoundError) else Cause.NOT_EXECUTABLE
        why = getattr(error, "strerror", None) or error
        self.verdict: Verdict = failed(cause, f"cannot start {program}: {why}")


class Worker(threading.Thread):
    """A thread whose exception is kept for the supervisor to raise."""

    def __init__(self, work: Callable[[], object]) -> None:
        super().__init__(daemon=True)
        self.done = threading.Event()
        self.error: BaseException | None = None
        self._work = work
        self.start()

    def run(self) -> None:
        try:
            self._work()
        except BaseException as error:
            self.error = error
        finally:
            self.done.set()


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
        stdin: int | None,
        stdout: int = subprocess.PIPE,
        first: Callable[[], object] | None = None,
    ) -> None:
        try:
            self.popen = subprocess.Popen(
                argv,
                env=env,
                cwd=cwd,
                stdin=stdin,
                stdout=stdout,
                stderr=subprocess.PIPE,
                start_new_session=True,
                preexec_fn=first,
                pass_fds=_named_descriptors(argv),
            )
        except (OSError, ValueError) as error:
            raise CannotStart(argv[0], error) from None
        self.exited = Worker(self.popen.wait).done
        # Set once nothing that could still write to its pipes is left.
        self.swept = threading.Event()
        self.readers: list[Worker] = []

    def signal(self, number: int) -> None:
        with contextlib.suppress(OSError):
            self.popen.send_signal(number)

    def pump(self, stream: str, sink: Sink) -> None:
        """Hand "stdout" or "stderr" to `sink` as it comes, then an empty chunk at its end."""
        pipe = getattr(self.popen, stream)

        def copy() -> None:
            # If our own reader has gone, closing the pipe tells the process, as a shell would.
            with pipe, contextlib.suppress(BrokenPipeError):
                for chunk in chunks(pipe.fileno(), self.swept):
                    sink(chunk)
            sink(b"")

        self.readers.append(Worker(copy))


def chunks(descriptor: int, over: threading.Event) -> Iterator[bytes]:
    """What can be read, until the end or until `over` is set and nothing is left."""
    with selectors.DefaultSelector() as selector:
        selector.register(descriptor, selectors.EVENT_READ)
        while True:
            last_look = over.is_set()
            if selector.select(0 if last_look else 0.5):
                try:
                    chunk = os.read(descriptor, CHUNK_BYTES)
                except ConnectionError:
                    return
                if not chunk:
                    return
                yield chunk
            elif last_look:
                return
