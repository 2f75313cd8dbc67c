"""The processes that belong to a run. No other process is ever signalled.

A process belongs if its parent or session leader does, or if it carries the run's marker.
An application that the run has opened carries that too, but is the owner's.
"""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping

import psutil

from nestguard.config import platform
from nestguard.policy.runs import RUN_ID, Kind, Run
from nestguard.supervisor.process import shell_sessions, table
from nestguard.supervisor.process.table import GONE

# Start times are derived from the boot time, which moves when the clock is adjusted.
_START_TOLERANCE = 1.5
_YOUNG_SECONDS = 1.0
_TERM_GRACE = 0.25
_KILL_TIMEOUT = 2.0
_MAY_EXEC = {"sh", "bash", "dash", "zsh", "env", "nohup", "setsid"}


def own_marker() -> str | None:
    """The id of the run that has marked this process, if it is marked."""
    return platform.limit_marker(os.getpid())


def _variable(process: psutil.Process, name: str) -> str | None:
    with contextlib.suppress(*GONE):
        return process.environ().get(name)
    return None


def _is_process_of(process: psutil.Process, run: Run) -> bool:
    if process.pid != run.pid or run.pid_started is None:
        return False
    return abs(process.create_time() - run.pid_started) < _START_TOLERANCE


def own_start_time() -> float:
    return psutil.Process().create_time()


def runs_around(live: Mapping[str, Run]) -> list[Run]:
    """The live runs of the nearest of this process's ancestors that has any, oldest first.

    There are several where a script has several `with tree()` blocks open.
    """
    process: psutil.Process | None = psutil.Process()
    marked = live.get(own_marker() or "")
    with contextlib.suppress(*GONE):
        while process is not None:
            if found := [run for run in live.values() if _is_process_of(process, run)]:
                is_deeper = marked and any(marked.within(run.id) for run in found)
                return [marked] if marked and is_deeper else found
            process = process.parent()
    return [marked] if marked else []


class ProcessTree:
    def __init__(
        self,
        run_id: str,
        home: str,
        created: float = 0,
        is_descendant: Callable[[str], bool] = lambda _: False,
    ) -> None:
        self._run_id = run_id
        self._earliest_start = created - _START_TOLERANCE
        self._shells_folder = shell_sessions.folder_of(home, run_id)
        self._shells: dict[int, float] = {}
        # A listing from before this time would miss members.
        self._known_at = 0.0
        self._is_descendant = is_descendant
        self._members: dict[int, psutil.Process] = {}
        # A session outlives its leader, and its number is not reused while it has members.
        self._leaders: set[int] = set()
        self._sessions: dict[int, int] = {}
        # Members that a descendant's supervisor watches.
        self._delegated: set[int] = set()
        self._seen: set[int] = set()
        # Members that may yet turn into another program, and until when.
        self._changing: dict[int, float] = {}

    def add_child(self, pid: int, started: float) -> float | None:
        """Take in a process that we have just started. Returns its start time."""
        if not self._seen:
            self._seen = table.older_than(pid, started)
        self._known_at = time.monotonic()
        # Also if it has ended already.
        self._leaders.add(pid)
        self._sessions[pid] = pid
        with contextlib.suppress(*GONE):
            process = psutil.Process(pid)
            self._take(process)
            if mark := platform.limit_marking(self._run_id, pid):
                with contextlib.suppress(OSError):
                    mark()
            return process.create_time()
        return None

    def add_recorded(self, run: Run) -> int | None:
        """Take in a run's process from the ledger, unless its pid has been reused."""
        with contextlib.suppress(*GONE):
            # A group's process is its supervisor: somebody's script.
            if (
                run.kind is not Kind.GROUP
                and run.pid
                and _is_process_of(process := psutil.Process(run.pid), run)
            ):
                self._take(process)
                return run.pid
        return None

    def _take(self, process: psutil.Process) -> None:
        self._members[process.pid] = process
        self._leaders.add(process.pid)
        with contextlib.suppress(OSError):
            self._sessions[process.pid] = os.getsid(process.pid)
        self._seen.add(process.pid)
        self._changing[process.pid] = time.monotonic() + _YOUNG_SECONDS

    def refresh(self) -> None:
        """Costs one listing of the process table, and a look at each new process."""
        self._update(table.fresh())

    def follow(self) -> None:
        """A routine refresh, for which another run's listing will do."""
        if (listing := table.recent()).began > self._known_at:
            self._update(listing)

    def _update(self, listing: table.Listing) -> None:
        pids, self._known_at = set(listing.pids), listing.ended
        # After the listing, since a shell records itself before it starts anything.
        if self._shells_folder:
            self._shells = shell_sessions.read(self._shells_folder)
        # Those of members that have just gone still count once, for their orphans.
        self._leaders &= {*self._members, *self._sessions.values()}
        for pid in {*self._members, *self._sessions} - pids:
            self._members.pop(pid, None)
            self._sessions.pop(pid, None)
            self._changing.pop(pid, None)
        new = pids - self._seen - {os.getpid()}
        self._seen = pids
        self._leaders -= new
        self._delegated -= new
        # After the pids have wrapped, a child can come before its parent.
        while taken := {pid for pid in sorted(new) if self._examine(pid)}:
            new -= taken
        if self._shells_folder:
            shell_sessions.renew(self._shells_folder, self._shells, self._sessions.values())

    def _examine(self, pid: int) -> bool:
        with contextlib.suppress(*GONE):
            process = psutil.Process(pid)
            parent, marker = self._members.get(process.ppid()), _variable(process, RUN_ID)
            if (
                (parent is not None and parent.is_running())
                or os.getsid(pid) in self._leaders
                or platform.limit_marker(pid) == self._run_id
                or (marker == self._run_id and not self._is_in_opened_application(process))
                or self._was_left_by_a_shell(process)
            ):
                self._take(process)
                inherited = parent is not None and parent.pid in self._delegated
                if inherited or (marker and marker != self._run_id and self._is_descendant(marker)):
                    self._delegated.add(pid)
                    del self._changing[pid]
                return True
        return False

    def _was_left_by_a_shell(self, process: psutil.Process) -> bool:
        known_at = self._shells.get(session := os.getsid(process.pid))
        # While a shell lives, its parent shows whose it is.
        if known_at is None or _is_running(session):
            return False
        latest_start = known_at + shell_sessions.TRUSTED_SECONDS
        return self._earliest_start < process.create_time() < latest_start

    def _is_in_opened_application(self, process: psutil.Process) -> bool:
        """Whether it is, or descends from, an application that began during the run."""
        each: psutil.Process | None = process
        with contextlib.suppress(*GONE):
            while each and each.pid != os.getpid() and each.create_time() > self._earliest_start:
                if platform.is_application(each.exe):
                    return True
                each = each.parent()
        return False

    def new_commands(self) -> Iterator[tuple[int, list[str]]]:
        """The command lines of the members that are new, or may have become something else."""
        now = time.monotonic()
        for pid, until in list(self._changing.items()):
            with contextlib.suppress(*GONE):
                command = self._members[pid].cmdline()
                if command and os.path.basename(command[0]) in _MAY_EXEC:
                    self._changing[pid] = now + _YOUNG_SECONDS
                elif now > until:
                    del self._changing[pid]
                yield pid, command

    def commands(self) -> dict[int, list[str]]:
        """The command line of every live member."""
        found = {}
        for process in self.alive():
            with contextlib.suppress(*GONE):
                found[process.pid] = process.cmdline()
        return found

    def in_session(self, leader: int) -> set[int]:
        found = set()
        for pid in self._members:
            with contextlib.suppress(OSError):
                if os.getsid(pid) == leader:
                    found.add(pid)
        return found

    def parents(self) -> dict[int, int]:
        """The parent of each member whose parent is a member too."""
        found = {}
        for pid, process in self._members.items():
            with contextlib.suppress(*GONE):
                if (parent := process.ppid()) in self._members:
                    found[pid] = parent
        return found

    def variable(self, pid: int, name: str) -> str | None:
        return _variable(self._members[pid], name)

    def is_alive(self, pid: int) -> bool:
        return pid in self._members and _is_alive(self._members[pid])

    def kill(self, pid: int, number: int = signal.SIGKILL) -> None:
        self._changing.pop(pid, None)
        with contextlib.suppress(KeyError, *GONE):
            self._members[pid].send_signal(number)

    def sweep(self) -> int:
        """End every member, also those that they start meanwhile. Returns how many survive."""
        began = time.monotonic()
        asked: set[psutil.Process] = set()
        while alive := self.alive():
            elapsed = time.monotonic() - began
            if elapsed > _KILL_TIMEOUT:
                break
            for process in alive:
                with contextlib.suppress(*GONE):
                    # psutil checks the start time before it signals.
                    if elapsed > _TERM_GRACE:
                        process.send_signal(signal.SIGKILL)
                    elif process not in asked:
                        process.send_signal(signal.SIGTERM)
            asked.update(alive)
            time.sleep(0.005)
        return len(alive)

    def alive(self) -> list[psutil.Process]:
        # A member may fork and exit between the listing and the look at it, so list twice.
        for _ in range(2):
            self.refresh()
            if alive := [process for process in self._members.values() if _is_alive(process)]:
                return alive
        return []


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(*GONE):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _is_running(pid: int) -> bool:
    with contextlib.suppress(*GONE):
        return _is_alive(psutil.Process(pid))
    return False
