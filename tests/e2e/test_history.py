"""Tool lists that come from past sessions, and defaults for a run that gives none."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

from helpers import assert_refused, call, configure, ledger_events, ledger_runs, run, script, write
from scheduling_helpers import in_process

from nestguard.claude import history
from nestguard.testing import agent, bash, error, say, tool

COMMANDS = [
    "git init -q && git -c user.name=a -c user.email=a@b commit -q --allow-empty -m a",
    "git log --oneline -5 2>&1 | head -3; git -C . status -s",
    "git tag -m \"$(cat <<'EOF'\nDone (all)\nEOF\n)\" v1 || true",
    "mkdir -p out/2026-03-01 && ./t.sh --day 1 > out/2026-03-01/log.txt 2>&1",
    "cat > out/notes.md <<'EOF'\n# Notes\nEOF",
    "sed -i s/Notes/More/ out/notes.md",
    "grep nothing out/notes.md",
    "if [ -f t.sh ]; then API_TOKEN=hunter2 timeout 5 ./t.sh a; fi",
    'echo "Made $(date +%F)" >> out/notes.md',
    "ls out | xargs -n1 sh t.sh",
    'for f in a b; do ./t.sh "$f"; done',
    "cp out/notes.md ../home/copy && cat ~/notes",
    "cd out && cat notes.md",
]


def plain_claude(offline, *words, **how):
    command = [offline.claude, "-p", *words]
    subprocess.run(command, env=offline.env, text=True, capture_output=True, **{"input": "", **how})


def test_a_run_with_the_proposed_list_is_denied_none_of_its_past_calls(offline):
    script(offline.project / "t.sh", "exit 0")
    write(offline.home / "notes", "x")
    offline.env["CLAUDE_CONFIG_DIR"] = str(offline.home / "config [1]")
    helper = offline.api.script("helper", bash("uname -s"), say("done"))
    steps = [
        tool("Write", file_path=str(offline.project / "report-2026-03-01.md"), content="x"),
        agent(helper, background=False),
        *map(bash, COMMANDS),
    ]
    prompt = offline.api.script("job", *steps, say("done"), bash("rm t.sh.old"), say("done"))
    plain_claude(offline, f"{prompt} 2026-03-01", "--allowedTools", "Bash,Write")
    plain_claude(offline, "Another task", "--continue", "--allowedTools", "Bash")
    assert len(offline.api.seen("job")) == len(steps) + 3
    offline.api.requests.clear()

    words = ["run", "--label", "a", "--", "-p", f"{prompt}\n2026-03-02"]
    refused = offline.nestguard(*words)
    assert_refused(offline, refused, 77, "The list is based on 1 past run")
    assert "hunter2" not in refused.stderr and "much like all of Bash" in refused.stderr
    flags = refused.stderr[refused.stderr.index("--allowedTools") :].splitlines()[0]
    listed = shlex.split(flags)[1].split(",")
    assert {"Bash(git log *)", "Bash(uname *)", "Edit(./report-*.md)"} <= {*listed}
    assert {"Bash", "Bash(rm *)", "Write"}.isdisjoint(listed)

    (offline.project / "report-2026-03-01.md").unlink()
    assert offline.nestguard(*words, *shlex.split(flags)).returncode == 0
    assert not ledger_events(offline, "denial")


def test_only_the_owner_is_told_what_a_jobs_sessions_were_permitted(offline):
    folder = offline.project / f"日本 😀{'x' * 200}"
    write(folder / ".claude/commands/report.md", "[[job]] $ARGUMENTS")
    (offline.project / "link").symlink_to(folder)
    offline.api.script("job", bash("touch a"), bash("ls missing"), say("done"))
    flags = ["--permission-mode", "dontAsk"]
    plain_claude(offline, *flags, input="/report sales", cwd=folder)
    offline.api.script("job", error(400))
    plain_claude(offline, "/report sales", cwd=folder)
    offline.api.requests.clear()

    table = '[jobs.a]\nprompt = "/report sales"\ncwd = "link"\n'
    configure(offline, f'{table}claude_args = ["--dangerously-skip-permissions"]')
    proposal = '[jobs.a]: allowed_tools = ["Bash(ls *)"]'
    assert_refused(offline, offline.nestguard("job", "run", "a"), 77, proposal)
    assert any(proposal in text and "1 past run " in text for text in warnings(offline))
    configure(offline, "")
    words = ["run", "--label", "b", "--", "-p"]
    assert "'Bash(ls *)'" in offline.nestguard(*words, input="/report sales", cwd=folder).stdout
    nested = bash(shlex.join(["nestguard", *words, "/report sales"]))
    run(offline, "boss", offline.api.script("boss", nested, say("done")), cwd=folder)
    (told,) = offline.api.seen("boss")[1].tool_results
    assert "no tool list" in told and "Bash(ls" not in told


def warnings(offline):
    findings = json.loads(in_process(offline, "doctor", "--json").stdout)["findings"]
    return ["{text}; {fix}".format(**each) for each in findings if each["topic"] == "job a"]


def test_doctor_names_unused_tools_and_denied_calls_until_the_list_is_fixed(offline, monkeypatch):
    child = call("child", offline.api.script("child", say("done")), tools="Glob")
    prompt = offline.api.script("a", bash("ls | wc -l"), bash(child), say("done"))
    tools = "Bash(ls *),Bash(wc *),Bash(nestguard run *),Glob,Bash(curl *),WebSearch"
    table = f'[jobs.a]\nprompt = "{prompt}"\nallowed_tools = "{tools}'
    configure(offline, f'{table}"')
    assert offline.nestguard("job", "run", "a").returncode == 0
    assert warnings(offline) == []
    monkeypatch.setattr("nestguard.jobs.tool_use.MIN_RUNS", 1)
    (unused,) = warnings(offline)
    assert unused.startswith("it has not used Bash(curl *), WebSearch in its last 1 OK")

    offline.api.script("a", bash("make report"), say("done"))
    offline.nestguard("job", "run", "a")
    assert 'Bash(make report); if it needs that, add "Bash(make report *)"' in warnings(offline)[0]
    configure(offline, f'{table},Bash(make *)"')
    assert warnings(offline) == []


def test_a_list_comes_from_the_option_the_job_the_level_or_the_top(offline):
    def allowed(label, *options):
        done = offline.nestguard("run", "--label", label, "--dry-run", "--", "-p", "hi", *options)
        return next(line for line in done.stdout.splitlines() if line.startswith("allow"))

    top = 'allowed_tools = "Glob"\n[jobs.a]\nallowed_tools = "Grep"\n'
    configure(offline, top)
    assert "Glob" in allowed("b")
    assert offline.nestguard("mcp", "--label", "b", input="").returncode == 0
    configure(offline, f'{top}[levels.1]\nallowed_tools = "Read"')
    assert "Read" in allowed("b") and "Grep" in allowed("a")
    assert "Edit" in allowed("a", "--allowedTools", "Edit")


def test_a_default_hands_down_the_levels_lists_but_never_widens_a_given_one(offline):
    levels = (
        '[levels.1]\nallowed_tools = "Bash(nestguard *)"\n[levels.2]\nallowed_tools = "Read,Edit"'
    )
    configure(offline, f'allowed_tools = "Glob"\n{levels}')
    child = offline.api.script("child", say("done"))
    nested = bash(f"nestguard run --label child -- -p '{child}'")
    prompt = offline.api.script("boss", nested, say("done"))
    # An `exec` is not held to a default, which is for `claude`.
    assert offline.nestguard("exec", "--label", "x", "--", "claude", "-p", prompt).returncode == 0
    assert "Edit" not in offline.api.seen("boss")[0].tools
    done = run(offline, "boss", prompt, tools="Bash(nestguard *),Read")
    assert "the parent lacks Edit of [levels.2]" in done.stderr
    lists = [each.permissions.tools for each in ledger_runs(offline, "child")]
    assert lists == [["Read", "Edit"], ["Read"]]


def test_the_benchmarks_history_gives_a_proposal(tmp_path):
    program = Path(__file__).parents[2] / "scripts/big_history.py"
    options = ["--files", "4", "--share", "0.5"]
    subprocess.run([sys.executable, program, "write", tmp_path, "0.1", *options], check=True)
    job = history.Job([f"Write the report of {history.ANY}"], None)
    assert history.proposals({"a": job}, {"CLAUDE_CONFIG_DIR": str(tmp_path)})["a"].runs == 2
