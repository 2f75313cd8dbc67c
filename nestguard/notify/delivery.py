"""Sending a message through Apprise or a command. No fault that is returned repeats an address."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from nestguard.notify.message import Message
from nestguard.notify.targets import Targets

if TYPE_CHECKING:
    from apprise import Apprise

# For all targets together, and less than the time that a unit allows between SIGTERM and SIGKILL.
DELIVERY_SECONDS = 20
UNKNOWN_URL = (
    "Apprise does not understand this address; write it like slack://TokenA/TokenB/TokenC or, "
    "for a plain webhook, with jsons:// in place of https:// and json:// in place of http://"
)
_SILENT = f"no answer in {DELIVERY_SECONDS}s"


def url_name(index: int) -> str:
    return f"address {index + 1} of notify.urls"


def sender_for(url: str) -> Apprise | None:
    from apprise import Apprise, AppriseAsset

    sender = Apprise(asset=AppriseAsset(app_id="nestguard", async_mode=False))
    return sender if sender.add(url) else None


def deliver(
    targets: Targets, message: Message, ok: bool, variables: Mapping[str, str]
) -> dict[str, str | None]:
    """Each target's name, with its fault if it has one. A slow target holds up no other."""
    faults: dict[str, str | None] = {}

    def post(name: str, sender: Apprise) -> None:
        faults[name] = _post(sender, message, ok)

    threads = []
    for index, url in enumerate(targets.urls):
        name, sender = url_name(index), sender_for(url)
        faults[name] = UNKNOWN_URL if sender is None else _SILENT
        if sender is not None:
            threads.append(threading.Thread(target=post, args=(name, sender), daemon=True))
    deadline = time.monotonic() + DELIVERY_SECONDS
    for thread in threads:
        thread.start()
    if targets.command:
        faults["notify.command"] = _pipe(targets, message, variables)
    for thread in threads:
        thread.join(deadline - time.monotonic())
    return dict(faults)


def _post(sender: Apprise, message: Message, ok: bool) -> str | None:
    from apprise import NotifyFormat, NotifyType

    # Some services reject a long message, and the verdict with it.
    room = min(service.body_maxlen for service in sender) - len(message.title)
    sent = sender.notify(
        message.body_within(max(room, 100)),
        message.title,
        NotifyType.SUCCESS if ok else NotifyType.FAILURE,
        body_format=NotifyFormat.TEXT,
    )
    return None if sent else "the service could not be reached, or refused the message"


def _pipe(targets: Targets, message: Message, variables: Mapping[str, str]) -> str | None:
    try:
        process = subprocess.Popen(
            targets.command,
            cwd=targets.folder,
            env={**os.environ, **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    except OSError as error:
        return f"cannot start it: {error.strerror}"
    with process:
        try:
            process.communicate(f"{message.body}\n".encode(errors="replace"), DELIVERY_SECONDS)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            return _SILENT
    return f"exit {process.returncode}" if process.returncode else None
