"""`--protect`: files that must be the same after a run as before it."""

from __future__ import annotations

import glob
import hashlib
import os
from collections.abc import Iterator, Sequence

from nestguard.policy.outcomes import OK, Cause, Verdict, failed

MAX_NAMED = 8
# Running tests writes these beside them.
_BY_PRODUCTS = {"__pycache__", ".pytest_cache", ".DS_Store"}


def _files(pattern: str) -> Iterator[str]:
    # `**` would follow links, maybe in circles; a folder's content comes from the walk.
    for match in glob.iglob(pattern.removesuffix("/**"), recursive=True, include_hidden=True):
        if not os.path.isdir(match):
            yield match
        for folder, _, names in os.walk(match):
            yield from (os.path.join(folder, name) for name in names)


def _fingerprint(path: str) -> str:
    if not os.path.isfile(path):
        return "no regular file"
    try:
        with open(path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            return f"{digest} {os.fstat(file.fileno()).st_mode:o}"
    except OSError as error:
        return str(error.strerror)


def snapshot(patterns: Sequence[str]) -> dict[str, str]:
    paths = {path for pattern in patterns for path in _files(pattern)}
    return {path: _fingerprint(path) for path in paths if _BY_PRODUCTS.isdisjoint(path.split("/"))}


def judge(patterns: Sequence[str], before: dict[str, str], cwd: str) -> Verdict:
    changed = sorted({path for path, _ in before.items() ^ snapshot(patterns).items()})
    if not changed:
        return OK
    names = ", ".join(path.removeprefix(f"{cwd}/") for path in changed[:MAX_NAMED])
    more = f" and {len(changed) - MAX_NAMED} more" if len(changed) > MAX_NAMED else ""
    return failed(Cause.PROTECT, f"protected files were changed: {names}{more}")
