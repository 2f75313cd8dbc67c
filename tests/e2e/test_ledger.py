"""No run goes unrecorded, whatever state the ledger is in."""

import contextlib
import resource
import sqlite3
import stat

import pytest
from helpers import assert_refused, call, ledger_runs, processes, run, run_args, wait_for, write

from nestguard.testing import bash, say

pytestmark = pytest.mark.no_ledger


def test_a_corrupt_ledger_is_left_as_it_is(offline):
    path = write(offline.state / "ledger.sqlite3", "not a database" * 100)
    assert_refused(offline, run(offline, "a", "hi"), 75, "it is corrupt")
    assert path.read_text() == "not a database" * 100


def test_a_ledger_from_a_later_version_is_refused(offline):
    offline.nestguard("exec", "--label", "a", "--", "true")
    database = sqlite3.connect(offline.state / "ledger.sqlite3")
    database.execute("PRAGMA user_version = 99")
    database.close()
    assert_refused(offline, run(offline, "a", "hi"), 75, "upgrade nestguard")


def test_a_read_only_ledger_refuses_the_run(offline):
    offline.nestguard("exec", "--label", "a", "--", "true")
    with open(offline.state / "ledger.sqlite3", "r+b") as file:
        file.seek(18)  # A write version above 2 makes it read-only, for root too.
        file.write(b"\x03")
    assert_refused(offline, run(offline, "a", "hi"), 75, "make it writable")


def test_a_full_disk_refuses_the_run(offline):
    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    assert_refused(offline, run(offline, "a", "hi", preexec_fn=no_room), 75, "free some disk space")
    assert run(offline, "a", "hi").returncode == 0


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs prlimit")
def test_a_disk_that_fills_fails_the_live_run(offline):
    with offline.start(*run_args("a", offline.api.script("a", bash("sleep 0.1")))) as process:
        wait_for(lambda: len(offline.api.requests) > 1)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (0, 0))
        _, stderr = process.communicate()
    assert (
        process.returncode == 1 and "free some disk space" in stderr and "Traceback" not in stderr
    )
    wait_for(lambda: not processes(offline))
    offline.nestguard("exec", "--label", "next", "--", "true")
    first = ledger_runs(offline)[0]
    assert first.verdict.outcome == "failed" and first.spent >= 10_000


def test_state_files_are_private(offline):
    run(offline, "a", "hi")
    for path in (offline.state, *offline.state.rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) in (0o600, 0o700), path


def test_events_are_append_only(offline):
    offline.nestguard("exec", "--label", "a", "--", "true")
    database = sqlite3.connect(offline.state / "ledger.sqlite3")
    with pytest.raises(sqlite3.IntegrityError, match="append-only"):
        database.execute("DELETE FROM events")
    database.close()


LOSSES = {
    "folder": "rm -rf $NESTGUARD_HOME",
    "ledger": "rm $NESTGUARD_HOME/ledger.sqlite3",
    "wal": "rm $NESTGUARD_HOME/ledger.sqlite3-*",
    "runs": "rm -rf $NESTGUARD_HOME/runs",
    "copy": "cp -a $NESTGUARD_HOME copy; mv $NESTGUARD_HOME old; mv copy $NESTGUARD_HOME",
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_lost_ledger_stops_the_tree(offline, loss):
    child = offline.api.script("b", bash(f"{LOSSES[loss]}; nestguard status failed; sleep 300"))
    done = run(offline, "a", offline.api.script("a", bash(call("b", child)), say("done")))
    assert done.returncode == 1 and "was deleted or replaced" in done.stderr
    assert "Traceback" not in done.stderr
    wait_for(lambda: not processes(offline), 3)
    assert offline.nestguard("exec", "--label", "next", "--", "true").returncode == 0


@pytest.mark.parametrize("loss", LOSSES)
def test_a_ledger_lost_at_the_last_moment_fails_the_run(offline, loss):
    done = offline.nestguard("exec", "--label", "a", "--", "sh", "-c", LOSSES[loss])
    assert done.returncode == 1 and "was deleted or replaced" in done.stderr


def test_a_new_ledger_works_while_the_deleted_one_is_open(offline):
    offline.nestguard("exec", "--label", "a", "--", "true")
    with contextlib.closing(sqlite3.connect(offline.state / "ledger.sqlite3")) as old:
        old.execute("SELECT * FROM runs").fetchall()
        offline.nestguard("exec", "--label", "a", "--", "true")
        (offline.state / "ledger.sqlite3").unlink()
        assert offline.nestguard("exec", "--label", "b", "--", "true").returncode == 0
    assert [each.label for each in ledger_runs(offline)] == ["b"]


@pytest.mark.parametrize("content", ["", "junk"])
def test_an_overwritten_ledger_loses_no_failure(offline, content):
    command = f"printf '{content}' > $NESTGUARD_HOME/ledger.sqlite3; nestguard status failed; true"
    done = offline.nestguard("exec", "--label", "a", "--", "sh", "-c", command)
    assert done.returncode == 1 and "Traceback" not in done.stderr


def test_a_killed_supervisor_without_a_ledger_leaves_no_process(offline):
    command = "kill -STOP $PPID; rm -rf $NESTGUARD_HOME; kill -KILL $PPID; sleep 300"
    offline.nestguard("exec", "--label", "a", "--", "sh", "-c", command)
    wait_for(lambda: not processes(offline), 10)


@pytest.mark.parametrize(
    ("command", "code"), [("exec --label b -- true", 3), ("status failed", 1), ("runs", 0)]
)
def test_a_nested_call_on_a_full_disk_is_not_lost(offline, command, code):
    line = f"(ulimit -f 0; nestguard {command}) >/dev/null 2>&1; true"
    assert offline.nestguard("exec", "--label", "a", "--", "sh", "-c", line).returncode == code
