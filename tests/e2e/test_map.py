"""Fan-out: nothing is done twice, lost, or counted as done when it was not."""

import asyncio
import json
import os
import pty
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from helpers import (
    call,
    configure,
    ledger_runs,
    processes,
    recorded_usd,
    run,
    stand_in,
    wait_for,
    write,
)

import nestguard
from nestguard import RunFailed, run_child, run_children
from nestguard.testing import bash, error, say, stall, tool


def map_args(*options, prompt="Edit {}", tools="Read", claude=()):
    return [
        "map",
        "--label",
        "book",
        *options,
        "--",
        "-p",
        prompt,
        "--allowedTools",
        tools,
        *claude,
    ]


def prompts(offline):
    return sorted(request.prompt for request in offline.api.requests if request.step == 0)


def items(offline):
    return [each for each in ledger_runs(offline) if each.kind == "claude"]


def test_items_come_from_arguments_stdin_or_a_file(offline):
    write(offline.project / "list.txt", "e\n")
    done = offline.nestguard(*map_args("a", "第二章", "--jobs", "1"))
    assert (done.returncode, done.stdout) == (0, "== a: OK\nok\n== 第二章: OK\nok\n")
    assert done.stderr == "nestguard: book: 2 items, 1 at a time, at most $3.00 each, from $10.00\n"
    assert offline.nestguard(*map_args(), input="c\r\n\r\n d \r\nc").returncode == 0
    assert offline.nestguard(*map_args("--items", "list.txt")).returncode == 0
    assert prompts(offline) == ["Edit a", "Edit c", "Edit d", "Edit e", "Edit 第二章"]
    assert {each.key for each in items(offline)} == {"book@L1"}


def test_an_item_is_data_wherever_it_is_filled_in(offline):
    hostile = ["--help $(touch pwned) `touch pwned`", 'it\'s; touch pwned "{}"', "../../out"]
    write(offline.project / "i.jsonl", "\n".join(json.dumps({"t": each}) for each in hostile))
    options = ["--items", "i.jsonl", "--workspace", "ws", "--status-file", "st/{t}"]
    options += ["--verify", "printf '%s\\n' {t} \"{t}\" '{t}' >> checked", "--jobs", "1"]
    done = offline.nestguard(*map_args(*options, prompt='{t} {"k": {x}}'))
    assert done.returncode == 0
    assert prompts(offline) == sorted(f'{each} {{"k": {{x}}}}' for each in hostile)
    assert (offline.project / "checked").read_text().splitlines() == [
        x for x in hostile for _ in "123"
    ]
    assert {path.name for path in offline.project.iterdir()} == {"i.jsonl", "ws", "st", "checked"}
    assert len(list((offline.project / "ws/book").iterdir())) == 3 == len(os.listdir("st"))


def test_resume_runs_only_the_items_that_are_left(offline):
    options = ["a", "b", "c", "--verify", "test {} != b -o -e fixed"]
    done = offline.nestguard(*map_args(*options))
    assert done.returncode == 1 and len(offline.api.requests) == 3
    assert done.stdout.splitlines()[-1].startswith("nestguard: book@L1: FAILED: b: exit 1")
    assert done.stdout.endswith("(1 of 3 items are not OK)\n") and "also:" not in done.stderr
    (offline.project / "fixed").touch()
    resumed = offline.nestguard(*map_args("--resume", *options))
    assert (resumed.returncode, resumed.stdout.count("\nok\n")) == (0, 3)
    assert prompts(offline)[1:] == ["Edit b", "Edit c"]
    assert offline.nestguard(*map_args("--resume", *options)).returncode == 0
    assert offline.nestguard(*map_args("--resume", "a", prompt="Cut {}")).returncode == 0
    assert len(offline.api.requests) == 4


def test_an_older_maps_successes_do_not_count_for_a_resume(offline):
    offline.nestguard(*map_args("a", "b"))
    offline.nestguard(*map_args("a", "b", "--jobs=1", "--fail-fast", "--verify", "false {}"))
    assert len(offline.api.requests) == 3
    offline.nestguard(*map_args("a", "b", "--resume"))
    assert len(offline.api.requests) == 5


def test_fail_fast_stops_those_at_work(offline):
    offline.api.script("slow", stall())
    offline.api.script("bad", lambda _: wait_for(lambda: offline.api.seen("slow")) and error(400))
    done = offline.nestguard(
        *map_args("slow", "bad", "later", "-j2", "--fail-fast", prompt="[[{}]]")
    )
    assert done.returncode == 1 and "== later: PARTIAL: not started" in done.stdout
    assert sorted(each.verdict.outcome for each in items(offline)) == ["failed", "partial"]


def test_a_map_keeps_to_the_budget_that_it_announces(offline):
    offline.api.script("", bash("true", usd=0.1))
    options = [*"abcdef", "--jobs", "2", "--tree-budget", "1", "--max-runs", "5"]
    done = offline.nestguard(*map_args(*options, tools="Bash"))
    assert "at most $1.00 each" in done.stderr.splitlines()[0]
    assert "cannot fit the 5 runs" in done.stderr and "cannot fit the budget" in done.stderr
    assert done.returncode == 3 and 1 <= offline.api.billed_usd == recorded_usd(offline) <= 1.2


@pytest.mark.parametrize(
    ("args", "code", "words"),
    [
        (map_args("a", prompt="no item"), 2, "does not use the item"),
        (map_args("a", "b", "--status-file", "S"), 2, "share a --status-file"),
        (map_args("a b", "--verify", "sh -c 'cat {}'"), 2, "read as code"),
        (map_args("a", "--jobs", "0"), 2, "--jobs"),
        (map_args("--items", "none.txt"), 2, "cannot read none.txt"),
        (map_args("a", "--workspace", "ws", "--phase", "../x"), 2, "not a folder name"),
        (map_args("a", "--phase", "x"), 2, "--workspace DIR"),
        (map_args("a", "--max-depth", "0"), 75, "depth=0 >= max=0"),
        (["map", "--label", "book", "a", "--", "-p", "{}"], 77, "no tool list"),
        (map_args(*"abcde", "--dry-run"), 0, "5 items, 5 at a time, at most $3.00 each"),
        (map_args("a", "--dry-run"), 0, "prompt:     Edit a"),
        (map_args("a),Bash,Edit(b", tools="Edit({})"), 2, "cannot be used in a tool rule"),
    ],
)
def test_nothing_is_spent_on_a_map_that_cannot_work(offline, args, code, words):
    done = offline.nestguard(*args)
    assert (done.returncode, offline.api.requests) == (code, []) and words in done.stdout


def test_a_models_resumed_map_resolves_its_failure(offline):
    command = shlex.join(["nestguard", *map_args("a", "b", "--resume", "--verify", "ls {}")])
    (offline.project / "a").touch()
    prompt = offline.api.script("root", bash(command), say("fine"))
    assert (
        "root@L1 > book@L2: FAILED: b: " in run(offline, "root", prompt, tools="Bash,Read").stdout
    )
    offline.api.script("root", bash(command), bash("touch b"), bash(command), say("fine"))
    assert run(offline, "root", prompt, tools="Bash,Read").returncode == 0


def test_json_output_is_item_lines_followed_by_the_total(offline):
    done = offline.nestguard(*map_args("a", "--json"))
    item, whole = map(json.loads, done.stdout.splitlines())
    assert (item["result"], item["nestguard"]["item"], whole["total_cost_usd"]) == ("ok", "a", 0.01)


def test_a_terminal_shows_progress(offline):
    ours, theirs = pty.openpty()
    with offline.start(*map_args("a", "b"), stderr=theirs, env={"TERM": "xterm"}) as process:
        shown = b""
        while b"OK, $0.02" not in shown:
            shown += os.read(ours, 4096)
        process.communicate()
    os.close(ours), os.close(theirs)
    assert b"2/2" in shown and b"$0.02 spent" in shown


@pytest.mark.timeout(280)
@pytest.mark.load
def test_a_killed_map_of_400_items_resumes_within_bounds(offline):
    write(offline.project / "i", "\n".join(map(str, range(400))))
    options = ["--items", "i", "--workspace", "ws", "--jobs", "4", "--resume"]
    args, env = map_args(*options), stand_in(offline, usd=0.001)
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}

    def memory_at(process, count):
        wait_for(lambda: len(list(offline.project.glob("ws/book/*.md"))) >= count, 250)
        return psutil.Process(process.pid).memory_info().rss

    with offline.start(*args, env=env, **quiet) as first:
        early, late = memory_at(first, 50), memory_at(first, 350)
        first.kill()
    assert late - early < 4 * 2**20
    wait_for(lambda: not processes(offline))
    assert offline.nestguard(*args, env=env).returncode == 0
    assert [(offline.project / f"ws/book/{n}.md").read_text() for n in range(400)] == [
        f"Edit {n}" for n in range(400)
    ]
    assert 400 <= len(items(offline)) <= 404


def test_attempts_tell_the_next_one_why_the_last_failed(offline):
    check = "echo x >> tries; test $(wc -l < tries) = 2 || { echo 3 tests fail; false; }"
    args = ["run", "--label", "a", "--attempts", "3", "--verify", check, "--", "-p", "--tools="]
    args += ["--session-id", "0a0ad5f4-21b0-4de0-9590-f29148fa9189"]
    done = offline.nestguard(*args, input="fix it")
    assert (done.returncode, done.stdout, done.stderr) == (0, "ok\n", "")
    first, second = (request.prompt for request in offline.api.requests)
    assert (
        first == "fix it" and second.startswith("fix it\n\nAttempt 1") and "3 tests fail" in second
    )
    assert [(each.key, each.attempt) for each in items(offline)] == [("a@L1", 1), ("a@L1", 2)]


def test_attempts_do_not_multiply_by_level(offline):
    child = call("b", "[[b]]", "--attempts", "3", "--verify", "false")
    offline.api.script("b", say("x"))
    done = run(offline, "a", offline.api.script("a", bash(child), say("fine")), "--attempts", "3")
    assert (done.returncode, len(offline.api.seen("b"))) == (1, 3)
    assert done.stdout.startswith("fine\nnestguard: a@L1 > b@L2: FAILED")


def test_attempts_share_one_budget(offline):
    configure(offline, "[jobs.c]\nattempts = 5\nverify = 'false'\ntree_usd = 1")
    assert run(offline, "c", offline.api.script("c", say("x", usd=0.4))).returncode == 1
    assert len(offline.api.seen("c")) == 2


def test_a_run_that_changed_protected_files_is_not_retried(offline):
    write(offline.project / "SPEC", "x")
    prompt = offline.api.script("a", bash("sh -c 'echo y > SPEC'"), say("fine"))
    assert run(offline, "a", prompt, "--attempts", "2", "--protect", "SPEC").returncode == 1
    assert len(items(offline)) == 1


def test_run_children_returns_the_results_of_a_map(offline):
    offline.api.script("b", error(400))
    batch = run_children(
        "book", "[[{name}]]", [{"name": n} for n in "abc"], allowed_tools=[], jobs=2
    )
    assert [(each.item, each.ok) for each in batch] == [("a", True), ("b", False), ("c", True)]
    assert (batch.ok, batch.total.subtree_cost_usd) == (False, 0.02)
    with pytest.raises(RunFailed, match="book@L1: FAILED: b: API Error"):
        batch.raise_for_status()


@pytest.mark.parametrize("many", [False, True])
def test_cancelling_the_async_forms_stops_the_branch(offline, many):
    offline.api.script("a", bash("sleep 600"))

    async def main():
        assert (await nestguard.run_child_async("quick", "hi", allowed_tools=[])).text == "ok"
        start = nestguard.run_children_async if many else nestguard.run_child_async
        task = asyncio.create_task(
            start("a", "[[a]] {}", *[["x", "y"]] * many, allowed_tools="Bash")
        )
        await asyncio.to_thread(wait_for, lambda: len(offline.api.seen("a")) == 1 + many)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert processes(offline) == []

    asyncio.run(main())
    assert {each.verdict.reason for each in ledger_runs(offline, "a")} == {
        "stopped by cancellation"
    }


def test_all_calls_inside_a_tree_block_share_one_budget(offline):
    prompt = offline.api.script("a", say("x", usd=0.25))
    with (
        pytest.raises(RunFailed, match="nightly@L0 > c@L1: PARTIAL"),
        nestguard.tree("nightly", tree_budget=0.9) as tree,
    ):
        assert run_child("a", prompt, allowed_tools=[]).ok
        with ThreadPoolExecutor() as pool:
            assert pool.submit(run_child, "b", prompt, allowed_tools=[]).result().ok
        assert run(offline, "shell", prompt).returncode == 0
        assert run_child("c", prompt, allowed_tools=[]).exit_code == 75
    assert {each.tree for each in ledger_runs(offline)} == {tree.run_id}
    assert tree.result.subtree_cost_usd == 0.75
    assert run_child("after", "hi", allowed_tools=[]).ok


def test_a_tree_that_has_timed_out_refuses_later_calls(offline):
    with nestguard.tree("nightly", timeout=1.5, check=False) as tree:
        assert run_child("a", offline.api.script("a", stall()), allowed_tools=[]).exit_code == 124
        wait_for(lambda: ledger_runs(offline)[0].stop)
        assert not run_child("b", "hi", allowed_tools=[]).ok and not offline.api.seen("")
    assert tree.result.exit_code == 124


def test_an_exception_fails_the_tree(offline):
    with pytest.raises(ZeroDivisionError), nestguard.tree("t") as tree:
        print(1 / 0)
    assert "ZeroDivisionError" in tree.result.reason
    assert [each.verdict.code for each in ledger_runs(offline)] == [1]


def test_killing_a_script_stops_its_tree(offline):
    offline.api.script("a", bash("sleep 600"))
    program = (
        "from nestguard import *\nwith tree('k'): run_child('a', '[[a]]', allowed_tools='Bash')"
    )
    with subprocess.Popen([sys.executable, "-c", program]) as host:
        wait_for(lambda: offline.api.requests)
        host.kill()
    wait_for(lambda: not processes(offline))
    assert [each.verdict.code for each in ledger_runs(offline)] == [137, 137]


def test_each_worker_can_be_given_only_its_own_file(offline):
    def writes(name):
        return lambda request: tool("Write", file_path=name, content=request.prompt)

    offline.api.script("", writes("a.md"), writes("b.md"), bash("true"), say("done"))
    offline.nestguard(*map_args("a.md", "b.md", tools="Edit({}),Bash(true)"))
    assert [(offline.project / name).read_text() for name in ("a.md", "b.md")] == [
        "Edit a.md",
        "Edit b.md",
    ]


def test_a_maps_notification_holds_its_answers(offline):
    configure(offline, '[notify]\non = "always"\ncommand = "cat > message"')
    offline.nestguard(*map_args("a", "b", "--jobs=1"))
    assert "a: OK\nok\n\nb: OK\nok" in (offline.project / "message").read_text()


def test_a_repeated_item_gets_a_result_for_each_time_it_is_given(offline):
    offline.api.script("", lambda request: say(request.prompt))
    batch = run_children("m", "{}", ["a", "b", "a"], allowed_tools=[])
    assert [each.text for each in batch] == ["a", "b", "a"] and len(offline.api.requests) == 2


def test_an_item_whose_child_fails_keeps_its_own_answer(offline):
    configure(offline, '[notify]\ncommand = "cat > message"')
    offline.api.script("child", say("the child's words"))
    failing = call("child", "[[child]]", "--verify", "false")
    offline.api.script("", bash(failing), say("the item's words"))
    assert offline.nestguard(*map_args("a", tools="Bash")).returncode == 1
    assert "a: FAILED\nthe item's words" in (offline.project / "message").read_text()


def test_the_warning_names_the_limit_that_the_items_cannot_fit(offline):
    (offline.project / "nestguard.toml").write_text("[limits]\ndaily_usd = 0.5")
    done = offline.nestguard("map", "--label", "m", "a", "b", "--", "-p", "{}", "--tools=")
    assert "(raise daily_usd, or --resume later)" in done.stderr
