"""A folder of versioned files, with a manifest that stays right under concurrent writers.

`manifest.jsonl` starts with `{"format": 1}`. Each further line is an Entry, and the last one
for a path counts. It only grows, so that a write costs the same in a large workspace.
"""

import contextlib
import hashlib
import json
import os
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from nestguard import supervisor
from nestguard.config import paths
from nestguard.ledger import events
from nestguard.ledger.database import Ledger
from nestguard.policy.argument_types import checked
from nestguard.policy.outcomes import Cause, Refusal, UsageError
from nestguard.supervisor import PathLike

VARIABLE = "NESTGUARD_WORKSPACE"
FORMAT_VERSION = 1
MANIFEST = "manifest.jsonl"
PENDING, OK = "pending", "ok"
OUTSIDE = "written outside the workspace"
LOCK_SECONDS = 60


class Entry(NamedTuple):
    # Relative to the workspace.
    path: str
    status: str = OK
    # 0 until the file has been written.
    version: int = 0
    sha256: str = ""
    # These are set for a run's answer.
    phase: str = ""
    task: str = ""
    run_id: str = ""
    cost_usd: float = 0
    reason: str = ""


class VersionConflict(Refusal):
    """Somebody else wrote the file since the version that this write is based on."""

    def __init__(self, name: str, based_on: int, current: int) -> None:
        message = (
            f"{name} is at version {current}, not {based_on}; get it again and redo the change"
        )
        super().__init__(Cause.WORKSPACE, message)
        self.current = current


class Workspace:
    def __init__(self, folder: PathLike | None = None) -> None:
        """By default, the workspace of the run that this process belongs to."""
        checked("folder", folder, PathLike | None)
        if not (folder := folder or os.environ.get(VARIABLE)):
            raise UsageError(f"no workspace was named; give --workspace DIR, or set {VARIABLE}")
        self.folder = os.path.realpath(folder)
        self._manifest = os.path.join(self.folder, MANIFEST)
        self._entries: dict[str, Entry] = {}
        self._offset = 0
        self._threads = threading.RLock()
        self._processes = FileLock(os.path.join(self.folder, ".lock"), thread_local=False)

    def get(self, name: PathLike) -> tuple[str, int]:
        """A file's text and version. The ledger notes what the current run has read."""
        name = os.fspath(checked("name", name, PathLike))
        with Ledger() as ledger:
            above = supervisor.ancestors(ledger)
            with self.locked():
                path = self._path_of(name)
                supervisor.require_access(above, self.locate(path), "Read", "the file")
                entry, data = self._current(path)
                if data is None:
                    raise UsageError(f"{self.folder} has no {path}; see `nestguard workspace list`")
                facts = {"workspace": self.folder, "name": path, "version": entry.version}
                events.add(ledger, above[-1].id if above else None, "workspace_read", **facts)
        return data.decode("utf-8", "surrogateescape"), entry.version

    def put(self, name: PathLike, text: str, *, if_version: int | None = None) -> int:
        """Write a file whole and return its new version. Version 0 means "does not exist"."""
        name = os.fspath(checked("name", name, PathLike))
        checked("text", text, str)
        checked("if_version", if_version, int | None)
        with Ledger() as ledger:
            above = supervisor.ancestors(ledger)
            run = above[-1].id if above else None
            supervisor.require_access(above, self.locate(name), "Write", "the file")
            with self.locked():
                path = self._path_of(name)
                facts = {"workspace": self.folder, "name": path, "based_on": if_version}
                current = self._current(path)[0]
                is_foreign = (current.version, current.reason, current.phase) == (1, OUTSIDE, "")
                if if_version is None and is_foreign:
                    raise UsageError(
                        f"{self.locate(path)} was {OUTSIDE}; to replace it, add --if-version 1"
                    )
                if if_version is not None and if_version != (now := current.version):
                    events.add(ledger, run, "workspace_conflict", **facts, current=now)
                    raise VersionConflict(path, if_version, now)
                entry = self.write(path, text, status=OK, reason="", run_id=run or "")
                self.record_put(ledger, run, entry, if_version)
        return entry.version

    def record_put(
        self, ledger: Ledger, run: str | None, entry: Entry, based_on: int | None
    ) -> None:
        facts = {"workspace": self.folder, "name": entry.path, "version": entry.version}
        events.add(ledger, run, "workspace_put", **facts, based_on=based_on)

    def entries(self) -> list[Entry]:
        """What the manifest holds, in the order of first mention."""
        if not os.path.exists(self._manifest):
            return []
        with self.locked():
            return list(self._entries.values())

    def locate(self, path: str) -> str:
        """The absolute path. No name and no link may lead out of the folder."""
        full = os.path.realpath(os.path.join(self.folder, path)) if path.isprintable() else ""
        inside = full.removeprefix(f"{self.folder}/")
        if inside == full or inside.casefold() == MANIFEST or "/." in f"/{inside}":
            raise UsageError(f"{path!r} is not a workspace file; use a name such as draft/ch1")
        return full

    def _path_of(self, name: str) -> str:
        """`draft/ch1` stands for `draft/ch1.md`."""
        # As a shell completes it: `ws/draft/ch1.md`, from above the workspace.
        as_seen, inside = os.path.realpath(name), f"{self.folder}/"
        if as_seen.startswith(inside) and not f"{os.getcwd()}/".startswith(inside):
            name = as_seen
        path = os.path.relpath(self.locate(name), self.folder)
        if os.path.isfile(self.locate(path)):
            return path
        plain = not os.path.splitext(path)[1] or f"{path}.md" in self._entries
        return f"{path}.md" if plain else path

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """`write` and `note` need this held. It may be nested."""
        try:
            with self._threads:
                os.makedirs(self.folder, exist_ok=True)
                with self._processes.acquire(LOCK_SECONDS, poll_interval=0.003):
                    self._read_new_lines()
                    yield
        except Timeout:
            raise Refusal(Cause.WORKSPACE, f"{self.folder} stays locked; try again") from None
        except OSError as error:
            raise UsageError(
                f"cannot use {error.filename or self.folder}: {error.strerror}"
            ) from None

    def _read_new_lines(self) -> None:
        with contextlib.suppress(FileNotFoundError), open(self._manifest, "rb") as file:
            file.seek(self._offset)
            for line in file:
                # A line that a crash cut short was never confirmed to anyone.
                with contextlib.suppress(ValueError):
                    self._read_line(json.loads(line))
            self._offset = file.tell()

    def _read_line(self, fields: Any) -> None:
        try:
            if fields.get("format", 0) > FORMAT_VERSION:
                raise UsageError(f"{self._manifest} is from a later nestguard; upgrade nestguard")
            if "format" not in fields:
                self._entries[fields["path"]] = Entry(**fields)
        except (AttributeError, KeyError, TypeError):
            raise UsageError(f"{self._manifest} is not a manifest; use another folder") from None

    def _current(self, path: str) -> tuple[Entry, bytes | None]:
        """A change that was made directly, such as in an editor, is a version too."""
        entry = self._entries.get(path, Entry(path))
        try:
            with open(self.locate(path), "rb") as file:
                data = file.read()
        except FileNotFoundError:
            return entry._replace(version=0), None
        if (found := hashlib.sha256(data).hexdigest()) != entry.sha256:
            entry = self.note(path, version=entry.version + 1, sha256=found, reason=OUTSIDE)
        return entry, data

    def was_written_outside(self, entry: Entry) -> bool:
        """Whether the entry's file holds anything that no answer and no `put` wrote."""
        try:
            with open(self.locate(entry.path), "rb") as file:
                found = hashlib.file_digest(file, "sha256").hexdigest()
        except FileNotFoundError:
            return False
        except OSError as error:
            raise UsageError(f"cannot use {error.filename}: {error.strerror}") from None
        # A kill can come between a pending answer's file and its line in the manifest.
        return entry.reason == OUTSIDE or (found != entry.sha256 and entry.status != PENDING)

    def set_aside_if_foreign(self, path: str) -> None:
        """For a file that turned up while its answer was pending. It needs the lock."""
        entry, data = self._current(path)
        if data is not None and entry.reason == OUTSIDE:
            os.replace(self.locate(path), f"{self.locate(path)}.v{entry.version}")

    def write(self, path: str, text: str, **fields: Any) -> Entry:
        self._current(path)
        try:
            data = text.encode("utf-8", "surrogateescape")
        except UnicodeEncodeError:
            data = text.encode(errors="replace")
        os.makedirs(os.path.dirname(full := self.locate(path)), exist_ok=True)
        paths.write_atomically(full, data, 0o666)
        version = self._entries.get(path, Entry(path)).version + 1
        return self.note(path, version=version, sha256=hashlib.sha256(data).hexdigest(), **fields)

    def note(self, path: str, **fields: Any) -> Entry:
        """Change an entry, and not its file."""
        before = self._entries.get(path)
        entry = self._entries[path] = (before or Entry(path))._replace(**fields)
        if entry == before:
            return entry
        with open(self._manifest, "a+b") as file:
            if file.tell() == 0:
                file.write(b'{"format": %d}\n' % FORMAT_VERSION)
            elif os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                file.write(b"\n")
            line = json.dumps(entry._asdict(), ensure_ascii=False)
            file.write(line.encode(errors="replace") + b"\n")
        return entry
