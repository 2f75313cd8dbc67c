"""Sending with the job's own proxy and certificates.

Libraries read those from the process's variables, which are not ours to change in a caller's
program. So each sender is a process.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

_VARIABLE = r"(?i:(https?|all|no|grpc)_proxy)|(REQUESTS|CURL)_CA_BUNDLE|SSL_CERT_(FILE|DIR)|OTEL_.*"
# For a sender to load its libraries. It keeps to its own time limit from then on.
START_SECONDS = 8


def variables(job_env: object) -> dict[str, str]:
    """Ours, under those of the job's that say how to reach the network."""
    table = job_env if isinstance(job_env, dict) else {}
    own = {name: str(value) for name, value in table.items() if re.fullmatch(_VARIABLE, name)}
    # A proxy has two spellings, and our lower-case one would beat the job's upper-case one.
    replaced = {name.lower() for name in own}
    return {name: text for name, text in os.environ.items() if name.lower() not in replaced} | own


def call_sender(
    module: str, request: Mapping[str, Any], env: Mapping[str, str], pass_fds: Sequence[int] = ()
) -> Any:
    """The module's answer, or None if it gives none within the request's `seconds`."""
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", f"nestguard.notify.{module}"],
            input=json.dumps(request).encode(),
            env=env,
            stdout=subprocess.PIPE,
            # A library's error may quote an address or its headers, which are secrets.
            stderr=subprocess.DEVNULL,
            timeout=request["seconds"] + START_SECONDS,
            start_new_session=True,
            pass_fds=pass_fds,
        )
        return json.loads(done.stdout)
    except (subprocess.TimeoutExpired, OSError, ValueError):
        return None


def answer(value: object) -> None:
    """A sender's last act. It does not wait for threads that hang on the network."""
    print(json.dumps(value), flush=True)
    os._exit(0)
