"""The folder in which a run's processes leave what they cannot write anywhere else.

It is all of the state folder that Claude Code's sandbox lets them write. It holds their STATUS,
a file for each nested call that could not use the ledger, and the prompt of a run that has queued.
"""

import contextlib
import json
import os
import re
from typing import NamedTuple

from nestguard.config import paths
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import Cause, Refusal, UsageError, Verdict, one_line
from nestguard.policy.runs import RUN_ID, UNNAMED, Kind, Run
from nestguard.supervisor import parent, status

_MAX_CALL_BYTES = 2**16
_NO_REASON = "it could not use the ledger, nor write down why; free some disk space"


def folder(home: str, run_id: str) -> str:
    return os.path.join(paths.run_folder(home, run_id), "inbox")


def status_file(inbox: str) -> str:
    return os.path.join(inbox, "STATUS")


def of_caller(named: str | None = None) -> str | None:
    """The inbox of the live run that this call belongs to, whatever state the ledger is in."""
    from nestguard.supervisor.process.tree import own_marker  # psutil is slow to load

    run = None
    with contextlib.suppress(Refusal), Ledger(None, lambda _: True) as ledger:
        run = parent.enclosing_run(ledger, named, beside_trees=True)
    candidates = (named, run and run.id, os.environ.get(RUN_ID), own_marker())
    inboxes = (folder(paths.state_home(), run_id) for run_id in candidates if run_id)
    return next(filter(os.path.isdir, inboxes), None)


def report_status(text: str) -> None:
    """Write the STATUS of the run that this call belongs to."""
    try:
        with Ledger() as ledger:
            run = parent.enclosing_run(ledger)
        if run is None:
            raise UsageError(
                "`nestguard status` reports from inside a run; to look, use `nestguard tree`"
            )
        try:
            status.write(run.status_file, text)
        except OSError as error:
            raise UsageError(f"cannot write {run.status_file}: {error.strerror}") from None
    except parent.AmbiguousParent:
        raise
    except Refusal:
        inbox = of_caller()
        if not (inbox and leave_status(inbox, text)):
            raise


def leave_status(inbox: str, text: str) -> bool:
    return _leave(status_file(inbox), f"{text}\n")


def leave_queued_work(inbox: str, text: str) -> None:
    """For `tree`. The log gets a prompt only once all the secrets that could be in it are known."""
    _leave(os.path.join(inbox, "queued"), text)


def queued_work(home: str, run_id: str, limit: int) -> str:
    with contextlib.suppress(OSError):
        return _read(os.path.join(folder(home, run_id), "queued"), limit).decode(errors="ignore")
    return ""


def leave_refusal(inbox: str, run: Run, verdict: Verdict) -> None:
    call = {
        "kind": run.kind,
        "label": run.label,
        "task": run.task,
        "is_named": run.work.is_named,
        "asked": run.work.asked,
        "reason": verdict.reason,
    }
    _leave(os.path.join(inbox, run.id), json.dumps(call))


def _leave(path: str, text: str) -> bool:
    try:
        paths.write_atomically(path, text.encode(errors="replace"))
    except OSError:
        # An empty file fits on a full disk, and reads as a failure.
        with contextlib.suppress(OSError):
            os.close(paths.private(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC))
        return False
    return True


def _read(path: str, limit: int) -> bytes:
    # A link could lead to a file that the sandbox hides, and a FIFO would block.
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
        return file.read(limit) or b""


class LeftStatus(NamedTuple):
    written_ns: int
    inode: int
    # Empty if it cannot be read.
    claim: bytes

    def copy_to(self, path: str) -> None:
        """Unless a later report is there."""
        with contextlib.suppress(FileNotFoundError):
            if os.stat(path).st_mtime_ns > self.written_ns:
                return
        paths.write_atomically(path, self.claim)
        os.utime(path, ns=(self.written_ns, self.written_ns))


def left_status(inbox: str) -> LeftStatus | None:
    try:
        found = os.lstat(path := status_file(inbox))
    except OSError:
        return None
    claim = b""
    with contextlib.suppress(OSError):
        claim = _read(path, status.MAX_CLAIM_BYTES)
    return LeftStatus(found.st_mtime_ns, found.st_ino, claim)


def refused_ids(inbox: str) -> list[str]:
    return [name for name in os.listdir(inbox) if re.fullmatch("[0-9a-f]{12}", name)]


class RefusedCall:
    """What a nested call has left. Any process of the run may have written it."""

    def __init__(self, inbox: str, run_id: str) -> None:
        try:
            call = dict(json.loads(_read(os.path.join(inbox, run_id), _MAX_CALL_BYTES)))
        except (OSError, TypeError, ValueError):
            call = {}
        texts = {name: one_line(text) for name, text in call.items() if isinstance(text, str)}
        self.kind = next((kind for kind in Kind if kind == texts.get("kind")), Kind.CLAUDE)
        self.label = texts.get("label") or UNNAMED
        self.task = texts.get("task") or run_id
        self.is_named = call.get("is_named") is True
        self.asked = texts.get("asked", "")
        self.verdict = Refusal(Cause.LEDGER, texts.get("reason") or _NO_REASON).verdict


def remove(inbox: str) -> None:
    """So that a call that comes too late is told so."""
    with contextlib.suppress(OSError):
        for name in os.listdir(inbox):
            os.unlink(os.path.join(inbox, name))
        os.rmdir(inbox)
