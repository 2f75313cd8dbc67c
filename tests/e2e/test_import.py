"""Old agents move over with `job import` and `job install --replace`."""

import json
import plistlib
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import configure, ledger_runs, script, write
from scheduling_helpers import JOB, Schedulers, in_process, unit_files

from nestguard.jobs.importing import crontabs, finding
from nestguard.testing import bash, say, tool

PLISTS, UNITS = "Library/LaunchAgents", ".config/systemd/user"
BYPASS = "--dangerously-skip-permissions"
ASK = ["claude", "-p", "Check the manuscripts and report.", "--allowedTools", "Read"]
SECRET = "made-up-secret-0123456789"


@pytest.fixture
def schedulers(offline):
    stand_ins = Schedulers(offline)
    crontab(offline, "")
    return stand_ins


def crontab(offline, text):
    file = write(offline.home / "crontab.txt", text)
    script(offline.home / "bin/crontab", f'test "$*" = -l && cat {file}')


def plist(offline, label, argv, fmt=plistlib.FMT_XML, **keys):
    agent = {"Label": label, "ProgramArguments": list(map(str, argv)), **keys}
    if not keys.keys() & {"StartInterval", "KeepAlive"}:
        agent.setdefault("StartCalendarInterval", {"Hour": 7, "Minute": 0})
    path = write(offline.home / PLISTS / f"{label}.plist", "")
    path.write_bytes(plistlib.dumps(agent, fmt=fmt))
    return path


def unit(offline, name, service, timer="OnCalendar=daily"):
    write(offline.home / UNITS / f"{name}.timer", f"[Timer]\n{timer}\n")
    return write(offline.home / UNITS / f"{name}.service", f"[Service]\n{service}\n")


def program(path, text, shell="/bin/bash"):
    write(path, f"#!{shell}\n{text}\n").chmod(0o755)
    return path


def job_import(offline, *args):
    return in_process(offline, "job", "import", *map(str, args))


def jobs_in(text):
    return tomllib.loads(text).get("jobs", {})


def seventeen_agents(offline, claude):
    """The agent NAME asks for the script NAME of the API. Returns how to start each as it was."""
    here, home, old = offline.project, offline.home, {}
    path = f"{claude.parent}:/usr/bin:/bin"
    # Claude Code refuses a bypass for root, unless it is told that it is in a sandbox.
    env = {"PATH": path, "IS_SANDBOX": "1"}

    def agent(name, argv, folder=here, variables=None, **keys):
        variables = {**env, **(variables or {})}
        keys |= {"EnvironmentVariables": variables}
        if folder:
            keys["WorkingDirectory"] = str(folder)
        plist(offline, f"com.example.{name}", argv, **keys)
        old[name] = (argv, folder or "/", variables)

    def service(name, line, argv, timer):
        keys = f'WorkingDirectory={here}\nEnvironment=IS_SANDBOX=1 "PATH={path}"\nExecStart={line}'
        unit(offline, name, keys, timer)
        old[name] = (argv, here, env)

    def ask(name):
        return f"Do the work of [[{name}]]"

    agent("listed", [claude, "-p", ask("listed"), "--allowedTools", "Write", "--model", "haiku"])
    agent("bypass", [claude, "-p", ask("bypass"), BYPASS], fmt=plistlib.FMT_BINARY)
    mode = ["--permission-mode", "acceptEdits"]
    agent("edits", ["/usr/bin/env", "X=1", "claude", *mode, "-p", ask("edits")], StartInterval=1800)
    twice = [{"Hour": 9, "Minute": 0}, {"Hour": 17, "Minute": 30}]
    agent("no-list", [claude, "-p", ask("no-list")], StartCalendarInterval=twice)
    line = f'cd {here} && claude -p "{ask("login")}" --permission-mode bypassPermissions'
    write(home / ".bash_profile", f"export PATH={path}\n")
    agent("login", ["/bin/bash", "-lc", line], folder=None)
    write(here / "prompts/file.md", ask("file") + "\n")
    text = f'set -eu\ncd "$(dirname "$0")"\nexec {claude} -p "$(cat prompts/file.md)" {BYPASS}'
    agent("file", [program(here / "file.sh", text)], folder=None)
    text = f"""claude_run() {{
  local label=$1; shift
  echo "$label" >> {here}/wrapper.log
  claude "$@" {BYPASS}
}}"""
    write(here / "wrapper.sh", text)
    text = f'. {here}/wrapper.sh\ncd {here}\nR=$(claude_run publishing -p "{ask("publishing")}")'
    agent("publishing", ["/bin/bash", program(here / "dept.sh", text)], folder=None)
    text = f"""cd {here}
echo before > tee.log
{claude} -p "{ask("tee")} on $(date +%s)" {BYPASS} 2>&1 | tee -a tee.log
echo after >> tee.log"""
    program(here / "steps/tee.sh", text)
    text = f'for step in {here}/steps/*.sh; do "$step"; done'
    agent("tee", [program(here / "steps.sh", text)], folder=None)
    text = f"""CLAUDE_BIN="${{CLAUDE_BIN:-{claude}}}"
[ -x "$CLAUDE_BIN" ] || exit 1
timeout 100 "$CLAUDE_BIN" -p {BYPASS} <<EOF >> variable.log
{ask("variable")}
in $PWD
EOF"""
    agent("variable", [program(here / "variable.sh", text)])
    text = f'PATH={path}\nclaude -p "{ask("sh")}" {BYPASS} > sh.log\ntest -s sh.log'
    agent("sh", ["/bin/sh", program(here / "sh.sh", text, "/bin/sh")])
    text = f'claude -p "Look first." --allowedTools Grep\nclaude -p "{ask("two")}" {BYPASS}'
    config = {"CLAUDE_CONFIG_DIR": str(home / "other")}
    agent("two", [program(here / "two.sh", text)], variables=config)
    argv = [claude, "-p", f"{ask('unit')} at 100%", BYPASS]
    service("unit", f'{claude} -p "{ask("unit")} at 100%%" {BYPASS}', argv, "OnCalendar=Mon 9:30")
    text = f"import subprocess\nsubprocess.run(['claude', '-p', '{ask('python')}', '{BYPASS}'])"
    argv = [sys.executable, write(here / "job.py", text)]
    service("python", f"{argv[0]} {argv[1]}", argv, "OnUnitActiveSec=6h")
    text = f'touch exec.log\nexec {claude} -p "{ask("exec")}" {BYPASS}'
    argv = [program(here / "exec.sh", text)]
    service("exec", argv[0], argv, "OnCalendar=*-*-1,15 08:00")
    program(here / "cron.sh", f'echo "{ask("cron")}" | {claude} -p {BYPASS} >> cron.log')
    write(here / "stdin.md", ask("stdin"))
    lines = {
        "cron": f"cd {here} && ./cron.sh",
        "stdin": f"cd {here} && {claude} -p {BYPASS} < stdin.md >> {home}/stdin.log 2>&1",
        "do-the-work-of": f'cd {here}; {claude} -p "{ask("line")}" {BYPASS} > line.log',
    }
    crontab(offline, "IS_SANDBOX=1\n" + "".join(f"@daily {line}\n" for line in lines.values()))
    return old | {name: (["/bin/sh", "-c", line], home, env) for name, line in lines.items()}


@pytest.mark.timeout(280)
def test_seventeen_agents_run_with_no_edit(offline, schedulers):
    claude, here = offline.home / "homebrew/claude", offline.project
    claude.parent.mkdir()
    claude.symlink_to(offline.claude)
    old = seventeen_agents(offline, claude)
    marks = {name: "line" if name == "do-the-work-of" else name for name in old}
    made = {name: here / "out" / mark for name, mark in marks.items() if name != "no-list"}
    (here / "out").mkdir()
    for name, mark in marks.items():
        step = tool("Write", file_path=str(made.get(name)), content="made")
        if name == "no-list":
            step = tool("Read", file_path=str(write(here / "data", "the data")))
        elif name in ("bypass", "tee", "sh", "exec"):  # Bash is slow to start.
            step = bash(f"touch out/{mark}")
        offline.api.script(mark, step, say("done"))

    def as_it_was(argv, folder, env):
        options = {"stdin": subprocess.DEVNULL, "capture_output": True}
        subprocess.run(argv, cwd=folder, env=offline.env | env, check=True, **options)

    with ThreadPoolExecutor(2) as pool:
        # The one with a list needs no history.
        list(pool.map(lambda name: as_it_was(*old[name]), old.keys() - {"listed"}))
        logs = {path: path.read_text() for path in here.glob("*.log")}
        for path in (*made.values(), *logs):
            path.unlink(missing_ok=path == made["listed"])
        offline.api.requests.clear()

        done = job_import(offline, "--write")
        jobs = jobs_in((here / "nestguard.toml").read_text())
        assert jobs.keys() == old.keys() and len(jobs) == 17 and "TO DO" not in done.stdout
        runs = pool.map(lambda name: offline.nestguard("job", "run", name), jobs)
        assert {run.args[-1]: run.stdout + run.stderr for run in runs if run.returncode} == {}

    assert jobs["no-list"]["schedule"] == "0 9 * * *; 30 17 * * *"
    assert all(path.exists() for path in made.values())
    assert {path: path.read_text() for path in logs} == logs and len(logs) == 7
    assert "the data" in offline.api.seen("no-list")[1].tool_results[0]
    assert {rule for job in jobs.values() for rule in job["allowed_tools"] if "Bash" in rule} == {
        "Bash(touch *)"
    }
    assert sum("prompt" in job or "prompt_file" in job for job in jobs.values()) == 8
    assert done.stdout.count("is based on 1 past run") == 16
    assert sum(run.kind == "claude" for run in ledger_runs(offline)) == 18
    installed = in_process(offline, "job", "install", "--all", "--replace")
    assert installed.stdout.count("turned off") == 14 and installed.stderr.count("crontab -e") == 3
    assert "would be stopped" not in in_process(offline, "doctor").stdout


def test_a_scripts_plain_call_gets_its_jobs_list_and_no_model_does(offline):
    offline.api.script("a", bash(f"claude -p hi {BYPASS}"), say("done"))
    line = f"claude -p '[[a]]' {BYPASS}"
    listed = 'allowed_tools = ["Bash(claude *)", "WebFetch"]'
    more = 'delegate_tools = ["WebSearch"]'
    configure(
        offline, f'[jobs.a]\ncommand = "{line}"\n{listed}\n{more}\n[jobs.b]\ncommand = "{line}"'
    )
    done = offline.nestguard("job", "run", "a")
    assert f"{BYPASS} was dropped" in done.stderr
    _, child, grandchild = ledger_runs(offline)
    assert child.permissions.tools == ["Bash(claude *)", "WebFetch"]
    assert child.permissions.ceiling == ["Bash(claude *)", "WebFetch", "WebSearch"]
    assert "bypasses the tool list" in grandchild.verdict.reason
    assert offline.nestguard("job", "run", "b").returncode == 77
    by_exec = ["exec", "--label", "x", "--allowed-tools", "Read", "--", "sh", "-c", line]
    assert offline.nestguard(*by_exec).returncode == 77
    configure(offline, f'[jobs.c]\ncommand = "claude -p hi {BYPASS} > out 2>&1"\n{listed}')
    assert "was dropped" in offline.nestguard("job", "run", "c").stderr
    assert (offline.project / "out").read_text() == "ok\n"


@pytest.mark.no_ledger
def test_only_what_starts_claude_is_imported_and_nothing_changes(offline, schedulers):
    plist(offline, "com.example.dept-publishing", ASK)
    plist(offline, "org.other.dept-publishing", [*ASK, "--effort=low"], Disabled=True)
    plist(offline, "com.anthropic.claudefordesktop.ShipIt", ["/Applications/Claude.app/Claude"])
    plist(offline, "com.example.update", ["claude", "update"])
    backup = script(offline.home / "b.sh", '# claude -p x\ntar cf x ~/.claude\necho "claude -p x"')
    mention = plist(offline, "com.example.claude-backup", [backup])
    write(offline.home / PLISTS / "broken.plist", "<plist")
    unit(offline, "sync", "ExecStart=/usr/bin/rsync -a %h/.claude %h/claude")
    crontab(offline, "0 1 * * * pkill -f 'claude -p'\n@reboot claude -p 'Tidy up the inbox now'\n")
    before = unit_files(offline)
    done = job_import(offline)
    jobs = jobs_in(done.stdout)
    assert list(jobs) == ["dept-publishing", "dept-publishing-2", "tidy-up-the-inbox"]
    assert ["schedule" in job for job in jobs.values()] == [True, False, False]
    assert jobs["dept-publishing"]["cwd"] == "/" and jobs["dept-publishing-2"]["effort"] == "low"
    assert jobs["tidy-up-the-inbox"].keys() == {"cwd", "prompt"} and "No past run" in done.stdout
    assert done.returncode == 0 and "broken.plist" in done.stderr
    assert unit_files(offline) == before and not any(offline.project.iterdir())
    assert not offline.state.exists()
    named = job_import(offline, mention, "missing.plist")
    assert named.returncode == 1 and "missing.plist" in named.stderr
    assert jobs_in(named.stdout)["claude-backup"]["command"] == [str(backup)]
    assert job_import(offline, backup).returncode == 2


def test_the_systems_crontab_is_not_asked_about_another_home(offline, monkeypatch):
    monkeypatch.setattr(crontabs.shutil, "which", lambda _: "/usr/bin/crontab")
    asked = subprocess.CompletedProcess([], 0, "@daily claude -p hi", "")
    monkeypatch.setattr(crontabs, "ask", lambda *_: asked)
    assert finding.own().agents == []
    monkeypatch.setattr(crontabs, "_is_the_accounts_home", lambda: True)
    assert len(finding.own().agents) == 1


def test_no_secret_is_copied(offline, schedulers):
    variables = {
        "ANTHROPIC_API_KEY": SECRET,
        "DB_PASS": "hunter2",
        "DATABASE_URL": "postgres://me:hunter3@db/x",
        "SLACK": "https://hooks.slack.com/services/T0/B0/hunter4",
    }
    harmless = {"PATH": "/opt/bin", "TZ": "Asia/Tokyo", "KEYWORDS": "rights and royalties"}
    mcp = json.dumps({"mcpServers": {"a": {"headers": {"Authorization": "Bearer hunter5"}}}})
    plist(offline, "a", [*ASK, "--mcp-config", mcp], EnvironmentVariables=variables | harmless)
    file = write(offline.home / "env", 'GH_TOKEN="hunter6"\nREGION=eu\n')
    unit(offline, "b", f"EnvironmentFile={file}\nExecStart=claude -p 'use ${{GH_TOKEN}} here'")
    own = program(offline.home / "c.sh", "export API_KEY=hunter7\nclaude -p hi")
    plist(offline, "c", [own])
    line = "KEY=hunter9 claude -p hi; curl -H 'X-Api-Key: hunter10' https://a.test/?token=hunter11"
    crontab(offline, f"MY_SECRET=hunter8\n@daily {line}\n")
    done = job_import(offline, "--write")
    jobs = jobs_in(done.stdout)
    assert jobs["a"]["env"] == harmless and "env" not in jobs["b"]
    assert jobs["c"]["command"] == [str(own)]
    assert jobs["hi"]["command"].startswith('KEY="$KEY" claude -p hi; curl')
    assert "set token_command" in done.stdout and "add env.DB_PASS" in done.stdout
    warning = in_process(offline, "job", "install", "hi").stderr
    said = done.stdout + done.stderr + warning
    assert "crontab -e" in warning and SECRET not in said and "hunter" not in said


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_write_appends_once_and_keeps_the_file(offline, schedulers, encoding):
    prompt = 'Say "hi" \'\'\'\n\\ 100% $HOME \x7f 日本語 """'
    plist(offline, "com.example.new\n[jobs.evil]", ["claude", "-p", prompt], plistlib.FMT_BINARY)
    plist(offline, "com.example.Mine", ASK)
    file = configure(offline, "")
    file.write_bytes(before := '# kept\r\n[jobs.mine]\r\nmodel = "opus"'.encode(encoding))
    assert "[jobs.mine] exists" in job_import(offline, "--write").stderr
    after = file.read_bytes()
    assert after.startswith(before) and "\n" not in after.decode(encoding).replace("\r\n", "")
    mine, new = jobs_in(after.decode(encoding)).values()
    assert mine == {"model": "opus"} and new["prompt"] == prompt
    assert job_import(offline, "--write").stdout == "" and file.read_bytes() == after


def test_write_leaves_a_file_that_cannot_take_the_tables(offline, schedulers):
    plist(offline, "a", ASK)
    file = configure(offline, text := "jobs = { b = {} }\n")
    done = offline.nestguard("job", "import", "--write")
    assert done.returncode == 2 and "was not changed" in done.stderr and file.read_text() == text


@pytest.fixture(params=["launchd", "systemd"])
def old_agent(request, offline, schedulers):
    """Imported, beside an unrelated one with a like name. Its prompt has been edited since."""
    if request.param == "launchd":
        label, running, file = (
            "com.me.weekly",
            "com.me.weekly",
            plist(offline, "com.me.weekly", ASK),
        )
    else:
        label, running = "weekly.timer", "weekly.service"
        file = unit(offline, "weekly", "ExecStart=claude -p hi --allowedTools Read")
    job_import(offline, "--write")
    plist(offline, "org.else.weekly", ["claude", "-p", "Something else."])
    config = offline.project / "nestguard.toml"
    write(config, config.read_text().replace('prompt = "', 'prompt = "Edited. '))
    schedulers.set(loaded={label: "running", "org.else.weekly": "running"})
    args = ("job", "install", "weekly", "--scheduler", request.param)
    return label, running, file, lambda *more: in_process(offline, *args, *more)


def test_replace_turns_off_the_old_agent_and_no_other(offline, schedulers, old_agent):
    label, _, file, install = old_agent
    assert f"weekly runs twice: {file} runs it too; install it with --replace" in install().stderr
    assert label in schedulers["loaded"]
    done = install("--replace")
    assert done.returncode == 0 and "to go back" in done.stdout and file.exists()
    assert schedulers["disabled"] == [label] and label not in schedulers["loaded"]
    assert "org.else.weekly" in schedulers["loaded"] and "seems to run" in done.stderr
    assert str(file) not in in_process(offline, "doctor").stdout + install("--replace").stderr
    (offline.project / "nestguard.toml").unlink()
    assert [job["prompt"] for job in jobs_in(job_import(offline).stdout).values()] == [
        "Something else."
    ]


def test_a_failed_replace_leaves_only_the_old_agent_on(offline, schedulers, old_agent):
    label, running, _, install = old_agent
    before = unit_files(offline)
    faults = [({"busy": [running]}, 75), ({"busy": [], "fail": {"disable": [1]}}, 1)]
    faults.append(({"fail": {"bootstrap": [1], "daemon-reload": [1]}}, 1))
    if label == running:
        faults.append(({"fail": {"bootout": [1]}}, 1))
    for state, code in faults:
        schedulers.set(**state)
        assert install("--replace").returncode == code
        assert schedulers["loaded"].keys() == {label, "org.else.weekly"}
        assert label not in schedulers["disabled"] and unit_files(offline) == before


def test_a_schedule_that_could_not_be_installed_is_left_to_do(offline, schedulers):
    argv = ["claude", "-p", "hi", "--allowedTools", "Read"]
    plist(offline, "daily", argv)
    plist(offline, "march", argv, StartCalendarInterval={"Month": 3, "Weekday": 1, "Hour": 9})
    done = job_import(offline, "--write")
    assert done.stdout.count("TO DO: add a schedule") == 1
    assert in_process(offline, "job", "install", "--all", "--scheduler", "launchd").returncode == 0


def test_an_edit_that_cannot_be_avoided_is_named_and_comes_before_a_replace(offline, schedulers):
    inner = program(
        offline.project / "inner.sh", "/opt/claude -p hi --allowedTools Read", "/bin/sh"
    )
    plist(offline, "a", [program(offline.project / "a.sh", f"date; {inner}")])
    assert f"TO DO: {inner}, line 2, starts claude" in job_import(offline, "--write").stdout
    refused = in_process(offline, "job", "install", "a", "--replace")
    assert "replace /opt/claude with plain" in refused.stderr and not schedulers["disabled"]
    program(inner, "claude -p hi --allowedTools Read")
    assert in_process(offline, "job", "install", "a", "--replace").returncode == 0
    assert schedulers["disabled"] == ["a"]


def test_a_table_written_by_hand_replaces_only_the_very_same_work(offline, schedulers):
    plist(offline, "same", ASK, WorkingDirectory=str(offline.project))
    plist(offline, "elsewhere", ASK)
    configure(offline, JOB.replace("0 7 * * 3", "0 7 * * *"))
    done = in_process(offline, "job", "install", "weekly", "--replace")
    assert schedulers["disabled"] == ["same"] and "elsewhere.plist seems to" in done.stderr


def test_a_crontab_can_come_on_stdin(offline):
    done = offline.nestguard("job", "import", "-", input="@daily claude -p hello --tools Read\n")
    assert jobs_in(done.stdout)["hello"]["schedule"] == "0 0 * * *"
