"""`with tree(...)`: a script's calls as one tree with one budget."""

import contextlib
import contextvars
import os
import signal
import threading
import time
from collections.abc import Awaitable, Callable
from functools import partial
from types import TracebackType
from typing import Self, TypeVar

from nestguard.ledger import runs
from nestguard.ledger.database import Ledger
from nestguard.policy.argument_types import checked
from nestguard.policy.outcomes import OK, Cause, Verdict, failed, stopped
from nestguard.policy.runs import RUN_ID, Run
from nestguard.supervisor.mask import Mask
from nestguard.supervisor.parent import current_tree, innermost
from nestguard.supervisor.process.spawn import Worker
from nestguard.supervisor.request import Request, StopHandle
from nestguard.supervisor.resolution import resolve_as_owner
from nestguard.supervisor.result import Result
from nestguard.supervisor.run import supervise

T = TypeVar("T")
STOP_SECONDS = 3
STEP_SECONDS = 0.1

# The blocks that the main thread has open, by id.
_of_main_thread: dict[str, Run] = {}
os.register_at_fork(after_in_child=_of_main_thread.clear)


def _wait(event: threading.Event, meanwhile: Callable[[], None] | None = None) -> None:
    """In steps, since a signal that lands on another thread does not wake this one."""
    is_set = False
    while not is_set:
        is_set = event.wait(STEP_SECONDS)
        if meanwhile:
            meanwhile()


def uninterrupted(
    work: Callable[[StopHandle], T],
    meanwhile: Callable[[], None] | None = None,
    handle: StopHandle | None = None,
) -> T:
    """Call `work` on another thread, where Ctrl-C cannot cut it short between two steps.

    An interruption stops it instead, and is raised once it has cleared up. So is an error in
    `meanwhile`, which this thread calls again and again, and once more after the work.
    """
    stop, context = handle or StopHandle(), contextvars.copy_context()
    # An interruption can come while the thread starts. If it takes this first, no work begins.
    turn, done = threading.Lock(), threading.Event()

    def call() -> T:
        if not turn.acquire(blocking=False):
            raise InterruptedError
        try:
            return context.run(work, stop)
        finally:
            done.set()

    try:
        worker = Worker(call)
        _wait(done, meanwhile)
    except BaseException as error:
        stop.request(_stopped_by(type(error)))
        if turn.acquire(blocking=False):
            raise
        # A second Ctrl-C may end the wait for a notification, but not that for the stop.
        stopped_by = time.monotonic() + STOP_SECONDS
        while not done.is_set() and time.monotonic() < stopped_by:
            with contextlib.suppress(KeyboardInterrupt):
                done.wait(stopped_by - time.monotonic())
        done.wait()
        raise
    return worker.result()


async def in_a_thread(
    work: Callable[[StopHandle], T],
    stop: StopHandle | None = None,
    meanwhile: Callable[[], Awaitable[None]] | None = None,
) -> T:
    """The same for asyncio, where a cancellation is the interruption."""
    import asyncio  # slow to load
    from concurrent.futures import Future

    handle, context, done = stop or StopHandle(), contextvars.copy_context(), Future[None]()

    def call() -> T:
        try:
            return context.run(work, handle)
        finally:
            done.set_result(None)

    # A thread of its own: the loop's pool is small, and a run can hold one for an hour.
    ended, worker = asyncio.wrap_future(done), Worker(call)
    try:
        has_ended = False
        while not has_ended:
            await asyncio.wait([ended], timeout=STEP_SECONDS if meanwhile else None)
            has_ended = ended.done()
            if meanwhile:
                await meanwhile()
    except (Exception, asyncio.CancelledError) as error:
        handle.request(_stopped_by(type(error)))
        await asyncio.wait([ended])
        raise
    return worker.result()


def _stopped_by(error: type[BaseException]) -> Verdict:
    names = {"KeyboardInterrupt": "SIGINT", "CancelledError": "cancellation"}
    return stopped(
        signal.SIGINT,
        names.get(error.__name__, error.__name__),
        by_owner=error is KeyboardInterrupt and RUN_ID not in os.environ,
    )


def _enclosing_block() -> str | None:
    """Blocks in sibling tasks or threads are separate trees. No thread is a sibling of the main
    one, so its blocks enclose theirs."""
    if (own := current_tree.get()) or threading.current_thread() is threading.main_thread():
        return own
    around = list(_of_main_thread.values())
    return innermost(around).id if around else None


class Tree:
    """Every run that this process or its subprocesses start inside the block belongs to it."""

    #: Set when the block has ended.
    result: Result
    run_id: str

    def __init__(
        self, request: Request, meanwhile: Callable[[], None] | None = None, *, check: bool
    ) -> None:
        self._request, self._meanwhile, self._check = request, meanwhile, check
        self._open, self._leaving = threading.Event(), threading.Event()
        self._stop = StopHandle()
        self._ending = OK

    def __enter__(self) -> Self:
        self._start()
        try:
            _wait(self._open)
        except BaseException as error:
            self._leave(error)
            self._wait_for_end()
            raise
        return self._entered()

    async def __aenter__(self) -> Self:
        self._start()
        try:
            await in_a_thread(lambda _: self._open.wait(), self._stop)
        except BaseException as error:
            self._leave(error)
            await in_a_thread(lambda _: self._wait_for_end())
            raise
        return self._entered()

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if os.getpid() != self._group.supervisor_pid:
            return  # A fork leaves the block, which stays its parent's.
        self._exited(error)
        self._wait_for_end()
        if self._check and error is None:
            self.result.raise_for_status()

    async def __aexit__(
        self, _: object, error: BaseException | None, __: TracebackType | None
    ) -> None:
        self._exited(error)
        await in_a_thread(lambda _: self._wait_for_end(), self._stop)
        if self._check and error is None:
            self.result.raise_for_status()

    def resolve(self, result: Result, why: str) -> None:
        """Turn a failure that your code has handled into a notice.

        Raises `Refusal` in code that a model runs.
        """
        checked("result", result, Result)
        checked("why", why, str)
        (mask := Mask()).add_variables(os.environ)
        with Ledger() as ledger:
            resolve_as_owner(ledger, self.run_id, result.run_id, why, mask)

    def _start(self) -> None:
        request = self._request._replace(
            parent=_enclosing_block(), opens_tree=True, body=self._hold_open
        )

        def run() -> Result:
            try:
                return uninterrupted(partial(supervise, request), self._meanwhile, self._stop)
            finally:
                self._open.set()

        self._worker = Worker(run)

    def _hold_open(self, group: Run, _: StopHandle) -> Verdict:
        from nestguard.supervisor.process.tree import own_start_time  # psutil is slow to load

        with Ledger() as ledger:
            runs.update(ledger, group, pid=os.getpid(), pid_started=own_start_time())
        self._group, self.run_id = group, group.id
        self._open.set()
        # Also after a timeout or a stop: while the group lives, later calls are refused, and do
        # not become new roots.
        self._leaving.wait()
        return self._ending

    def _entered(self) -> Self:
        if not hasattr(self, "run_id"):
            self._wait_for_end()
            self.result.raise_for_status()
        self._token = current_tree.set(self.run_id)
        if threading.current_thread() is threading.main_thread():
            _of_main_thread[self.run_id] = self._group
        return self

    def _exited(self, error: BaseException | None) -> None:
        current_tree.reset(self._token)
        _of_main_thread.pop(self.run_id, None)
        self._leave(error)

    def _leave(self, error: BaseException | None) -> None:
        if isinstance(error, Exception) or (isinstance(error, SystemExit) and error.code):
            reason = f"the script raised {type(error).__name__}: {error}"
            self._ending = failed(Cause.COMMAND, reason)
        elif error is not None and not isinstance(error, SystemExit):
            self._ending = _stopped_by(type(error))
            self._stop.request(self._ending)
        self._leaving.set()

    def _wait_for_end(self) -> None:
        self.result = self._worker.result()
