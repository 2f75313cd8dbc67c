"""Copies of a task's folder, without what a run must not see."""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator

from nestguard.compare.store import TREES_FILE
from nestguard.policy.outcomes import UsageError
from nestguard.policy.runs import BY_PRODUCTS

MAX_FILES = 100_000
MAX_BYTES = 2 * 10**9
# These change when a folder is only looked at.
_VOLATILE = {".git", *BY_PRODUCTS}


def _left_out(path: str, hidden: Collection[str]) -> bool:
    if path in hidden or os.path.exists(os.path.join(path, TREES_FILE)):
        return True
    # Sockets, pipes and locked files cannot be copied.
    copyable = (os.path.isfile(path) or os.path.isdir(path)) and os.access(path, os.R_OK)
    return not (copyable or os.path.islink(path))


def _files(folder: str, hidden: Collection[str]) -> Iterator[os.DirEntry[str]]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if not _left_out(entry.path, hidden):
            is_folder = entry.is_dir(follow_symlinks=False)
            yield from _files(entry.path, hidden) if is_folder else [entry]


def fingerprint(folder: str, hidden: Collection[str]) -> str:
    """Of what a copy would hold. Refuses a folder that is too large to copy for every trial."""
    files, size = [], 0
    for entry in _files(folder, hidden):
        files.append(entry)
        size += entry.stat(follow_symlinks=False).st_size
        if len(files) > MAX_FILES or size > MAX_BYTES:
            raise UsageError(
                f"{folder} holds over {MAX_FILES:,} files or {MAX_BYTES // 10**9} GB, and every "
                "trial gets a copy; give the task a smaller folder"
            )
    digest = hashlib.sha256()
    for entry in files:
        name = entry.path.removeprefix(folder)
        if _VOLATILE.isdisjoint(name.split("/")):
            digest.update(os.fsencode(name))
            if entry.is_symlink():
                digest.update(os.fsencode(os.readlink(entry)))
            else:
                with open(entry, "rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def copy(source: str, target: str, hidden: Collection[str] = ()) -> None:
    def ignore(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if _left_out(os.path.join(folder, name), hidden)]

    shutil.copytree(source, target, symlinks=True, ignore=ignore, dirs_exist_ok=True)


@contextlib.contextmanager
def fresh(source: str | None, hidden: Collection[str] = ()) -> Iterator[str]:
    """A temporary copy of `source`, or an empty folder, away from the suite and its answers."""
    with tempfile.TemporaryDirectory(prefix="nestguard-", ignore_cleanup_errors=True) as private:
        folder = os.path.join(os.path.realpath(private), "work")
        os.mkdir(folder)
        if source:
            copy(source, folder, hidden)
        yield folder
