"""Requesting a `ping_url`. As a program, it is a sender (see `network.py`)."""

import contextlib
import fcntl
import json
import sys
import threading
import time
from collections.abc import Sequence

import requests

from nestguard.notify import network
from nestguard.notify.ping import SECONDS
from nestguard.notify.targets import NO_ANSWER


def _request(url: str) -> str:
    """Its error, if any, in words that do not repeat the address."""
    try:
        response = requests.get(url, timeout=SECONDS)
    except requests.Timeout:
        return NO_ANSWER
    except (OSError, ValueError) as error:
        return f"the server could not be reached ({type(error).__name__})"
    if response.content == b"OK (not found)":  # healthchecks.io says so with HTTP 200.
        return "the server does not know this address"
    return "" if response.ok else f"the server answered HTTP {response.status_code}"


def send(url: str, after: str | None, pauses: Sequence[float], seconds: float) -> str:
    """It waits for the lock on the file `after`, and tries again after each of the `pauses`."""
    errors = [NO_ANSWER]

    def keep_trying() -> None:
        if after:
            with contextlib.suppress(OSError), open(after, "rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
        for pause in (0, *pauses):
            time.sleep(pause)
            errors.append(_request(url))
            if not errors[-1]:
                return

    (thread := threading.Thread(target=keep_trying, daemon=True)).start()
    thread.join(seconds)
    return errors[-1]


if __name__ == "__main__":
    network.answer(send(**json.load(sys.stdin)))
