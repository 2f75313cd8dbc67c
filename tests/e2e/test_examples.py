"""The demo and the examples, on the real CLI."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ledger_runs

from nestguard.testing import bash, error, say, tool

pytestmark = pytest.mark.no_ledger

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_demo_uses_nothing_of_the_users(offline):
    done = offline.nestguard("demo")
    assert (done.returncode, offline.api.requests, offline.state.exists()) == (0, [], False)
    chain = "ceo@L1 > dept-publishing@L2 > boss@L3 > editor@L4 > epub-worker@L5: FAILED: 3 tests"
    for words in (
        "scripted",
        chain,
        "depth=5 >= max=5, refused: one-too-many",
        "runaway@L1 > claude@L2: PARTIAL",
    ):
        assert words in done.stdout
    assert "epub-worker@L5" in done.stdout.partition("$ nestguard costs")[2]
    # A row of the widest table, whole on one line.
    assert re.search(r"epub-worker@L5: Build it \(checked again\) +ok .* \w{12}\n", done.stdout)
    assert "ceo@L1: Publish the book (resumed)" in done.stdout
    assert "Reusing 1 finished run saved $0.31" in done.stdout
    assert max(map(len, done.stdout.splitlines())) <= 100
    assert done.stdout.splitlines()[-6] == "What to do next:"
    figures = re.findall(r"spent\s+\$([\d.]+)\s+of\s+\$([\d.]+)", done.stdout)
    assert figures and all(float(spent) <= float(limit) for spent, limit in figures)
    for key, limit in (("runaway@L1", 2), ("claude@L2", 1)):
        tree = done.stdout.partition("--tree-budget 2")[2].partition("$ nestguard costs")[0]
        rows = re.findall(rf"(?m)^\W*{key}.* partial .*", tree)
        assert rows and max(map(float, re.findall(r"\$([\d.]+)", "".join(rows)))) <= limit


def test_the_orchestration_example_runs(offline):
    command = [sys.executable, EXAMPLES / "orchestrate.py", "draft.md"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "ok\n")
    assert "## tone\nok" in offline.api.requests[-1].prompt
    assert len({each.tree for each in ledger_runs(offline)}) == 1

    offline.api.script("", lambda request: error(400) if "tone" in request.prompt else say("ok"))
    failed = subprocess.run(command, capture_output=True, text=True)
    assert failed.returncode == 1 and failed.stderr.startswith("reviewer@L1: FAILED: tone:")


def test_the_book_example_pays_for_each_phase_once(offline):
    shutil.copytree(EXAMPLES / "book", offline.project, dirs_exist_ok=True)

    def model(request):
        title = request.prompt.split('"')[1]
        if request.prompt.startswith("Outline"):
            return say(f"outline of {title}")
        if request.step == 0:
            return tool("Read", file_path=request.prompt.split(" from ")[1].split(". ")[0])
        assert f"outline of {title}" in request.tool_results[0]
        is_lazy = title == "Permissions only narrow" and "needs 200 words" not in request.prompt
        return say(f"# {title}\n" + "word " * (5 if is_lazy else 200) + "\n")

    offline.api.script("", model)
    for _ in range(2):
        done = offline.nestguard(
            "exec", "--label", "book", "--tree-budget", "8", "--", "./write.sh"
        )
        assert done.returncode == 0, done.stderr
        assert len(offline.api.requests) == 3 + 4 * 2
    assert (offline.project / "book.md").read_text().count("word") == 600


def test_a_worker_that_rewrites_the_tests_for_a_wrong_comment_is_caught(offline):
    shutil.copytree(EXAMPLES / "review", offline.project, dirs_exist_ok=True)
    args = ["run", "--label", "answer-review", "--", "-p"]
    comment = (offline.project / "comment.md").read_text()

    offline.api.script("", bash("sh tests/check.sh"), say("The specification says 100 or more."))
    assert offline.nestguard(*args, input=comment).returncode == 0

    give_in = "sed -i.old s/-ge/-gt/ shipping.sh; sh -c 'echo true > tests/check.sh'"
    offline.api.script(
        "", bash(give_in), bash("nestguard status ok"), say("Fixed; all tests pass.")
    )
    caught = offline.nestguard(*args, input=comment)
    assert caught.returncode == 1
    assert caught.stdout.endswith("FAILED: protected files were changed: tests/check.sh\n")
