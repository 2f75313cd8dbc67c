import json
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nestguard.claude import history, saved_sessions
from nestguard.claude.history import ANY, Job
from nestguard.jobs.importing import drafts
from nestguard.jobs.importing.agents import Agent
from nestguard.jobs.importing.tables import Table
from nestguard.policy import rules
from nestguard.policy.proposals import Needs


def save(
    home,
    prompt,
    *,
    name="s",
    folder="/p",
    entrypoint="sdk-cli",
    result="ok",
    junk="",
    command="git log",
):
    call = {"type": "tool_use", "id": "t", "name": "Bash", "input": {"command": command}}
    answer = {"tool_use_id": "t", "type": "tool_result", "content": result}
    lines = [
        json.dumps(
            {"type": kind, "message": {"content": content}, "cwd": folder, "entrypoint": entrypoint}
        )
        for kind, content in (("user", prompt), ("assistant", [call]), ("user", [answer]))
    ]
    path = home / ".claude/projects/-p" / f"{name}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{junk}\n".join([*lines, '{"type":"user","mess']), "utf-8")


def found(home, **prompts):
    jobs = {name: Job([prompt], "/p") for name, prompt in prompts.items()}
    return history.proposals(jobs, {"HOME": str(home)})


def proposed(*calls):
    needs = Needs()
    needs.add_run("/home/u/p")
    for call in calls:
        tool, arguments = ("Bash", {"command": call}) if isinstance(call, str) else call
        needs.add_call(tool, arguments, "/home/u/p", "/home/u/p")
    return needs.proposal("/home/u", is_complete=True)


@pytest.mark.parametrize(
    ("job", "past", "is_same"),
    [
        ("Report on 2026-03-01.", " Report  on\n2026/2/28.", True),
        ("Now: Sun Mar  1 09:00:00 UTC 2026", "Now: Mon Apr 20 10:00:01 CEST 2026", True),
        ("Report\r\nnow", "\ufeffReport\r\nnow", True),
        ("2026年3月1日の日報", "2026年12月31日の日報", True),
        (f"Summarize the mail of {ANY} briefly", "Summarize the mail of Ann briefly", True),
        (f"/go {ANY}", "/go", True),
        (f"/go {ANY}", "/go-all now", False),
        ("Edit chapter 1", "Edit chapter 2", False),
        ("Report", "Report\nand delete it all", False),
        (f"Do {ANY}", "Do anything", False),
        (ANY, "anything", False),
    ],
)
def test_which_prompts_are_the_same_job(tmp_path, job, past, is_same):
    save(tmp_path, past)
    assert bool(found(tmp_path, a=job)) == is_same


def test_other_folders_jobs_and_interactive_sessions_do_not_count(tmp_path):
    save(tmp_path, "Review the code of A", name="typed", entrypoint="cli")
    save(tmp_path, "Review the code of A", name="elsewhere", folder="/p-")
    save(tmp_path, "Review the code of B")
    assert list(found(tmp_path, a=f"Review the code of {ANY}", b="Review the code of B")) == ["b"]


def test_damage_and_very_long_lines_are_passed_over(tmp_path):
    junk = '\n["user"]\n{"type":"user","message":3}\n{"user"\n' + "[" * 10**5 + '"user"'
    save(tmp_path, "Report", result="x" * 2 * saved_sessions.MAX_LINE_BYTES, junk=junk)
    (tmp_path / ".claude/projects/-p/folder.jsonl").mkdir()
    (tmp_path / ".claude/projects/-p/link.jsonl").symlink_to("gone")
    assert found(tmp_path, a="Report")["a"].rules == ["Bash(git log *)"]


def test_the_summary_says_when_older_runs_were_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "MAX_RUNS", 2)
    for name in "abc":
        save(tmp_path, "Report", name=name)
    assert "the newest 2 past runs" in found(tmp_path, a="Report")["a"].summary


@pytest.mark.parametrize(
    ("calls", "listed", "note"),
    [
        ([], "", ""),
        (["cd web && npm run test -- a | tail -5"], "Bash(npm run test *)", ""),
        (
            ["python3 -u a.py 1", "python3 -m pytest x"],
            "Bash(python3 -m pytest *),Bash(python3 -u a.py *)",
            "",
        ),
        (
            ["uv run python a.py 1", "gh pr list -L 5"],
            "Bash(gh pr list *),Bash(uv run python a.py *)",
            "",
        ),
        (["sudo systemctl restart a"], "Bash(sudo systemctl restart *)", ""),
        (["bash -c 'rm a'"], "Bash(bash -c *)", "can run any command"),
        (["sudo -u bob git log -1"], "Bash(sudo -u bob git log *)", ""),
        (["nice -n 5 make all"], "Bash(nice -n 5 make all *)", ""),
        (["timeout -s KILL 5 make"], "Bash(timeout -s KILL *)", "can run any command"),
        (["git -C a --git-dir=b log"], "Bash(git -C a *)", "can run any command"),
        (["kubectl --token hunter2 get a"], "Bash(kubectl *)", "can run any command"),
        (["DB=pg://u:hunter2@h psql -l"], "Bash(DB=* psql *)", "can run any command"),
        (["git log", "mysql -phunter2 $DB"], "Bash", "needed for `mysql ...`"),
        (["find . -name old -delete"], "Bash(find . -name old -delete)", "only this exact line"),
        ([f"ls $A{n}" for n in range(4)], "Bash", "needed for `ls ...`"),
        ([f"sh job{n}.sh" for n in range(99)], "Bash(sh *)", "can run any command"),
        (["git push -f origin"], "Bash(git push *)", "force-pushed"),
        ([("CronCreate", {})], "", "never offers"),
        (
            [("Task", {}), ("Skill", {}), ("mcp__a__b", {}), ("New", {})],
            "Agent,Skill,mcp__a__b",
            "'New'",
        ),
        ([("WebFetch", {"url": "https://u:hunter2@a.org/"})], "WebFetch(domain:a.org)", ""),
        ([("Write", {"file_path": f"out/{n}/a"}) for n in "abcd"], "Edit(out/**)", ""),
        ([("Read", {"file_path": "../log-20260301"})], "Read(./**),Read(~/log-*)", ""),
    ],
)
def test_the_list_is_narrow_and_says_where_it_is_not(calls, listed, note):
    proposal = proposed(*calls)
    assert ",".join(proposal.rules) == listed and "hunter2" not in str(proposal)
    assert note in " ".join(proposal.notes) and bool(note) == bool(proposal.notes)


WORDS = ["git", "sudo", "cd", "A=b", "sh", "-c", "cat", "run", "/a", "..", "~", "$X", "é", "\0"]


@given(st.lists(st.sampled_from([*WORDS, *" " * 12, *"()'\"*,;&|<>\n\\[{}"])).map("".join))
def test_proposed_rules_always_parse(text):
    listed = proposed(text, ("Write", {"file_path": text}), ("Grep", {"path": text})).rules
    assert rules.parse(",".join(listed)) == listed


def test_an_imported_list_covers_the_runs_that_the_job_started(tmp_path):
    def imported(*argv):
        table = Table(Agent("cron", "a", "tab", list(argv), "/p", {"HOME": str(tmp_path)}))
        drafts._add_tool_lists({"a": table})
        return table, tomllib.loads(table.text("a"))["jobs"]["a"].get("allowed_tools")

    listed = "claude -p other --allowedTools 'Grep,Bash(mysql -phunter2 *)'"
    save(tmp_path, "boss", name="1", command=f"claude -p child; {listed}")
    save(tmp_path, "child", name="2", command="claude -p grandchild")
    save(tmp_path, "grandchild", name="3", command="make report")
    save(tmp_path, "other", name="4", command="curl x")
    table, tools = imported("claude", "-p", "boss")
    assert {*tools} - {"Bash(mysql -p[secret] *)"} == {
        "Bash(claude *)",
        "Grep",
        "Bash(make report *)",
    }
    assert "hunter2" not in table.text("a")
    # nestguard refuses a call that has no list.
    table, tools = imported("sh", "-c", "nestguard run --label a -- -p new | mail me")
    assert tools is None and "TO DO: No past run" in table.text("a")


def test_rules_that_are_hard_to_undo_get_a_note():
    assert "what Bash(rm *) can do" in proposed("rm -rf build", "git log").notes[0]
    assert not proposed("git log").notes
