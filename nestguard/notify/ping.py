"""`ping_url`, a dead man's switch: URL/start, and then URL or URL/EXITCODE.

A ping is never kept for later, since a late one would say that a dead job is alive.
"""

import fcntl
import os
import threading
from collections.abc import Sequence
from urllib.parse import urlsplit

from nestguard.config import paths
from nestguard.notify import network
from nestguard.notify.targets import NO_ANSWER, Targets
from nestguard.policy.runs import Run

NAME = "notify.ping_url"
SECONDS = 5
RETRY_PAUSES = (1, 2)


def address(url: str, event: str, run_id: str) -> str:
    """`rid` pairs a start with its end. It has to be a UUID."""
    parts = urlsplit(url)
    path = f"{parts.path.rstrip('/')}/{event}".rstrip("/")
    rid = f"rid={run_id[:8]}-{run_id[8:]}-4000-8000-000000000000"
    return parts._replace(path=path, query="&".join(filter(None, [parts.query, rid]))).geturl()


def _lock_file(home: str, run: Run) -> str:
    """It exists for a run that sent a start, and is locked while that is on its way."""
    return os.path.join(paths.run_folder(home, run.id), "ping")


def start(home: str, root: Run, targets: Targets) -> None:
    """Returns at once. The sender shares the lock, which so outlasts a `kill -9` of ours."""
    url = address(targets.ping_url, "start", root.id)
    lock = paths.private(_lock_file(home, root), os.O_WRONLY | os.O_CREAT)
    fcntl.flock(lock, fcntl.LOCK_EX)

    def send() -> None:
        request = {"url": url, "after": None, "pauses": (), "seconds": SECONDS}
        network.call_sender("ping_sender", request, network.variables(targets.env), [lock])
        fcntl.flock(lock, fcntl.LOCK_UN)  # A fork of this process may have it open.
        os.close(lock)

    threading.Thread(target=send, daemon=True).start()


def end(home: str, chain: Sequence[Run], code: int, targets: Targets) -> str:
    """Returns its error, if any. `chain` is the root, and then the runs that it continues."""
    started = next((run for run in chain if os.path.exists(_lock_file(home, run))), chain[0])
    request = {
        "url": address(targets.ping_url, str(code) if code else "", started.id),
        "after": _lock_file(home, started),
        "pauses": RETRY_PAUSES,
        # It may have to wait for the start first.
        "seconds": 2 * SECONDS,
    }
    error: str | None = network.call_sender("ping_sender", request, network.variables(targets.env))
    return NO_ANSWER if error is None else error
