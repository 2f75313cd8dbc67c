"""Stored data opens whole in every later release. The files in `saved/` are never made again."""

import contextlib
import shutil
import sqlite3
from pathlib import Path

import pytest
from helpers import run, run_args, wait_for

from nestguard import Workspace

pytestmark = pytest.mark.no_ledger

SAVED = Path(__file__).parents[1] / "saved"


@pytest.fixture
def format_1(offline):
    offline.state.mkdir()
    shutil.copy(SAVED / "format-1/ledger.sqlite3", offline.state)
    shutil.copytree(SAVED / "format-1/ws", offline.project / "ws")
    return offline


def test_a_format_1_ledger_is_read_whole(format_1):
    costs = {row["key"]: row["cost_usd"] for row in format_1.json("costs")["rows"]}
    assert costs == {"dept@L1": 0.24, "校正@L2": 0.11, "book@L1": 0.02}
    assert "dept@L1 > 校正@L2: FAILED: 3 tests" in format_1.nestguard("tree", "dept").stdout
    tasks = format_1.json("task", "list", "--board", "b")["tasks"]
    assert [(task["id"], task["state"]) for task in tasks] == [("a", "claimed"), ("z", "blocked")]


def test_a_format_1_ledger_takes_new_runs(format_1):
    assert run(format_1, "old-job", "hi").returncode == 75
    assert run(format_1, "new", "hi").returncode == 0
    assert format_1.json("costs")["total_usd"] == 0.38


def test_a_format_1_workspace_is_read_whole(format_1):
    assert [(e.path, e.status, e.version) for e in Workspace("ws").entries()] == [
        ("draft/one.md", "ok", 1),
        ("draft/two.md", "failed", 1),
        ("notes.md", "ok", 2),
    ]
    assert Workspace("ws").get("notes") == ("second", 2)


def test_a_format_1_workspace_is_resumed(format_1):
    options = ["--label", "book", "--workspace", "ws", "--phase", "draft", "--resume", "one", "two"]
    assert format_1.nestguard("map", *options, "--", "-p", "Write {}", "--tools=").returncode == 0
    assert [request.prompt for request in format_1.api.requests] == ["Write two"]


def test_a_stop_does_not_wait_for_a_migration_that_is_locked_out(format_1):
    with contextlib.closing(sqlite3.connect(format_1.state / "ledger.sqlite3")) as holder:
        holder.execute("BEGIN IMMEDIATE")
        with format_1.start(*run_args("a", "hi")) as waiting:
            wait_for((format_1.state / "ledger.sqlite3.lock").exists)
            waiting.terminate()
            assert waiting.wait(10) == 143


def test_a_format_1_tree_cannot_be_continued_and_says_why(format_1):
    done = format_1.nestguard("continue", "dept")
    assert (done.returncode, format_1.api.requests) == (2, [])
    assert "cannot be continued" in done.stderr and "older release" in done.stderr
