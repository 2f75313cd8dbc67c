"""A script that sets its own PATH keeps working, and its `claude` call becomes a child."""

import json
import shutil
import subprocess

import pytest
from helpers import configure, ledger_runs, run, script, write
from scheduling_helpers import in_process

from nestguard.config import calling_shell
from nestguard.supervisor import FUNCTIONS_VARIABLE
from nestguard.testing import bash, say

SHELLS = ["bash", "zsh"]
# `-v` spends nothing, so that one script can try many forms quickly.
FORMS = [
    "export PATH={path}\nclaude -v",
    "PATH={path}; env A=1 claude -v",
    "export PATH={path} && claude -v",
    "PATH={path} claude -v",
    "PATH={path}\n(command claude -v)",
    "PATH={path}\necho -v | xargs claude",
    'PATH={path}\nfound=$(command -v claude)\n[ -x "$found" ] && "$found" -v',
    "main() {{\nexport PATH={path}\nenv claude -v\n}}\nmain",
    "echo PATH={path} > profile\n. ./profile\nexec claude -v",
    "readonly PATH={path}\nclaude -v",
    "set -e\nreadonly PATH={path}\nclaude -v",
    "set -e\nPATH='{path}'\nclaude -v\nfalse\necho set -e was lost",
    "PATH={path}\n{shell} -c 'PATH={path}; env claude -v'",
]


def shell_script(offline, shell, text, name="job"):
    assert shutil.which(shell), f"these tests need {shell}"
    path = write(offline.project / name, f"#!{shutil.which(shell)}\n{text}\n")
    path.chmod(0o755)
    return str(path)


def both_ways(offline, path):
    plain = subprocess.run(
        [path], env=offline.env, input="", capture_output=True, text=True, timeout=60
    )
    return plain, offline.nestguard("exec", "--label", "x", "--", path)


@pytest.mark.parametrize("shell", SHELLS)
def test_the_call_is_adopted_and_prints_the_same(offline, shell):
    text = f"set -eu\nexport PATH={offline.claude.parent}:/usr/bin:/bin\nclaude -p hi --tools ''"
    plain, guarded = both_ways(offline, shell_script(offline, shell, text))
    assert (guarded.returncode, guarded.stdout) == (plain.returncode, plain.stdout) == (0, "ok\n")
    assert [each.key for each in ledger_runs(offline)] == ["x@L0", "claude@L1"]


@pytest.mark.parametrize("shell", SHELLS)
def test_each_way_to_set_path_and_to_call_reaches_the_shim(offline, shell):
    path = f"{script(offline.home / 'bin/claude', 'echo bypassed').parent}:/usr/bin:/bin"
    scripts = [
        shell_script(offline, shell, form.format(path=path, shell=shell), f"form{number}")
        for number, form in enumerate(FORMS)
    ]
    plain, guarded = both_ways(offline, str(script(offline.project / "all", "\n".join(scripts))))
    assert plain.stdout.splitlines() == ["bypassed"] * len(FORMS)
    reached = ["Claude Code" in line for line in guarded.stdout.splitlines()]
    assert dict(zip(FORMS, reached, strict=True)) == dict.fromkeys(FORMS, True)


@pytest.mark.parametrize("shell", SHELLS)
def test_a_script_sees_no_other_change(offline, shell):
    offline.env["BASH_ENV"] = str(write(offline.home / "own.sh", "MINE=kept"))
    write(offline.home / "zsh/.zshenv", "MINE=kept")
    write(offline.home / ".zshenv", "export ZDOTDIR=$HOME/zsh; . $ZDOTDIR/.zshenv")
    text = """set -u
    echo $MINE ${ZSH_NAME+$ZDOTDIR}
    false | true; echo $? ${PIPESTATUS[*]-} ${pipestatus[*]-}
    false; echo $?
    : last; echo $_
    inner() { echo inner; }
    outer() { [ -n "${ZSH_NAME-}" ] || trap 'echo cleanup' RETURN; inner; echo after; }
    outer
    set -x
    exit 4"""
    plain, guarded = both_ways(offline, shell_script(offline, shell, text))
    assert guarded.stdout.startswith(plain.stdout) and plain.stdout.startswith("kept")
    assert guarded.stderr.partition("nestguard: ")[0] == plain.stderr
    assert guarded.returncode == plain.returncode == 4


@pytest.mark.parametrize("shell", SHELLS)
def test_a_models_script_is_adopted_and_its_shell_keeps_the_owners_functions(offline, shell):
    write(offline.home / f".{shell}rc", "mine() { echo mine; }")
    shell_script(offline, shell, f"export PATH={offline.claude.parent}:/usr/bin\nclaude -p hi")
    prompt = offline.api.script("a", bash("mine; ./job"), say("done"))
    assert run(offline, "a", prompt, env={"SHELL": shutil.which(shell)}).returncode == 0
    assert offline.api.seen("a")[1].tool_results == ["mine\nok"]


@pytest.mark.parametrize(
    ("shell", "start", "caller"),
    [
        ("bash", "claude", "model"),
        ("zsh", "nestguard run --label b --", "model"),
        ("bash", "PATH=/usr/bin:/bin claude", "script"),
        ("zsh", "PATH=/usr/bin:/bin claude", "script"),
        ("bash", "/old/claude", "script"),
    ],
)
def test_a_child_in_the_background_ends_when_killed_and_not_before(offline, shell, start, caller):
    offline.api.script("b", bash("touch began; sleep 100"))
    offline.api.script("c", bash("until [ -e go ]; do sleep 0.05; done; touch made"), say("done"))
    rest = "--allowedTools Bash >/dev/null 2>&1 &"
    text = f"""({start} -p '[[c]]' {rest})
    {start} -p '[[b]]' {rest}
    until [ -e began ]; do sleep 0.05; done; kill $!
    until nestguard runs --json | grep -q SIGTERM; do sleep 0.2; done; touch go
    until nestguard runs --outcome ok --json | grep -q claude; do sleep 0.2; done"""
    if caller == "model":
        prompt = offline.api.script("a", bash(text), say("done"), say("done"))
        run(offline, "a", prompt, "--timeout", "60", env={"SHELL": shutil.which(shell)})
    else:
        env = {FUNCTIONS_VARIABLE: calling_shell.function("/old/claude", "claude")}
        job = shell_script(offline, shell, text)
        offline.nestguard("exec", "--label", "a", "--timeout", "60", "--", job, env=env)
    assert sorted(each.verdict.cause for each in ledger_runs(offline)[1:]) == ["", "stopped"]
    assert (offline.project / "made").exists()


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("{real} -p hi", "replace {real} with plain `claude`"),
        ('CLAUDE="{real}"\n$CLAUDE -p hi', "replace {real} with plain `claude`"),
        ("PATH={real.parent}:$PATH\nclaude -p hi", "#!/bin/bash"),
    ],
)
def test_doctor_and_the_stop_give_the_same_change(offline, text, fix):
    script(offline.project / "inner.sh", text.format(real=offline.claude))
    script(offline.project / "job.sh", "./inner.sh")
    configure(offline, '[jobs.j]\ncommand = "./job.sh"')
    (warning,) = job_warnings(offline)
    done = offline.nestguard("job", "run", "j")
    assert "inner.sh, line 2" in warning["text"] and offline.api.requests == []
    assert fix.format(real=offline.claude) in warning["fix"] and warning["fix"] in done.stderr


def test_doctor_passes_scripts_that_will_be_adopted(offline):
    text = "# /usr/bin/claude -p\nPATH=/bin\nLOGS=~/logs/claude\ncd ~/claude\nclaude -p hi"
    configure(offline, f'[jobs.j]\ncommand = "{shell_script(offline, "bash", text)}"')
    assert job_warnings(offline) == []


def job_warnings(offline):
    findings = json.loads(in_process(offline, "doctor", "--json").stdout)["findings"]
    return [each for each in findings if each["topic"] == "job j"]
