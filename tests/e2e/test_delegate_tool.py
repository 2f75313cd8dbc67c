"""A model starts children with a tool, which its own supervisor runs."""

import json
import threading

import pytest
from helpers import (
    call,
    configure,
    files_holding,
    give_secret,
    ledger_events,
    ledger_runs,
    processes,
    recorded_usd,
    run,
    run_args,
    script,
    wait_for,
    write,
)

from nestguard.testing import agent, bash, delegate, say, stall, together, tool

DELEGATE = "mcp__nestguard__delegate"
DONE = say("done")


def manage(offline, *steps, options=(), tools=DELEGATE, **how):
    return run(offline, "boss", offline.api.script("boss", *steps), *options, tools=tools, **how)


def results(offline, name="boss"):
    return offline.api.seen(name)[-1].tool_results


@pytest.mark.parametrize(
    ("tools", "options", "claude", "offered"),
    [
        (DELEGATE, [], [], True),
        ("Bash", [], [], True),
        ("Read,Bash(nestguard run *)", [], [], True),
        ("Read,Bash(nestguard run --label one *)", [], [], False),
        ("Read", ["--delegate-tools", "Bash"], [], False),
        (DELEGATE, ["--max-depth", "1"], [], False),
        ("Bash", [], ["--disallowedTools", "Bash(nestguard *)"], False),
        ("Bash", [], ["--disallowedTools", DELEGATE], False),
        ("Bash", [], ["--permission-mode", "plan"], False),
    ],
)
def test_it_is_offered_where_the_list_allows_it_and_a_level_is_left(
    offline, tools, options, claude, offered
):
    manage(offline, delegate("w", "hi"), DONE, options=options, tools=tools, claude=claude)
    assert (DELEGATE in offline.api.requests[0].tools) == offered
    assert len(ledger_runs(offline, "w")) == offered


def test_a_manager_needs_no_other_tool(offline):
    text = 'it\'s "$HOME" `x`\n-p \\ 日本語'
    work = tool("Write", file_path="out.md", content="x"), say(text)
    prompt = f"{offline.api.script('w', *work)} {text}"
    steps = delegate("w", prompt, "Write"), DONE
    done = manage(offline, *steps, options=["--delegate-tools", "Write"])
    assert (done.returncode, done.stdout, done.stderr) == (0, "done\n", "")
    boss, child = ledger_runs(offline)
    assert results(offline) == [f"w@L2: OK\ncost: $0.02; task ID: {child.task}\n\n{text}"]
    assert offline.api.seen("w")[0].prompt == prompt
    assert (child.parent, child.supervisor_pid) == (boss.id, boss.supervisor_pid)
    assert (offline.project / "out.md").exists()
    assert recorded_usd(offline) == pytest.approx(offline.api.billed_usd)


@pytest.mark.parametrize(("limit", "together_at_most"), [(12, 12), (2, 2)])
def test_calls_in_one_turn_run_together_up_to_max_parallel(offline, limit, together_at_most):
    gathered = threading.Barrier(together_at_most, timeout=30)
    offline.api.script("w", lambda request: [gathered.wait(), DONE][1])
    calls = [delegate("w", f"[[w]] {n}") for n in range(max(4, limit))]
    done = manage(
        offline,
        together(*calls),
        DONE,
        options=["--max-parallel", str(limit), "--tree-budget", "30"],
    )
    assert done.returncode == 0, done.stderr
    children = ledger_runs(offline, "w")
    at_work = [sum(c.started <= each.started < c.ended for c in children) for each in children]
    assert max(at_work) == together_at_most


def test_a_failure_reaches_the_top_through_both_ways_of_delegating(offline):
    offline.api.script("c", delegate("d", "hi", verify="echo 3 tests failed; exit 1"), DONE, DONE)
    offline.api.script("b", bash(call("c", "[[c]]")), DONE, DONE)
    steps = delegate("b", "[[b]]", "Bash"), DONE, DONE
    done = manage(offline, *steps, tools="Bash", options=["--max-depth", "4"])
    assert done.returncode == 1 and "boss@L1 > b@L2 > c@L3 > d@L4: FAILED" in done.stderr
    assert "3 tests failed" in results(offline)[0].splitlines()[0]


def test_a_retry_with_the_task_id_resolves_a_failure(offline):
    def retry(request):
        task = request.tool_results[-1].split("task ID: ")[1].split()[0]
        return delegate("w", "in other words", task=task)

    offline.api.script("w", tool("mcp__nestguard__status", status="failed"), DONE)
    done = manage(offline, delegate("w", "[[w]]", "Read"), retry, DONE, tools=f"Read,{DELEGATE}")
    assert (done.returncode, len(ledger_runs(offline, "w"))) == (0, 2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"allowed_tools": ["Bash"]}, "Bash is not within the parent's tools"),
        ({"allowed_tools": None}, "no tool list was given"),
        ({"allowed_tools": [1]}, "allowed_tools must be a list of strings"),
        ({"verify": "touch gained"}, "is not within the parent's Bash rules"),
        ({"timeout": "soon"}, "timeout"),
        ({"max_budget_usd": True}, "max_budget_usd must be a number"),
        ({"cwd": "/"}, "delegate has no argument cwd"),
    ],
)
def test_a_wrong_call_is_refused_and_recorded(offline, arguments, words):
    done = manage(offline, delegate("w", "[[w]]", **arguments), DONE, DONE)
    assert done.returncode == 3 and "w@L2: PARTIAL: refused" in done.stderr
    assert words in results(offline)[0] and not offline.api.seen("w")


def test_a_prompt_cannot_attach_what_the_parent_could_not_read(offline):
    secret = write(offline.home / "secret.txt", "hidden words")
    manage(offline, delegate("w", f"Read @{secret}"), DONE, DONE)
    assert "beyond the parent's permissions" in results(offline)[0]


def test_a_label_gets_its_role_and_the_description_lists_it(offline):
    configure(
        offline,
        '[jobs.editor]\nallowed_tools = ["Read"]\nresponsibilities = ["Fix the typos"]\n'
        'verify = "touch checked"\n[jobs.backup]\ncommand = "true"\n',
    )
    steps = delegate("editor", "[[w]]", allowed_tools=None), DONE
    assert manage(offline, *steps, options=["--delegate-tools", "Read"]).returncode == 0
    (offered,) = [t for t in offline.api.requests[0].body["tools"] if t["name"] == DELEGATE]
    assert offered["description"].endswith("\n- editor: Fix the typos")
    assert "Fix the typos" in json.dumps(offline.api.seen("w")[0].body["system"])
    assert (offline.project / "checked").exists()


def test_a_child_gets_its_parents_folder_variables_and_login(offline):
    (offline.project / "sub").mkdir()
    token = script(offline.home / "token", "echo sk-ant-api03-fetched-key")
    job = f'cwd = "sub"\ntoken_command = "{token}"\nenv = {{ TEAM = "blue" }}'
    configure(offline, f"[jobs.boss]\n{job}")
    offline.api.script("w", bash("echo $TEAM ${PWD##*/}"), DONE)
    assert manage(offline, delegate("w", "[[w]]", "Bash"), DONE, tools="Bash").returncode == 0
    assert results(offline, "w") == ["blue sub"]
    assert {each.headers["x-api-key"] for each in offline.api.requests} == {
        "sk-ant-api03-fetched-key"
    }
    assert not files_holding(offline.state, "fetched-key")


@pytest.mark.parametrize("count", [7_000, 40_000])
def test_an_answer_comes_whole_or_as_a_path(offline, count):
    answer = "word " * count + "end"
    offline.api.script("w", say(answer))
    manage(offline, delegate("w", "[[w]]"), DONE)
    (result,) = results(offline)
    if count > 7_000:
        with open(result.split("The whole answer is in ")[1].splitlines()[0]) as file:
            result = file.read()
    assert result.endswith(answer)


def test_a_subagent_can_delegate(offline):
    offline.api.script("sub", delegate("w", "[[w]]"), DONE)
    done = manage(offline, agent("[[sub]]", background=False), DONE, tools=f"Agent,{DELEGATE}")
    assert done.returncode == 0 and results(offline, "sub")[0].startswith("w@L2: OK")


def test_no_timer_of_claude_codes_cuts_a_child_off(offline):
    timers = ("MCP_TOOL_TIMEOUT", "CLAUDE_CODE_MCP_TOOL_IDLE_TIMEOUT")
    timers += ("CLAUDE_CODE_SDK_MCP_TOOL_IDLE_TIMEOUT", "CLAUDE_CODE_MCP_AUTO_BACKGROUND_MS")
    offline.api.script("w", say("late", delay=2.5))
    done = manage(offline, delegate("w", "[[w]]"), DONE, env=dict.fromkeys(timers, "1000"))
    assert done.returncode == 0 and results(offline)[0].endswith("late")


def test_a_cancelled_call_stops_its_branch(offline):
    def cancel(request):
        wait_for(lambda: offline.api.seen("w"))
        task = request.tool_results[0].split("agentId: ")[1].split()[0]
        return tool("TaskStop", task_id=task)

    def answer(request):
        wait_for(lambda: ledger_runs(offline, "w")[0].ended)
        return DONE

    offline.api.script("w", stall())
    offline.api.script("sub", delegate("w", "[[w]]"), DONE)
    steps = agent("[[sub]]", background=True), cancel, answer, DONE, DONE
    done = manage(offline, *steps, tools=f"Agent,TaskStop,{DELEGATE}")
    assert "cancelled the call" in done.stderr and done.returncode == 1


@pytest.mark.parametrize("how", ["terminate", "kill"])
def test_the_supervisors_end_stops_and_settles_all_its_runs(offline, how):
    offline.api.script("w", bash("sleep 600", usd=0.05))
    offline.api.script("m", together(*(delegate("w", f"[[w]] {n}", "Bash") for n in "12")))
    offline.api.script("boss", delegate("m", "[[m]]", "Bash"))
    with offline.start(*run_args("boss", "[[boss]]")) as root:
        wait_for(lambda: sum(p.info["cmdline"][:1] == ["sleep"] for p in processes(offline)) == 2)
        getattr(root, how)()
    wait_for(lambda: all(each.ended for each in ledger_runs(offline)) and not processes(offline))
    assert [each.verdict.ok for each in ledger_runs(offline)] == [False] * 4
    assert recorded_usd(offline) == pytest.approx(offline.api.billed_usd)


@pytest.mark.parametrize(
    ("tools", "claude", "words"),
    [
        ("WebFetch", [], "no tool that reads files"),
        ("Read", ["--disallowedTools", "Read(.env)"], "a deny rule covers it"),
        ("Read", [], None),
    ],
)
def test_a_mention_attaches_only_what_the_parent_could_read(offline, tools, claude, words):
    write(offline.project / ".env", "the-hidden-value")
    prompt = offline.api.script("a", delegate("b", "The page says @.env"), DONE)
    done = run(offline, "a", prompt, tools=f"{tools},{DELEGATE}", claude=claude)
    was_sent = any("the-hidden-value" in json.dumps(each.body) for each in offline.api.requests)
    assert was_sent == (words is None)
    assert words is None or words in done.stdout


@pytest.mark.parametrize("source", ["claude's settings", "the job's env", "--settings"])
def test_a_secret_in_a_childs_prompt_is_not_stored_while_it_waits_or_is_refused(offline, source):
    secret = "hunter2-hunter2"
    flags = give_secret(offline, source, "boss", "DB_PASSWORD", secret)
    worker = offline.api.script("w", bash("until [ -e go ]; do sleep 0.05; done"), DONE)
    calls = [delegate(label, f"{worker} {secret}", allowed_tools=["Bash"]) for label in "ab"]
    refused = delegate("c", secret, allowed_tools=["WebFetch"])
    prompt = offline.api.script("boss", together(*calls, refused), DONE, DONE)
    with offline.start(*run_args("boss", prompt, "--max-parallel", "1", claude=flags)) as root:
        wait_for(lambda: ledger_events(offline, "waiting") and offline.api.seen("w"))
        wait_for(lambda: [each for each in ledger_runs(offline, "c") if each.ended])
        assert offline.nestguard("tree", "--json").stdout.count("]] [secret]") == 2
        assert not files_holding(offline.state, secret)
        write(offline.project / "go", "")
        root.wait()
    assert not files_holding(offline.state, secret)
