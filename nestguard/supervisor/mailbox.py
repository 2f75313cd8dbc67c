"""`nestguard tell`: the sender's side, and the side of the run's supervisor.

Events say who sent each message, and what became of it. Its text waits in a private file, outside
the inbox that a sandbox may write, until the supervisor has logged it with the secrets masked.
"""

import contextlib
import math
import os
import time
from collections.abc import Iterator

from nestguard.claude import sandbox
from nestguard.claude.messages import MAX_UNITS, Message
from nestguard.config import paths
from nestguard.ledger import events, reservations, runs
from nestguard.ledger.database import Ledger, LedgerError
from nestguard.policy.outcomes import Cause, Refusal, UsageError
from nestguard.policy.runs import Run, State
from nestguard.supervisor import inbox
from nestguard.supervisor.log import RunLog

MAX_MESSAGE_CHARS = 4_000
SENT, DELIVERED, DROPPED = "message_sent", "message_delivered", "message_dropped"
# For a running supervisor to take a message.
TAKE_SECONDS = 10
POLL_SECONDS = 0.02


def _folder(ledger: Ledger, run: Run) -> str:
    return os.path.join(paths.run_folder(ledger.home, run.id), "messages")


def _file(ledger: Ledger, run: Run, number: int) -> str:
    return os.path.join(_folder(ledger, run), str(number))


def _record(ledger: Ledger, run: Run, sender: str, text: str) -> Message:
    with ledger.write():
        message = Message(len(events.of_run(ledger, run.id, SENT)) + 1, sender, text)
        events.add(ledger, run.id, SENT, number=message.number, sender=sender)
    return message


def _pending(ledger: Ledger, run: Run) -> dict[int, str]:
    """By number, the senders of those that were neither delivered nor dropped."""
    senders = {}
    for event in events.of_run(ledger, run.id, SENT, DELIVERED, DROPPED):
        if event.kind == SENT:
            senders[event.data["number"]] = event.data["sender"]
        else:
            senders.pop(event.data["number"], None)
    return senders


def drop_pending(ledger: Ledger, run: Run, why: str) -> None:
    with ledger.write():
        for number, sender in _pending(ledger, run).items():
            events.add(ledger, run.id, DROPPED, number=number, why=why)
            text = f"{run.key}: message {number} from {sender} was not delivered: {why}"
            events.add(ledger, run.id, "notice", text=text)
        inbox.remove(_folder(ledger, run))


def _why_closed(ledger: Ledger, run: Run) -> str | None:
    if run.state is State.ENDED:
        return "it has ended"
    if run.state is State.STOPPING:
        return "it is stopping"
    if run.billing and not reservations.may_spend(ledger, run.id):
        return "its model has finished"
    return None


def _not_delivered(run: Run, why: str) -> UsageError:
    return UsageError(f"the message was not delivered to {run.key} ({run.id}): {why}")


@contextlib.contextmanager
def explaining_sandbox() -> Iterator[None]:
    """For a sender. The ledger's own advice is about starting runs."""
    try:
        yield
    except LedgerError as error:
        if sandbox.HINT not in error.verdict.reason or inbox.of_caller() is None:
            raise
        raise Refusal(
            Cause.LEDGER,
            "the message was not sent: the ledger cannot be used from here, and `tell` never "
            "works inside Claude Code's sandbox; put what a child must know in its prompt",
        ) from error


def send_message(ledger: Ledger, run: Run, text: str, caller: Run | None, *, waits: bool) -> bool:
    """Returns whether it has been delivered by now. If it never can be, raises a UsageError."""
    sender = f"{caller.key} ({caller.id}), a run above this one" if caller else "the owner"
    if not text.strip():
        raise UsageError("the message is empty; give its text after RUN")
    if len(text) > MAX_MESSAGE_CHARS or Message(0, sender, text).units > MAX_UNITS:
        raise UsageError(
            f"the message is too long (at most {MAX_MESSAGE_CHARS:,} characters); "
            "put it in a file, and tell the run to read that"
        )
    with ledger.write(), ledger.reporting_errors():
        if why := _why_closed(ledger, runs.get(ledger, run.id)):
            raise _not_delivered(run, why)
        number = _record(ledger, run, sender, text).number
        paths.make_private_folder(_folder(ledger, run))
        paths.write_atomically(_file(ledger, run, number), text.encode(errors="replace"))
    return _follow(ledger, run, number, waits=waits)


def _follow(ledger: Ledger, run: Run, number: int, *, waits: bool) -> bool:
    """A run that has begun may be just ending, so the sender stays until it takes the message."""
    deadline = time.monotonic() + (math.inf if waits else TAKE_SECONDS)
    while True:
        is_taken = not os.path.exists(_file(ledger, run, number))
        if is_taken and not waits:
            with ledger.write():
                pass  # The supervisor takes it, and may drop it, in one transaction.
        run = runs.get(ledger, run.id)
        why = _why_closed(ledger, run)
        for event in events.of_run(ledger, run.id, DELIVERED, DROPPED):
            if event.data["number"] == number:
                if event.kind == DELIVERED:
                    return True
                why = event.data["why"]
        if why:
            raise _not_delivered(run, why)
        if (not waits and (is_taken or not run.billing)) or time.monotonic() > deadline:
            return False
        time.sleep(POLL_SECONDS)


class Mailbox:
    def __init__(self, ledger: Ledger, run: Run, log: RunLog, of_series: list[Message]) -> None:
        """`of_series` holds what the earlier attempts were told, and gains what this one is."""
        self._ledger, self._run, self._log = ledger, run, log
        self._of_series, self._earlier = of_series, list(of_series)
        self._folder = _folder(ledger, run)

    @property
    def has_any(self) -> bool:
        return bool(self._earlier) or os.path.isdir(self._folder)

    def take(self) -> list[Message]:
        """Each is logged, and given only once."""
        ledger, run, new = self._ledger, self._run, []
        # The lock keeps senders out while the folder goes.
        with ledger.write(), ledger.reporting_errors():
            for number, sender in _pending(ledger, run).items():
                path = _file(ledger, run, number)
                with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                    new.append(Message(number, sender, file.read().decode(errors="replace")))
            inbox.remove(self._folder)
            again = [_record(ledger, run, each.sender, each.text) for each in self._earlier]
        self._earlier = []
        self._of_series += new
        for message in (*again, *new):
            self._log.text("message", f"from {message.sender}: {message.text}")
        return [*again, *new]
