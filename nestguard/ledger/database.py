"""Opening the ledger, and its one locking rule: every write is `BEGIN IMMEDIATE`."""

import contextlib
import errno
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

from nestguard.claude import sandbox
from nestguard.config import paths
from nestguard.policy.outcomes import Cause, Refusal

FORMAT_VERSION = 2
FILE_NAME = "ledger.sqlite3"
BUSY_SECONDS = 30
# Another process may be migrating a large ledger.
MIGRATION_SECONDS = 120

Parameters = Sequence[Any] | Mapping[str, Any]
# Whether to stop waiting for a locked ledger, given the seconds so far.
GiveUp = Callable[[float], bool]

CORRUPT_HINT = "it is corrupt, so restore a backup or move it aside"
_FULL_HINT = "free some disk space"
_SQLITE_HINTS = {
    sqlite3.SQLITE_FULL: _FULL_HINT,
    sqlite3.SQLITE_IOERR: _FULL_HINT,
    sqlite3.SQLITE_CORRUPT: CORRUPT_HINT,
    sqlite3.SQLITE_NOTADB: CORRUPT_HINT,
}
_ACCESS_HINT = f"make it writable or set NESTGUARD_HOME ({sandbox.HINT})"


class LedgerError(Refusal):
    """The ledger cannot be used, so nothing may run."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(Cause.LEDGER, f"the ledger {path} cannot be used: {problem}")


class LedgerBusy(LedgerError):
    """Another connection kept the write lock for longer than we could wait."""

    def __init__(self, path: str) -> None:
        super().__init__(path, "database is locked; another program holds it, so close that one")


class LedgerGone(LedgerError):
    """What is written to it now, other processes will not see."""

    def __init__(self, path: str, part: str) -> None:
        super().__init__(path, f"{part} was deleted or replaced; do that only while no run is live")


def _identity(path: str) -> tuple[int, int] | None:
    try:
        found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return found.st_dev, found.st_ino


def _primary_code(error: Exception) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def _explained(error: Exception) -> str:
    if isinstance(error, OSError):
        if error.errno == errno.EMFILE:
            return f"{error.strerror}; close some, or raise `ulimit -n`"
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        return f"{error.strerror or error}; {_FULL_HINT if is_full else _ACCESS_HINT}"
    return f"{error}; {_SQLITE_HINTS.get(_primary_code(error), _ACCESS_HINT)}"


class Ledger:
    """One connection, which threads may share.

    It waits for a locked ledger here and not inside SQLite, so that a stop can end the wait and
    other threads can read meanwhile.
    """

    def __init__(self, home: str | None = None, should_give_up: GiveUp | None = None) -> None:
        self.home = home or paths.state_home()
        self.path = os.path.join(self.home, FILE_NAME)
        self._lock = threading.RLock()
        self._db: sqlite3.Connection | None = None
        self._thread = threading.local()
        with self.reporting_errors(), _opening:
            paths.make_private_folder(self.home)
            # SQLite would make it world-readable. Closing a file drops the process's locks on it,
            # so no other thread may connect meanwhile, and an existing file is never opened.
            with contextlib.suppress(FileExistsError):
                os.close(paths.private(self.path, os.O_CREAT | os.O_EXCL))
            self._file = _identity(self.path)
            self._wal: tuple[int, int] | None = None
            _open.add(self)
        try:
            with self.giving_up(should_give_up):
                self._check_format()
        except BaseException:
            self.close()
            raise

    def _check_format(self) -> None:
        if sqlite3.sqlite_version_info < (3, 35):
            raise LedgerError(self.path, "it needs SQLite 3.35; use a newer build of Python")
        found = self.value("PRAGMA user_version")
        if found > FORMAT_VERSION:
            raise LedgerError(
                self.path,
                f"its format version {found} is from a later nestguard, and this one reads up "
                f"to {FORMAT_VERSION}; upgrade nestguard",
            )
        if found < FORMAT_VERSION:
            from nestguard.ledger.migrations import migrate  # filelock is slow to load

            with self._lock, self.reporting_errors():
                self._disconnect()
                for _ in self._tries(MIGRATION_SECONDS):
                    if migrate(self.path, FORMAT_VERSION):
                        return

    def require_in_place(self) -> None:
        """SQLite goes on using files that have lost their names."""
        with self._lock, self.reporting_errors():
            if _identity(self.path) != self._file:
                raise LedgerGone(self.path, "it")
            # That file stays for as long as any connection is open.
            wal = _identity(f"{self.path}-wal") if self._db else None
            if self._wal not in (None, wal):
                raise LedgerGone(self.path, "its -wal file")
            self._wal = wal

    def _connection(self) -> sqlite3.Connection:
        if self._db is None:
            self.require_in_place()
            db = sqlite3.connect(
                self.path, timeout=0, isolation_level=None, check_same_thread=False
            )
            try:
                db.execute("PRAGMA synchronous = NORMAL")
            except sqlite3.Error:
                db.close()
                raise
            db.row_factory = sqlite3.Row
            self._db = db
        return self._db

    def _disconnect(self) -> None:
        if self._db is not None:
            self._db.close()
            self._db = self._wal = None

    def close(self) -> None:
        with self._lock:
            self._disconnect()
        with _opening:
            _open.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """For work on the ledger and on the run files beside it."""
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise LedgerError(self.path, _explained(error)) from error

    @contextlib.contextmanager
    def giving_up(self, should_give_up: GiveUp | None) -> Iterator[None]:
        """This thread stops waiting for a locked ledger once that says so."""
        before = getattr(self._thread, "should_give_up", None)
        self._thread.should_give_up = should_give_up
        try:
            yield
        finally:
            self._thread.should_give_up = before

    def _tries(self, timeout: float = BUSY_SECONDS) -> Iterator[None]:
        began = time.monotonic()
        while True:
            yield
            waited = time.monotonic() - began
            should_give_up = getattr(self._thread, "should_give_up", None)
            if waited > timeout or (should_give_up and should_give_up(waited)):
                raise LedgerBusy(self.path)
            time.sleep(min(0.0005 + waited / 4, 0.02))

    def _execute(self, sql: str, parameters: Parameters = ()) -> sqlite3.Cursor | None:
        """None while the ledger is locked."""
        try:
            return self._connection().execute(sql, parameters)
        except sqlite3.Error as error:
            if _primary_code(error) == sqlite3.SQLITE_BUSY:
                return None
            raise LedgerError(self.path, _explained(error)) from error

    @contextlib.contextmanager
    def write(self, timeout: float = BUSY_SECONDS) -> Iterator[None]:
        """One transaction. A deferred one would fail, not wait, when it came to write."""
        for _ in self._tries(timeout):
            with self._lock:
                if self._db and self._db.in_transaction:
                    yield
                    return
                if self._execute("BEGIN IMMEDIATE"):
                    try:
                        yield
                        self.rows("COMMIT")
                    finally:
                        if self._db and self._db.in_transaction:
                            self.rows("ROLLBACK")
                    return

    def rows(self, sql: str, parameters: Parameters = ()) -> list[sqlite3.Row]:
        return list(self.each(sql, parameters))

    def each(self, sql: str, parameters: Parameters = ()) -> Iterator[sqlite3.Row]:
        """For reports too large to hold. An open cursor makes a write on its connection fail, so
        other threads wait until it is read to its end."""
        for _ in self._tries():
            with self._lock, self.reporting_errors():
                if cursor := self._execute(sql, parameters):
                    yield from cursor
                    return

    def value(self, sql: str, parameters: Parameters = ()) -> Any:
        """The first column of the first row, or None."""
        return next((row[0] for row in self.rows(sql, parameters)), None)

    def changes_by_others(self) -> int:
        """A number that differs once another connection has written."""
        return int(self.value("PRAGMA data_version"))


# A forked process inherits SQLite's belief that it holds the file's locks, but not the locks, and
# then loses records. So every connection is closed across a fork, and opens again when it is used.
_open: weakref.WeakSet[Ledger] = weakref.WeakSet()
_closed_for_fork: list[Ledger] = []
_opening = threading.RLock()


def close_for_fork() -> None:
    _opening.acquire()
    _closed_for_fork.extend(_open)
    for ledger in _closed_for_fork:
        ledger._lock.acquire()
        ledger._disconnect()


def release_after_fork() -> None:
    while _closed_for_fork:
        _closed_for_fork.pop()._lock.release()
    _opening.release()
