"""Brings a ledger up to this release's format.

`schema/vN/` holds the step from version N-1 to N. A released step is never edited.
"""

import contextlib
import sqlite3
from pathlib import Path

from filelock import FileLock, Timeout

_SCHEMA = Path(__file__).with_name("schema")


def migrate(path: str, target: int) -> bool:
    """False while another process holds the ledger."""
    try:
        # The switch to WAL ignores the busy timeout, so racing creators take turns here.
        with (
            FileLock(f"{path}.lock", timeout=0, mode=0o600),
            contextlib.closing(sqlite3.connect(path, timeout=0.2, isolation_level=None)) as db,
        ):
            if Path(path).stat().st_size == 0:
                # A deleted ledger's index, which its live runs may still be writing to.
                Path(f"{path}-shm").unlink(missing_ok=True)
            (found,) = db.execute("PRAGMA user_version").fetchone()
            for version in range(found + 1, target + 1):
                db.execute("PRAGMA journal_mode = WAL")
                files = sorted((_SCHEMA / f"v{version}").glob("*.sql"))
                step = "\n".join(file.read_text("utf-8") for file in files)
                db.executescript(
                    f"BEGIN IMMEDIATE;{step}\nPRAGMA user_version = {version}; COMMIT;"
                )
    except Timeout:
        return False
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
            raise
        return False
    return True
