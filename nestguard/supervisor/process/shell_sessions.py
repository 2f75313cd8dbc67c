"""The session of each Bash call, for systems on which no marker can be read from its processes.

A call's shell leads a session, which `nohup ./loop.sh &` keeps after the shell has gone. The shell
leaves an empty file named after its pid. That number can be reused once the session is empty, so
the file's time says when the session was last known to be the run's.
"""

import contextlib
import os
import time
from collections.abc import Collection

from nestguard.config import paths, platform

VARIABLE = "NESTGUARD_SESSIONS"
RECORDING = f'[ -z "${{{VARIABLE}:-}}" ] || {{ true >> "${VARIABLE}/$$"; }} 2>/dev/null || true'
# For so long after its file's time, a session's number is taken not to have been reused.
TRUSTED_SECONDS = 5.0
_RENEW_SECONDS = 1.0


def folder_of(home: str, run_id: str) -> str | None:
    if platform.hides_variables():
        return os.path.join(paths.run_folder(home, run_id), "sessions")
    return None


def variables(home: str, run_id: str) -> dict[str, str]:
    if folder := folder_of(home, run_id):
        return {VARIABLE: paths.without_spaces(paths.make_private_folder(folder))}
    return {}


def read(folder: str) -> dict[int, float]:
    """Each recorded session, with its file's time."""
    found = {}
    with contextlib.suppress(OSError):
        for name in filter(str.isdecimal, os.listdir(folder)):
            with contextlib.suppress(FileNotFoundError):
                found[int(name)] = os.stat(os.path.join(folder, name)).st_mtime
    return found


def renew(folder: str, recorded: dict[int, float], live: Collection[int]) -> None:
    """Keep the files of the sessions that still have members fresh, and drop the others."""
    for session, known_at in recorded.items():
        age, path = time.time() - known_at, os.path.join(folder, str(session))
        with contextlib.suppress(OSError):
            if session in live and age > _RENEW_SECONDS:
                os.utime(path)
            elif age > TRUSTED_SECONDS:
                os.unlink(path)
