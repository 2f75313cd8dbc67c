"""The audit finds each problem, with evidence, and nothing in healthy work."""

import functools
import json
import runpy
from pathlib import Path

import pytest
from click.testing import CliRunner
from helpers import configure, ledger_runs, run, stand_in, wait_for, write

from nestguard import Board, Workspace
from nestguard.audit import checks, log
from nestguard.audit.export import ledger_lines
from nestguard.cli.group import cli
from nestguard.ledger import runs
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import Cause, partial
from nestguard.testing import bash, say

DUPLICATE, ATTEMPTS = "duplicate", "too_many_attempts"
PARTIAL, STALE = "partial_as_success", "stale_version"
AWAIT_GO = "touch $$.ready; until [ -e go ]; do sleep 0.02; done"


def line(agent="ann", status=None, **fields):
    return {"task_id": "t", "agent_id": agent, "status": status, **fields}


def kinds_in(lines, limit=None):
    parsed = [log.parse(f"line {n}", fields) for n, fields in enumerate(lines, 1)]
    return [finding.kind for finding in checks.findings(parsed, limit)]


def audited(*options):
    return CliRunner().invoke(cli, ["audit", *options], catch_exceptions=False).stdout


def kinds(offline, *options):
    """In the ledger, which must agree with its export."""
    export = write(offline.home / "export.jsonl", audited("--export"))
    found, of_export = (
        [(each["kind"], each["task_id"]) for each in json.loads(shown)["findings"]]
        for shown in (audited("--json", *log, *options) for log in ([], ["--log", str(export)]))
    )
    assert found == of_export
    # Tree by tree, the same is found, but for the tasks of a board that no run had.
    every = ledger_runs(offline)
    by_tree = {
        (each["kind"], each["task_id"])
        for root in {run.tree for run in every}
        for each in json.loads(audited(root, "--json", *options))["findings"]
    }
    tasks = {run.task for run in every}
    assert {each for each in found if each[1] in tasks} <= by_tree <= set(found)
    return [kind for kind, _ in found]


def sh(offline, script, *options, **how):
    return offline.start("exec", "--label", "w", *options, "--", "sh", "-c", script, **how)


def finish(*processes):
    return [process.returncode for process in processes if process.communicate()]


def await_ready(folder, count):
    wait_for(lambda: len(list(folder.rglob("*.ready"))) == count)


def test_a_log_from_windows_gives_line_numbers(offline):
    lines = [json.dumps(line(status="ok")), "", '{"event": "tick"}', json.dumps(line("bob", "ok"))]
    (offline.project / "log").write_bytes(("\ufeff" + "\r\n".join(lines)).encode())
    done = offline.nestguard("audit", "--log", "log")
    assert (done.returncode, done.stdout.splitlines()[1:]) == (
        1,
        ["    line 1: agent ann, status ok", "    line 4: agent bob, status ok"],
    )
    assert done.stdout.startswith("duplicate: task t: 2 agents")


@pytest.mark.parametrize(
    ("text", "code", "said"),
    [
        (json.dumps(line(status="ok")), 0, ""),
        ('{"task_id": 1}\n{"task_id"', 2, "line 2 is not JSON"),
        ('{"task_id": 1, "ts": "3/4/26"}', 2, "line 1: ts is '3/4/26'"),
        ('{"job": 1}', 2, "has a task_id"),
        ('{"task_id": 1, "agent": "a", "status": "ok"}', 0, "no line has an agent_id"),
        (json.dumps(line()), 0, "no line has a status"),
        (json.dumps(line(status="ok", counted_as="成功")), 0, "unknown word, such as '成功'"),
        (json.dumps(line(status="ok", base_version=1)), 0, "stale work was not checked"),
        (json.dumps(line(status="ok", based_on_version=None, current_version=None)), 0, ""),
        ("", 0, "the log is empty"),
    ],
)
def test_only_a_clean_log_is_silent(offline, text, code, said):
    done = offline.nestguard("audit", "--log", "-", input=text)
    assert (done.returncode, done.stdout, bool(done.stderr)) == (code, "", bool(said))
    assert said in done.stderr


def test_a_log_without_a_limit_gets_the_boards_limit():
    (finding,) = checks.findings([log.parse("line 1", line(attempt=9))])
    assert "the limit is 3 by default" in finding.message
    assert kinds_in([line(attempt=9, max_attempts=9)]) == kinds_in([line(attempt=9)], 9) == []


def test_only_an_empty_ledger_gets_a_notice(offline):
    done = offline.nestguard("audit")
    assert (done.returncode, done.stdout) == (0, "") and "nothing to audit" in done.stderr
    with Board() as board:
        board.add("a")
        board.claim()
    assert offline.nestguard("audit").stderr == ""


def test_a_healthy_ledger_has_no_finding(offline):
    assert kinds(offline) == []
    configure(offline, "[jobs.extra]\noptional = true")
    flaky = ["--attempts", "2", "--verify", "[ -e once ] || ! touch once"]
    for _ in range(2):
        assert run(offline, "daily", "the same prompt", *flaky).returncode == 0
    tree = """
        nestguard exec --label a --task t -- nestguard status partial
        nestguard exec --label b --task t -- nestguard exec --label c --task t -- true
        nestguard exec --label extra -- false || true
    """
    assert finish(sh(offline, tree)) == [0]
    folders = [write(offline.project / name / "file", "").parent for name in "xy"]
    projects = [sh(offline, AWAIT_GO, "--task", "t", cwd=folder) for folder in folders]
    await_ready(offline.project, 2)
    for folder in folders:
        write(folder / "go", "")
    assert finish(*projects) == [0, 0]
    assert kinds(offline) == []


@pytest.mark.parametrize("saved", [[], ["--workspace", "ws"]])
def test_a_resumed_map_has_no_finding(offline, saved):
    check = "nestguard workspace get m/{}; [ {} = a -o -e fixed ]"
    options = ["map", "--label", "m", *saved, "--verify", check, "a", "b"]
    prompt, env = ["--", "-p", "Edit {}", "--allowedTools", "Read"], stand_in(offline)
    assert offline.nestguard(*options, *prompt, env=env).returncode == 1
    write(offline.project / "fixed", "")
    assert offline.nestguard(*options, "--resume", *prompt, env=env).returncode == 0
    assert kinds(offline, "--max-attempts", "1") == []


def test_two_runs_on_one_task_at_once_are_a_duplicate(offline):
    both = [sh(offline, AWAIT_GO, "--task", "ch1") for _ in range(2)]
    await_ready(offline.project, 2)
    write(offline.project / "go", "")
    finish(*both)
    assert kinds(offline) == [DUPLICATE]
    shown = offline.nestguard("audit").stdout
    assert all(f"run {each.id}: " in shown for each in ledger_runs(offline))
    assert offline.nestguard("audit", "--since", "2999-01-01").returncode == 0


def test_retries_by_hand_count_only_against_a_limit(offline):
    finish(sh(offline, "for n in 1 2 3; do nestguard exec --label c -- false; done"))
    assert kinds(offline, "--max-attempts", "3") == kinds(offline) == []
    assert kinds(offline, "--max-attempts", "2") == [ATTEMPTS]


def test_a_partial_child_under_an_ok_parent_is_a_finding(offline):
    finish(sh(offline, "true"))
    [parent] = ledger_runs(offline)
    late = {
        "id": "late",
        "task": "t",
        "ancestor_ids": (parent.id,),
        "verdict": partial(Cause.TURNS, ""),
    }
    with Ledger() as ledger:
        runs.insert(ledger, parent._replace(**late))
    assert kinds(offline) == [PARTIAL]


def test_a_task_marked_done_by_a_run_that_was_cut_short_is_a_finding(offline):
    work = bash("nestguard task claim && nestguard task move a --from claimed --to done")
    prompt = offline.api.script("w", work, bash("true"), say("never said"))
    with Board() as board:
        board.add("a")
        assert run(offline, "w", prompt, claude=["--max-turns", "1"]).returncode == 3
        assert kinds(offline) == [PARTIAL]
        board.move("a", "done", "open")
        assert kinds(offline) == []
        board.claim()
        finish(sh(offline, "nestguard status partial", "--task", "a"))
        board.move("a", "claimed", "done")
    assert kinds(offline) == [PARTIAL]


def test_a_claim_that_was_taken_away_is_doubled_only_if_its_holder_went_on(offline):
    with Board() as owner, Board(agent="ann") as ann, Board(agent="bob") as bob:
        owner.add("a")
        ann.claim()
        owner.move("a", "claimed", "open")
        bob.claim()
        bob.move("a", "claimed", "done")
        assert kinds(offline) == []
        assert ann.move("a", "claimed", "done").result == "already"
    assert kinds(offline) == [DUPLICATE]


@pytest.mark.parametrize(
    ("afterwards", "expected"),
    [
        ("true", [STALE]),
        ("echo x | nestguard workspace put summary; false", [STALE]),
        ("nestguard workspace get plan", []),
        ("echo x | nestguard workspace put plan --if-version 1", []),
    ],
)
def test_work_on_a_replaced_file_is_stale(offline, afterwards, expected):
    workspace = Workspace("ws")
    workspace.put("plan", "old")
    script = f"nestguard workspace get plan; {AWAIT_GO}; {afterwards}"
    reader = sh(offline, f"export NESTGUARD_WORKSPACE=ws; {script}")
    await_ready(offline.project, 1)
    workspace.put("plan", "new")
    write(offline.project / "go", "")
    finish(reader)
    assert kinds(offline) == expected


def test_a_saved_answer_is_a_newer_version(offline):
    Workspace("ws").put("plan/plan", "old")
    reader = sh(offline, f"NESTGUARD_WORKSPACE=ws nestguard workspace get plan/plan; {AWAIT_GO}")
    await_ready(offline.project, 1)
    run(offline, "plan", "hi", "--workspace", "ws", env=stand_in(offline))
    write(offline.project / "go", "")
    finish(reader)
    assert kinds(offline) == [STALE]


def test_the_audit_of_one_tree_does_not_grow_with_the_ledger(tmp_path):
    fill = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "big_ledger.py"))["fill"]
    steps = []
    for count in (100, 1000):
        fill(str(tmp_path / str(count)), count, days=count)
        with Ledger(str(tmp_path / str(count))) as ledger:
            root, taken = runs.named(ledger, None), []
            ledger._db.set_progress_handler(functools.partial(taken.append, 1), 100)
            assert list(ledger_lines(ledger, root))
        steps.append(len(taken))
    assert steps[1] < 2 * steps[0] + 30
