"""Ending runs from outside their supervisors: those that have died, and `nestguard stop`."""

import contextlib
import functools
import os
import select
import signal
import time
from collections.abc import Callable, Sequence

from nestguard.claude import protocol
from nestguard.claude.protocol import Event
from nestguard.claude.token_refresh import TokenRefresh
from nestguard.claude.transcript import Transcript
from nestguard.ledger import events, lifecycle, reservations, runs, spend
from nestguard.ledger.database import Ledger, LedgerBusy
from nestguard.policy.outcomes import Cause, Verdict, partial, signalled, stopped
from nestguard.policy.runs import Kind, Run, State
from nestguard.policy.usage import Meter, Usage
from nestguard.supervisor.finalize import finalize
from nestguard.supervisor.git import settling
from nestguard.supervisor.process.spawn import read_chunk
from nestguard.supervisor.process.watchdog import take_lock

# From a stop, until descendants should have read their cost; until the run should have read its
# own; until its process is killed; and until descendants should have recorded their end.
DESCENDANTS_SECONDS = 0.7
READING_SECONDS = 1.0
GRACE_SECONDS = 1.0
FINALIZE_SECONDS = 1.7

ORPHANED = partial(Cause.ORPHANED, "still running when its parent ended, so it was stopped")
KILLED = signalled(signal.SIGKILL, "its supervisor was killed, or the machine went down")
STOPPED = stopped(signal.SIGTERM, "`nestguard stop`")
# The event of a run that was stopping already, for a usage limit, and must not go on after it.
STOP_ASKED = "stop_asked"


def wait_until(condition: Callable[[], object], deadline: float) -> None:
    """`deadline` is on the monotonic clock."""
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)


def kill_time(stopped_at: float) -> float:
    """A process that is signalled late still gets a moment."""
    return max(stopped_at + GRACE_SECONDS, time.monotonic() + 0.3)


def stop_runs(ledger: Ledger, tops: Sequence[Run], *, by_owner: bool = False) -> None:
    """Return when these branches have ended. Their supervisors read the request in the ledger,
    so none is signalled: one may be a thread of somebody's program."""
    began, verdict = time.monotonic(), STOPPED._replace(by_owner=by_owner)

    def still_live() -> list[Run]:
        with contextlib.suppress(LedgerBusy):
            recover_dead(ledger)
        return [run for run in runs.live(ledger) if any(run.within(top.id) for top in tops)]

    with ledger.giving_up(lambda _: time.monotonic() > began + lifecycle.STOP_WAIT_SECONDS):
        for run in tops:
            lifecycle.request_stop(ledger, run.id, verdict)
            with contextlib.suppress(LedgerBusy):
                reason = lifecycle.stop_reason(ledger, run.id)
                if reason and reason.cause is Cause.USAGE_LIMIT:
                    events.add(ledger, run.id, STOP_ASKED, by_owner=by_owner)
        TokenRefresh(os.environ).wait()  # Their supervisors wait for it too.
        wait_until(lambda: not still_live(), time.monotonic() + FINALIZE_SECONDS + 0.5)
        # What is left has a supervisor that is frozen, or cannot write the ledger.
        for run in reversed(still_live()):
            with contextlib.suppress(LedgerBusy):
                recover(ledger, run.id, verdict, gently=False)


def recover_dead(ledger: Ledger, below: str | None = None) -> None:
    """Finalize the runs, all or those `below` one, that nobody supervises any more."""
    suspects = (
        [run.id for run in runs.live_below(ledger, below)] if below else runs.live_ids(ledger)
    )
    for run_id in reversed(suspects):
        with ledger.reporting_errors():
            lock = take_lock(ledger.home, run_id)
        if lock is not None:
            with lock:
                recover(ledger, run_id, KILLED)


def await_descendants(ledger: Ledger, run_id: str, deadline: float) -> None:
    def all_have_ended() -> bool:
        recover_dead(ledger, run_id)
        return not runs.has_live_below(ledger, run_id)

    wait_until(all_have_ended, deadline)


def recover_descendants(ledger: Ledger, run_id: str) -> None:
    """For those whose supervisors did not make it in time."""
    for run in reversed(runs.live_below(ledger, run_id)):
        recover(ledger, run.id, run.stop or KILLED, gently=False)


def recover(
    ledger: Ledger, run_id: str, verdict: Verdict, *, socket: int | None = None, gently: bool = True
) -> None:
    """Stop and finalize a run in its supervisor's stead. `socket` is its stream from `claude`."""
    from nestguard.supervisor.process.tree import ProcessTree  # psutil is slow to load

    run = runs.find(ledger, run_id)
    if run is None or run.state is State.ENDED:
        return
    verdict = lifecycle.unrecorded_stop(ledger, run.id) or verdict
    began, tree = time.monotonic(), ProcessTree(run.id, ledger.home, run.created)
    pid = tree.add_recorded(run)
    tree.refresh()
    last_words = _LastWords(socket, Transcript(_meter(ledger, run)))
    try:
        lifecycle.request_stop(ledger, run.id, verdict)
        if pid and gently:
            began += TokenRefresh(os.environ).wait()
            if socket is not None:
                below = functools.partial(reservations.any_below, ledger, run.id)
                wait_until(lambda: not below(), began + DESCENDANTS_SECONDS)
                last_words.interrupt(began + READING_SECONDS)
            tree.kill(pid, signal.SIGINT if run.kind is Kind.CLAUDE else signal.SIGTERM)
            last_words.read_until(lambda: not tree.is_alive(pid), kill_time(began))
            tree.kill(pid)
        await_descendants(ledger, run.id, began + FINALIZE_SECONDS if gently else began)
    finally:
        tree.sweep()
    recover_descendants(ledger, run.id)
    settling.settle(ledger, run.id)
    transcript = last_words.transcript
    was_read = last_words.has_cost and transcript.meter.spent >= run.spent
    with ledger.write():
        if was_read:
            spend.book(ledger, run, transcript.meter.own)
            if transcript.cost_may_be_short or reservations.in_flight(ledger, run.id):
                runs.update(ledger, run, exact=False)
            reservations.release(ledger, run.id)
    # The billing route is recorded just before the prompt is sent.
    could_spend = run.billing and not events.of_run(ledger, run.id, "cost_final")
    finalize(ledger, run, verdict, exact=was_read or not could_spend)


def _meter(ledger: Ledger, run: Run) -> Meter:
    resumed = events.of_run(ledger, run.id, "resumed")
    baseline = resumed[-1].data["baseline"] if resumed else {}
    return Meter({model: Usage(**usage) for model, usage in baseline.items()})


class _LastWords:
    """What a dead supervisor's `claude` still says on its socket, if we have that."""

    def __init__(self, socket: int | None, transcript: Transcript) -> None:
        self.transcript, self.has_cost = transcript, False
        self._socket, self._lines, self._poll = socket, protocol.LineBuffer(), select.poll()
        if socket is not None:
            self._poll.register(socket, select.POLLIN)

    def interrupt(self, deadline: float) -> None:
        """Only then does `claude` count the input of its requests in flight."""
        self._ask("interrupt")
        self.read_until(lambda: self.has_cost, deadline)

    def _ask(self, subtype: str, **fields: object) -> None:
        assert self._socket is not None
        with contextlib.suppress(OSError):
            # The supervisor may have died in mid-line.
            os.write(
                self._socket, b"\n" + protocol.encode(protocol.request(subtype, subtype, **fields))
            )

    def read_until(self, condition: Callable[[], object], deadline: float) -> None:
        while time.monotonic() < deadline:
            is_last_look = condition()
            for socket, _ in (ready := self._poll.poll(0 if is_last_look else 10)):
                chunk = read_chunk(socket)
                for event in filter(None, map(protocol.decode, self._lines.feed(chunk))):
                    self._take(event)
                if not chunk:
                    self._poll.unregister(socket)
            if is_last_look and not ready:
                return

    def _take(self, event: Event) -> None:
        reply = event.get("response") if event["type"] == "control_response" else None
        if not isinstance(reply, dict):
            self.transcript.feed(event)
        elif reply.get("request_id") == "interrupt":
            self._ask("get_usage", skip_behaviors=True)
        elif reply.get("request_id") == "get_usage":
            self.has_cost = self.transcript.read_usage(reply.get("response"))
