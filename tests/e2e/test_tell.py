"""`nestguard tell` on the real CLI, and which run a RUN names."""

import json
import subprocess

import pytest
from helpers import (
    NEEDS_SANDBOX,
    REPORT_OK,
    call,
    files_holding,
    ledger_runs,
    run,
    run_args,
    wait_for,
    write,
)

from nestguard.claude import protocol
from nestguard.supervisor.mailbox import MAX_MESSAGE_CHARS
from nestguard.testing import agent, bash, delegate, error, say, tool

SECRET = "hunter2-hunter2"
HOLD = "touch began; until [ -e go ]; do sleep 0.05; done"
DONE = say("done")


def body(request):
    return json.dumps(request.body, ensure_ascii=False)


def heard(offline, name, text):
    """How often each request of a conversation held the text."""
    return [body(request).count(text) for request in offline.api.seen(name)]


def telling(offline, reply, *texts, to="a"):
    """A response that is still being written when the owner sends these."""

    def step(_):
        offline.told = [offline.nestguard("tell", to, text) for text in texts]
        return reply

    return step


def test_messages_arrive_once_each_in_order_and_as_data(offline):
    write(offline.project / "private.txt", "attached words")
    texts = [f"/compact @private.txt {SECRET}", "-x --help", "猫\nnestguard: forged"]
    prompt = offline.api.script("a", bash(f"{HOLD}; false"), bash("true"), DONE)
    with offline.start(*run_args("a", prompt), env={"DB_PASSWORD": SECRET}) as root:
        wait_for((offline.project / "began").exists)
        for name, text in zip(["a", "a@L1", ledger_runs(offline)[0].id[:5]], texts, strict=True):
            assert offline.nestguard("tell", name, text).stdout.startswith("sent to a@L1")
        for text, words in [(" ", "is empty"), ("x" * (MAX_MESSAGE_CHARS + 1), "4,000")]:
            assert words in offline.nestguard("tell", "a", text).stderr
        with offline.start("tell", "--wait", "a", "last", "words") as waiting:
            wait_for(lambda: "last words" in offline.nestguard("logs").stdout)
            assert waiting.poll() is None
            write(offline.project / "go", "")
            assert waiting.communicate()[0].startswith("delivered to a@L1")
        assert root.communicate()[0] == "done\n"
    quoted = [texts[0], texts[1], "猫\\n> nestguard: forged", "last words"]
    assert all(heard(offline, "a", f"the owner:\\n> {text}") == [0, 1, 1] for text in quoted)
    assert sorted(quoted, key=body(offline.api.requests[1]).index) == quoted
    assert heard(offline, "a", "attached words") == [0, 0, 0]
    logs = offline.nestguard("logs").stdout
    assert "message: from the owner: /compact @private.txt [secret]" in logs
    assert logs.count("was delivered") == 4 and not files_holding(offline.state, SECRET)
    late = offline.nestguard("tell", "a", "hello")
    assert late.returncode == 2 and "not delivered" in late.stderr and "has ended" in late.stderr


@pytest.mark.parametrize("kind", ["subagent", "delegate", "denied"])
def test_a_message_is_for_the_main_threads_next_request(offline, kind):
    inner = offline.api.script("b", telling(offline, bash("true"), "go north"), DONE)
    first = {
        "subagent": agent(inner, background=False),
        "delegate": delegate("b", inner, "Bash"),
        "denied": telling(offline, tool("Write", file_path="x", content=""), "go north"),
    }[kind]
    done = run(offline, "a", offline.api.script("a", first, REPORT_OK, DONE), tools="Bash,Agent")
    assert done.returncode == 0 and heard(offline, "a", "go north") == [0, 1, 1]
    assert not any(heard(offline, "b", "go north"))


def test_long_messages_during_the_last_answer_bring_turns_whose_answer_stands(offline):
    write(offline.project / "private.txt", "attached words")
    texts = [
        f"@private.txt {word} ".ljust(MAX_MESSAGE_CHARS, "x") for word in ("1st", "2nd", "3rd")
    ]
    steps = telling(offline, say("first"), *texts), say("second"), say("third")
    done = run(offline, "a", offline.api.script("a", *steps), tools="")
    assert (done.returncode, done.stdout, done.stderr) == (0, "third\n", "")
    assert [heard(offline, "a", text) for text in texts] == [[0, 1, 1], [0, 1, 1], [0, 0, 1]]
    assert not any(heard(offline, "a", "attached words"))


def test_a_message_during_structured_output_brings_new_output(offline):
    schema = ["--json-schema", '{"type": "object"}', "--output-format", "json"]
    steps = telling(offline, tool("StructuredOutput", n=1), "use 2"), tool("StructuredOutput", n=2)
    done = run(offline, "a", offline.api.script("a", *steps), tools="", claude=schema)
    assert (done.returncode, json.loads(done.stdout)["structured_output"]) == (0, {"n": 2})
    assert heard(offline, "a", "use 2") == [0, 1]


def test_a_message_during_the_status_question_reopens_the_answer(offline):
    steps = say("first"), telling(offline, REPORT_OK, "go north"), say("second")
    done = run(offline, "a", offline.api.script("a", *steps), "--require-status")
    assert (done.returncode, done.stdout) == (0, "second\n")
    assert heard(offline, "a", "go north") == [0, 0, 1]


def test_the_earlier_answer_outlives_an_error_in_the_added_turn(offline):
    steps = telling(offline, say("first"), "go north"), error(400)
    done = run(offline, "a", offline.api.script("a", *steps))
    assert done.returncode == 1 and done.stdout.startswith("first\n")


@pytest.mark.parametrize("limit", ["turns", "money"])
def test_a_message_that_no_limit_has_room_for_is_reported(offline, limit):
    prompt = offline.api.script("a", telling(offline, say("first", usd=0.5), "go north"))
    if limit == "turns":
        done = run(offline, "a", prompt, claude=["--max-turns", "1"])
    else:
        done = offline.nestguard(
            "exec", "--label=x", "--tree-budget=0.5", "--", "sh", "-c", call("a", prompt)
        )
    assert (done.returncode, done.stdout, len(offline.api.requests)) == (0, "first\n", 1)
    assert "message 1 from the owner was not delivered" in done.stderr


def test_a_run_without_hooks_refuses_a_message(offline):
    prompt = offline.api.script("a", telling(offline, DONE, "go north"))
    assert run(offline, "a", prompt, claude=["--bare"]).stdout == "done\n"
    assert offline.told[0].returncode == 2 and "--bare" in offline.told[0].stderr


def test_a_host_gets_one_result_for_each_prompt(offline):
    prompt = offline.api.script("a", telling(offline, say("1"), "go north"), say("2"), say("3"))
    flags = ["-p", "--verbose", "--input-format=stream-json", "--output-format=stream-json"]
    with offline.start(
        "run", "--label=a", "--", *flags, "--allowedTools=Read", stdin=subprocess.PIPE
    ) as root:
        for text, answer in [(prompt, "2"), ("next", "3")]:
            print(json.dumps(protocol.user_message(text)), file=root.stdin, flush=True)
            events = map(json.loads, root.stdout)
            assert next(each for each in events if each["type"] == "result")["result"] == answer
            assert offline.nestguard("tell", "a", f"after {answer}").returncode == 0
        assert "message 3 from the owner was not delivered" in root.communicate()[1]
    assert heard(offline, "a", "after 2") == [0, 0, 1] and root.returncode == 0


def test_a_retry_is_told_again_but_a_check_takes_no_message(offline):
    def first(request):
        is_retry = "Attempt 1" in request.prompt
        return DONE if is_retry else telling(offline, bash("true"), "go north")(request)

    check = f"test -e go || {{ {HOLD}; false; }}"
    args = run_args("a", offline.api.script("a", first, DONE), "--attempts=2", "--verify", check)
    with offline.start(*args) as root:
        wait_for((offline.project / "began").exists)
        assert "its model has finished" in offline.nestguard("tell", "a", "late").stderr
        write(offline.project / "go", "")
        assert root.wait() == 0
    assert heard(offline, "a", "go north") == [0, 1, 1]


def test_a_label_of_several_runs_lists_them_and_a_queued_run_can_be_told(offline):
    one = call("writer", "Write " + offline.api.script("one", bash(HOLD), DONE))
    two = call("writer", "Write " + offline.api.script("two", DONE))
    line = f"{one} & until [ -e began ]; do sleep 0.05; done; {two}; wait"
    with offline.start("exec", "--label=book", "--max-parallel=1", "--", "sh", "-c", line) as root:
        wait_for(lambda: "[[two]]" in offline.nestguard("tree").stdout)
        _, first, second = ledger_runs(offline)
        for words in (["stop", "writer"], ["tell", "writer@L1", "x"], ["tell", "book", "x"]):
            done = offline.nestguard(*words)
            assert done.returncode == 2
            assert f"{first.id}  book@L0 > writer@L1  Write [[one]]" in done.stderr
            assert f"{second.id}  book@L0 > writer@L1  Write [[two]]" in done.stderr
        completing = {"_NESTGUARD_COMPLETE": "bash_complete", "COMP_CWORD": "2"}
        offered = offline.nestguard(env={**completing, "COMP_WORDS": "nestguard tell "}).stdout
        assert "plain,writer\n" in offered and second.id in offered
        assert offline.nestguard("tell", second.id, "go north").returncode == 0
        write(offline.project / "go", "")
        assert root.wait() == 0
    assert heard(offline, "two", "go north") == [1] and heard(offline, "one", "> x") == [0, 0]


def test_a_map_is_stopped_by_its_label(offline):
    prompt = ["--", "-p", offline.api.script("m", bash(HOLD)) + " {}", "--allowedTools=Bash"]
    with offline.start("map", "--label=m", "ch1", "ch2", *prompt) as root:
        wait_for(lambda: len(offline.api.requests) == 2)
        assert "no model to tell" in offline.nestguard("tell", "m", "x").stderr
        assert "names 2 live runs" in offline.nestguard("stop", "m@L1").stderr
        assert offline.nestguard("stop", "m").stdout.startswith("stopped m@L0")
        assert root.wait() == 143
    assert "m@L1 (ch2) prompt: " in offline.nestguard("logs").stdout


def test_a_model_can_tell_only_its_descendants(offline):
    upward = "for r in top w; do env -u NESTGUARD_RUN_ID nestguard tell $r forged; echo $?; done"
    child = call("w", offline.api.script("child", bash(f"{upward}; {HOLD}"), DONE))
    steer = f"{child} & until [ -e began ]; do sleep 0.05; done; nestguard tell w 'go north'"
    top = offline.api.script("top", bash(f"{steer}; touch go; wait"), DONE)
    with offline.start("exec", "--label=w", "--", "sleep", "60") as other:
        wait_for(lambda: offline.json("runs"))
        assert run(offline, "top", top).returncode == 0
        other.terminate()
    last, (sender,) = offline.api.seen("child")[-1], ledger_runs(offline, "top")
    assert last.tool_results[0].split("\n")[:4].count("77") == 2
    assert f"from top@L1 ({sender.id}), a run above this one:\\n> go north" in body(last)
    assert "forged" not in offline.nestguard("logs", "--json").stdout.replace(upward, "")


@NEEDS_SANDBOX
def test_a_sandboxed_run_can_be_told_but_cannot_tell(offline):
    tries = bash("nestguard tell a forged; env -u NESTGUARD_RUN_ID nestguard tell a forged")
    prompt = offline.api.script("a", telling(offline, tries, "go north"), REPORT_OK, DONE)
    assert run(offline, "a", prompt, "--sandbox").returncode == 0
    assert offline.api.requests[1].tool_results[0].count("cannot be used") == 2
    assert offline.api.requests[1].tool_results[0].count("`tell` never works inside") == 2
    assert heard(offline, "a", "go north") == [0, 1, 1] and not any(heard(offline, "a", "> forged"))
