"""`nestguard continue` finishes a tree, and pays only for what is left."""

import json
import shutil
import subprocess
import sys

import pytest
from helpers import (
    call,
    configure,
    files_holding,
    give_secret,
    ledger_runs,
    processes,
    recorded_usd,
    run,
    run_args,
    script,
    wait_for,
    write,
)

from nestguard.testing import bash, delegate, say, stall, together, tool

DONE = say("done")
GIVE_UP = tool("mcp__nestguard__status", status="failed", reason="stuck")
SUCCEED = tool("mcp__nestguard__status", status="ok")


def go_on(offline, *args, **how):
    return offline.nestguard("continue", *args, **how)


def actions(offline):
    """By label, in the latest tree."""
    every = ledger_runs(offline)
    return {each.label: each.action for each in every if each.tree == every[-1].tree}


def last_words(request):
    return json.dumps(request.body["messages"][-3:])


def orchestrate(offline, text):
    script(offline.project / "go.sh", f"set -e\n{text}")
    return offline.nestguard("exec", "--label", "night", "--", "./go.sh")


def test_one_failed_leaf_of_eight_runs_costs_under_a_quarter_of_a_rerun(offline):
    api = offline.api
    api.script("w", say("chapter", usd=0.3))
    chapters = [
        delegate(f"w{n}", f"[[w]] {n}", verify=f"test {n} != 5 -o -f fix") for n in range(6)
    ]
    api.script("editor", together(*chapters, usd=0.3), DONE, DONE, say("edited"))
    api.script("boss", bash(call("editor", "[[editor]]"), usd=0.3), DONE, DONE, say("the book"))
    failed = run(offline, "boss", "[[boss]]")
    assert failed.returncode == 1
    first = api.billed_usd
    write(offline.project / "fix", "")

    preview = go_on(offline, "--dry-run").stdout
    assert [preview.count(word) for word in ("resumed", "kept", "checked again")] == [2, 5, 1]
    done = go_on(offline, "boss")
    assert (done.returncode, done.stdout) == (0, "the book\n"), done.stderr
    assert len(api.seen("w")) == 6 and api.billed_usd - first < first / 4
    assert "editor@L2: OK" in last_words(api.seen("boss")[-1])
    assert (actions(offline)["w0"], actions(offline)["w5"]) == ("kept", "checked again")
    assert recorded_usd(offline) == pytest.approx(api.billed_usd)
    assert "nothing to continue" in go_on(offline, "boss").stdout


def test_a_check_that_still_fails_resumes_the_session_and_can_be_continued_again(offline):
    prompt = offline.api.script("a", DONE, say("tried"), bash("touch made"), say("fixed"))
    assert run(offline, "a", prompt, "--verify", "ls made").returncode == 1
    assert go_on(offline).returncode == 1
    assert "No such file" in last_words(offline.api.requests[-1])
    assert go_on(offline, ledger_runs(offline)[0].id).stdout == "fixed\n"
    assert recorded_usd(offline) == pytest.approx(0.04)


@pytest.mark.parametrize(
    ("claude", "usd"), [(["--max-budget-usd", "0.4"], 0.5), (["--max-turns", "2"], 0.01)]
)
def test_a_run_that_met_a_limit_goes_on_where_it_was(offline, claude, usd):
    prompt = offline.api.script("a", bash("echo x >> once"), bash("true", usd=usd), DONE)
    assert run(offline, "a", prompt, claude=claude).returncode == 3
    assert go_on(offline).returncode == 0
    assert (offline.project / "once").read_text() == "x\n"
    assert recorded_usd(offline) == pytest.approx(offline.api.billed_usd)


@pytest.mark.parametrize("how", ["terminate", "kill"])
def test_a_tree_that_was_stopped_or_killed_is_finished(offline, how):
    api = offline.api
    api.script("slow", bash("sleep 600"), say("at last"), say("at last"))
    steps = delegate("quick", "[[quick]]"), delegate("slow", "[[slow]]", "Bash"), DONE, DONE
    with offline.start(*run_args("boss", api.script("boss", *steps))) as root:
        wait_for(lambda: any(p.info["cmdline"][:1] == ["sleep"] for p in processes(offline)))
        assert go_on(offline).returncode == 75
        getattr(root, how)()
    wait_for(lambda: all(each.ended for each in ledger_runs(offline)))
    done = go_on(offline)
    assert done.returncode == 0, done.stderr
    assert actions(offline) == {"boss": "resumed", "quick": "kept", "slow": "resumed"}
    assert "at last" in last_words(api.seen("boss")[-1]) and len(api.seen("quick")) == 1


def test_a_session_that_ended_before_its_prompt_was_saved_is_not_resumed(offline):
    assert run(offline, "a", offline.api.script("a", GIVE_UP, DONE)).returncode == 1
    (session,) = (offline.home / ".claude/projects").glob("*/*.jsonl")
    first = next(line for line in session.read_text().splitlines() if '"type":"user"' in line)
    session.write_text(first.replace("[[a]]", "[Request interrupted by user]") + "\n")
    offline.api.script("a", say("the work"))
    assert go_on(offline).stdout == "the work\n"


@pytest.mark.parametrize("damage", ["gone", "empty"])
def test_without_its_session_a_run_starts_afresh_and_keeps_its_children(offline, damage):
    offline.api.script("a", delegate("w", "[[w]]"), GIVE_UP, DONE)
    assert run(offline, "a", "[[a]]").returncode == 1
    for session in (offline.home / ".claude/projects").glob("*/*.jsonl"):
        session.unlink() if damage == "gone" else session.write_text("")
    offline.api.script("a", delegate("w", "[[w]]"), DONE)
    done = go_on(offline)
    assert done.returncode == 0 and "started afresh" in done.stderr
    assert len(offline.api.seen("w")) == 1


def test_a_reported_failure_stands_until_the_run_reports_ok(offline):
    prompt = offline.api.script("a", GIVE_UP, DONE, say("I still cannot"), DONE, SUCCEED, DONE)
    assert run(offline, "a", prompt).returncode == 1
    silent = go_on(offline)
    assert silent.returncode == 1 and "a@L1: FAILED: stuck" in silent.stderr
    assert go_on(offline).returncode == 0


def test_a_denial_that_stands_is_named_again(offline):
    prompt = offline.api.script("a", bash("touch made"), DONE)
    assert run(offline, "a", prompt, tools="Read").returncode == 77
    again = go_on(offline)
    assert again.returncode == 77 and "FAILED: denied Bash(touch made)" in again.stderr


def test_a_refused_child_gets_its_turn(offline):
    steps = delegate("a", "[[a]]"), delegate("b", "[[b]]"), DONE, DONE, DONE
    prompt = offline.api.script("boss", *steps)
    assert run(offline, "boss", prompt, "--max-runs", "2").returncode == 3
    assert go_on(offline).returncode == 0
    assert (len(offline.api.seen("a")), len(offline.api.seen("b"))) == (1, 1)


def test_a_call_that_cannot_be_made_again_still_counts(offline):
    prompt = offline.api.script("boss", bash("nestguard run --lable x -- -p hi"), DONE, DONE)
    assert run(offline, "boss", prompt).returncode == 3
    done = go_on(offline)
    assert done.returncode == 3 and "it was not continued" in done.stderr


def test_allow_grants_the_denied_run_one_rule_for_one_continuation(offline):
    api, attempt = offline.api, bash("touch made")
    api.script("w", attempt, DONE, DONE, say("I still cannot"), DONE, attempt, DONE)
    api.script(
        "boss", together(delegate("w", "[[w]]", "Bash(ls *)"), delegate("other", "hi")), DONE
    )
    tools = "Bash(ls *),mcp__nestguard__delegate"
    assert run(offline, "boss", "[[boss]]", tools=tools).returncode == 1
    assert go_on(offline).returncode == 1
    done = go_on(offline, "--allow", "Bash(touch *)")
    assert done.returncode == 0 and (offline.project / "made").exists(), done.stderr
    granted = [
        each.label for each in ledger_runs(offline) if "touch" in str(each.permissions.tools)
    ]
    assert granted == ["w"]


def test_allow_needs_a_denial(offline):
    run(offline, "a", "hi", "--verify", "false")
    done = go_on(offline, "--allow", "Write")
    assert done.returncode == 2 and "leave out --allow" in done.stderr


def test_it_keeps_the_first_runs_folder_tools_and_limits(offline):
    job = '[jobs.a]\nprompt = "[[a]]"\nallowed_tools = ["{}"]\ntree_usd = {}\n'
    configure(offline, job.format("Read", 2))
    offline.api.script("a", GIVE_UP, DONE, GIVE_UP, DONE, SUCCEED, DONE)
    assert offline.nestguard("job", "run", "a").returncode == 1
    configure(offline, job.format("Bash", 9))
    assert go_on(offline, "a", "--tree-budget", "4", cwd=offline.home).returncode == 1
    assert go_on(offline, "a").returncode == 0
    found = [(each.cwd, each.permissions.tools, each.budget) for each in ledger_runs(offline)]
    assert found == [(str(offline.project), ["Read"], usd * 10**6) for usd in (2, 4, 2)]


def test_todays_daily_cap_holds(offline):
    run(offline, "a", offline.api.script("a", bash("true", usd=0.5), GIVE_UP, DONE))
    configure(offline, "")
    write(offline.home / ".config/nestguard/nestguard.toml", "[limits]\ndaily_usd = 0.5")
    assert go_on(offline).returncode == 75 and len(offline.api.requests) == 3


def test_changed_protected_files_never_become_the_baseline(offline):
    test = write(offline.project / "tests/a", "strict")
    prompt = offline.api.script("a", bash("sh -c 'echo lax > tests/a'"), DONE)
    assert run(offline, "a", prompt, "--protect", "tests").returncode == 1
    for _ in range(2):
        assert "still changed" in go_on(offline).stderr
    test.write_text("strict")
    assert (go_on(offline).returncode, len(offline.api.requests)) == (0, 2)


def test_a_run_cannot_continue_a_tree(offline):
    run(offline, "a", "hi", "--verify", "false")
    assert orchestrate(offline, "nestguard continue a").returncode == 77


@pytest.mark.parametrize("form", ["text", "json", "stream-json --verbose"])
def test_a_scripts_finished_calls_give_the_same_bytes_in_order(offline, form):
    answers = iter(range(9))
    offline.api.script("w", lambda _: say(f"answer {next(answers)} é\n\n"))
    line = f"{call('w', '[[w]]')} --output-format {form}"
    first = orchestrate(offline, f"{line}\n{line}\ntest -f fix")
    write(offline.project / "fix", "")
    second = go_on(offline)
    assert (first.returncode, second.returncode, len(offline.api.requests)) == (1, 0, 2)
    assert first.stdout.startswith(second.stdout) and "answer 1" in second.stdout
    orchestrate(offline, line)
    assert len(offline.api.requests) == 3


@pytest.mark.parametrize(
    ("change", "is_kept"),
    [
        ("touch in.md; echo more > other.md", True),
        ("echo more >> in.md", False),
        ("rm out.md", False),
        ("rm flag", False),
    ],
)
def test_a_result_is_reused_only_while_it_is_right(offline, change, is_kept):
    write(offline.project / "in.md", "facts")
    write(offline.project / "flag", "")
    steps = tool("Read", file_path="in.md"), bash("touch flag; rm -f out.md")
    offline.api.script("inner", *steps, tool("Write", file_path="out.md", content="x"), DONE)
    offline.api.script("outer", delegate("inner", "[[inner]]", "Read", "Write", "Bash"), DONE)
    line = call("outer", "[[outer]]", "--verify", "test -f flag", tools="Read,Write,Bash")
    orchestrate(offline, f"{line}\nfalse")
    subprocess.run(change, shell=True, cwd=offline.project, check=True)
    go_on(offline)
    assert (actions(offline)["outer"] == "kept") == is_kept


@pytest.mark.parametrize(("guard", "is_skipped"), [("test -f out", True), ("false", False)])
def test_a_failed_call_that_a_script_now_skips_is_named(offline, guard, is_skipped):
    orchestrate(offline, f"{guard} || {call('w', 'hi', '--verify', 'test -f fix')} > out")
    write(offline.project / "fix", "")
    assert ("w@L1 was not OK, and was not called again" in go_on(offline).stderr) == is_skipped


def test_a_result_is_not_reused_once_its_system_prompt_file_has_changed(offline):
    write(offline.project / "style.md", "Be brief.")
    orchestrate(offline, f"{call('w', 'hi')} --append-system-prompt-file style.md\nfalse")
    go_on(offline)
    assert actions(offline)["w"] == "kept"
    write(offline.project / "style.md", "Be thorough.")
    go_on(offline)
    assert actions(offline)["w"] == "restarted"


@pytest.mark.parametrize(
    ("first_line", "action"), [("cp source in.md", "restarted"), ("touch in.md", "checked again")]
)
def test_a_passing_check_does_not_save_an_answer_to_older_input(offline, first_line, action):
    write(offline.project / "source", "old")
    write(offline.project / "in.md", "old")
    prompt = offline.api.script("w", tool("Read", file_path="in.md"), DONE)
    line = call("w", prompt, "--verify", "test -f fix", tools="Read")
    orchestrate(offline, f"{first_line}\n{line}")
    write(offline.project / "source", "new")
    write(offline.project / "fix", "")
    assert go_on(offline).returncode == 0 and actions(offline)["w"] == action


def test_a_map_keeps_checks_and_resumes_its_items(offline):
    offline.api.script("b", GIVE_UP, DONE, SUCCEED, say("second wind"))
    args = run_args("m", "[[{}]]", "--verify", "test {} != c -o -f fix", "--workspace", "ws")
    assert offline.nestguard("map", "a", "b", "c", *args[1:]).returncode == 1
    write(offline.project / "fix", "")
    done = go_on(offline, cwd=offline.home)
    assert (done.returncode, done.stdout.count("OK\t")) == (0, 3), done.stderr
    assert [len(offline.api.seen(name)) for name in "abc"] == [1, 4, 1]
    assert (offline.project / "ws/m/b.md").read_text() == "second wind"


def test_a_model_gets_the_answers_of_its_continued_map(offline):
    for item in "ab":
        offline.api.script(item, say(f"answer {item}"))
    line = "nestguard map --label m --verify 'test {} = a -o -f fix' a b -- -p '[[{}]]'"
    run(offline, "boss", offline.api.script("boss", bash(f"{line} --allowedTools Bash"), DONE))
    write(offline.project / "fix", "")
    assert go_on(offline).returncode == 0
    told = json.dumps(offline.api.seen("boss")[-1].body["messages"]).split("now report")[-1]
    assert "answer a" in told and "answer b" in told


def test_a_model_saves_a_continued_childs_output_by_calling_again_for_free(offline):
    line = bash(f"{call('w', 'hi', '--verify', 'test -f fix')} > out")
    run(offline, "boss", offline.api.script("boss", line, DONE, DONE, line, DONE))
    write(offline.project / "fix", "")
    assert go_on(offline).returncode == 0
    assert "run that line again" in last_words(offline.api.seen("boss")[3])
    assert (offline.project / "out").read_text().startswith("ok\n")
    assert len(offline.api.seen("")) == 1


def test_a_series_of_attempts_goes_on_from_its_last(offline):
    run(offline, "a", "hi", "--attempts", "2", "--verify", "test -f fix")
    write(offline.project / "fix", "")
    assert go_on(offline, "--dry-run").stdout.count("checked again") == 1
    assert (go_on(offline).returncode, len(offline.api.requests)) == (0, 2)


def test_a_dry_run_lists_only_the_children_that_are_continued(offline):
    write(offline.project / "block.py", "import nestguard\nwith nestguard.tree('block'): pass")
    child = call("w", "hi", "--verify", "test -f fix")
    line = bash(f"{sys.executable} block.py; {child}; {child}")
    run(offline, "boss", offline.api.script("boss", line, DONE, DONE, DONE))
    write(offline.project / "fix", "")
    preview = go_on(offline, "--dry-run").stdout
    assert [preview.count(word) for word in ("checked again", "kept", "run again")] == [1, 1, 0]
    assert go_on(offline).returncode == 0
    continued = [each.action for each in ledger_runs(offline) if each.continues]
    assert continued == ["resumed", "checked again"]


def test_a_python_program_resumes_its_block(offline):
    program = """import nestguard, os
with nestguard.tree("book", resume=True):
    print(nestguard.run_child("w", "hi", allowed_tools=[]).text)
    assert os.path.exists("fix")
"""

    def start(code=program):
        argv = [sys.executable, "-c", code]
        return subprocess.run(argv, env=offline.env, cwd=offline.project, capture_output=True)

    assert start().returncode == 1 and "resume=True" in go_on(offline).stderr
    write(offline.project / "fix", "")
    assert (start().stdout, len(offline.api.requests)) == (b"ok\n", 1)
    assert (start().returncode, len(offline.api.requests)) == (0, 2)
    run(offline, "a", "hi", "--verify", "test -f more")
    write(offline.project / "more", "")
    shown = start("import nestguard; r = nestguard.continue_run('a'); print(r.ok, r.action)")
    assert shown.stdout == b"True checked again\n"


def test_secrets_are_not_stored_but_fetched_again(offline):
    env = {"DEPLOY_TOKEN": "made-up-secret-value"}
    command = ["sh", "-c", 'test -f fix && test "$0" = "$DEPLOY_TOKEN"', env["DEPLOY_TOKEN"]]
    assert offline.nestguard("exec", "--label", "x", "--", *command, env=env).returncode == 1
    assert not files_holding(offline.state, env["DEPLOY_TOKEN"])
    write(offline.project / "fix", "")
    assert "DEPLOY_TOKEN" in go_on(offline).stderr
    assert go_on(offline, env=env).returncode == 0


@pytest.mark.parametrize("source", ["claude's settings", "the job's env"])
def test_a_secret_in_a_childs_prompt_is_fetched_again(offline, source):
    secret = "made-up-secret-value"
    give_secret(offline, source, "a", "DEPLOY_TOKEN", secret)
    child = delegate("b", f"Deploy with {secret}", verify="test -f fix")
    assert run(offline, "a", offline.api.script("a", child, DONE)).returncode == 1
    write(offline.project / "fix", "")
    assert go_on(offline).returncode == 0
    assert [each.action for each in ledger_runs(offline, "b")][1:] == ["checked again"]
    assert not files_holding(offline.state, secret)


def test_a_script_that_prints_a_secret_of_claudes_settings_does_not_leak_it(offline):
    secret = "made-up-secret-value"
    write(offline.project / ".claude/settings.local.json", {"env": {"DEPLOY_TOKEN": secret}})
    line = f"claude -p '{offline.api.script('a', say(secret))}'; exit 1"
    done = offline.nestguard("exec", "--label", "x", "--", "sh", "-c", line)
    assert done.stdout.startswith(secret) and "[secret]" in done.stderr
    assert not files_holding(offline.state, secret)


def test_a_call_with_a_secret_that_cannot_be_fetched_again_is_not_stored(offline):
    secret = "made-up-secret-value"
    flag = give_secret(offline, "--settings", "a", "DEPLOY_TOKEN", secret)
    done = run(offline, "a", f"Deploy with {secret}", "--verify", "false", claude=flag)
    assert done.returncode == 1
    assert not files_holding(offline.state, secret)
    assert "may hold a secret" in go_on(offline).stderr


def test_piped_input_is_kept_for_claude_and_asked_for_again_for_a_script(offline):
    offline.api.script("a", stall())
    run(offline, "a", "[[a]]", "--timeout", "1", input="the data")
    shutil.rmtree(offline.home / ".claude/projects", ignore_errors=True)
    offline.api.script("a", DONE)
    assert go_on(offline, "--timeout", "1m").returncode == 0
    assert offline.api.requests[-1].prompt.endswith("the data")
    offline.nestguard("exec", "--label", "x", "--", "grep", "b", input="a")
    assert "pipe it in again" in go_on(offline).stderr
    assert go_on(offline, input="b").returncode == 0
