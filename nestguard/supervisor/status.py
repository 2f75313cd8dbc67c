"""The STATUS file: a run's own claim while it lives, and its final verdict afterwards."""

import contextlib
import os
import re
import stat
from collections.abc import Callable

from nestguard.config import paths
from nestguard.config.text import check_name, codec
from nestguard.policy.outcomes import OK, Cause, Outcome, UsageError, Verdict, failed, parse_status

MAX_BYTES = 8192
# Enough to reach the last line of a file that was appended to.
MAX_CLAIM_BYTES = 2**20
# Stricter than a claim: "OK, so here is the plan" and "Failed ideas" are how documents start.
_STATUS_LINE = r"(?i:ok|partial|failed)\s*(\.?$|[:：]|-\s)|(OK|PARTIAL|FAILED)\s"


def _head(path: str) -> bytes:
    # Non-blocking, in case the run has put a FIFO there.
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        return file.read(MAX_CLAIM_BYTES) or b""


def _text(path: str) -> str:
    data = _head(path)
    return data.decode(codec(data), errors="replace")


def claim(path: str, required: bool, mask: Callable[[str], str]) -> Verdict:
    try:
        text = _text(path)
    except FileNotFoundError:
        missing = "no STATUS was reported (`nestguard status ok`), and one is required"
        return failed(Cause.STATUS, missing) if required else OK
    except OSError as error:
        return failed(Cause.STATUS, f"its STATUS cannot be read: {error.strerror}")
    if "\0" in text:
        return failed(Cause.STATUS, "its STATUS holds NUL bytes, as UTF-16 does; write UTF-8")
    return parse_status(mask(text))


def check_replaceable(path: str) -> None:
    """A mistyped `--status-file` must not cost anyone a document."""
    check_name(path)
    try:
        if not _is_status_file(path):
            raise UsageError(
                f"{path} is not a STATUS file and would be replaced; name another, or remove it"
            )
    except FileNotFoundError:
        pass
    except OSError as error:
        raise UsageError(f"cannot use the status file {path}: {error.strerror}") from None


def _is_status_file(path: str) -> bool:
    found = os.stat(path)
    if not stat.S_ISREG(found.st_mode) or found.st_size > MAX_BYTES:
        return False
    lines = [line.strip() for line in _text(path).splitlines() if line.strip()]
    if re.fullmatch(r"(?i)(.*[._-])?status", os.path.basename(path)):
        # Under such a name, a reason can be in any form and go on for lines.
        return not lines or bool(re.match(r"(?i)(ok|partial|failed)\b", lines[0]))
    return all(re.match(_STATUS_LINE, line) for line in lines)


def keep_copy(path: str, folder: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        content = _head(path)
        paths.write_atomically(
            os.path.join(paths.make_private_folder(folder), "STATUS.before"), content
        )


def keep_document(path: str, folder: str) -> None:
    """For a document that was saved at the path while the run worked."""
    with contextlib.suppress(OSError):
        if os.path.isfile(path) and not _is_status_file(path):
            copy = os.path.join(paths.make_private_folder(folder), "STATUS.written")
            with open(path, "rb") as file:
                paths.write_atomically(copy, file.read())


def clear(path: str, keep_in: str) -> None:
    """Set an earlier run's file aside, since it never counts."""
    if os.path.dirname(path) == keep_in:
        return  # The run's own folder is new.
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        keep_copy(path, keep_in)
        write(path, "")
        os.unlink(path)
    except OSError as error:
        raise UsageError(f"cannot write the status file {path}: {error.strerror}") from None


def write(path: str, text: str) -> None:
    paths.write_atomically(path, f"{text}\n".encode(errors="replace"), 0o600)


def write_final(path: str, verdict: Verdict) -> None:
    word = Outcome.FAILED if verdict.outcome is Outcome.REFUSED else verdict.outcome
    if path:
        try:
            write(path, word.upper())
        except OSError:
            # No word at all is better than the run's own "OK".
            with contextlib.suppress(OSError):
                os.unlink(path)
