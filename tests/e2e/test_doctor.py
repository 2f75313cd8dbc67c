"""`nestguard doctor` names each error and its fix."""

import json
import plistlib
import re
import shutil

import pytest
from helpers import configure, ledger_runs, script, write
from scheduling_helpers import JOB, Schedulers, in_process, unit_files

pytestmark = pytest.mark.no_ledger


def found(offline, level):
    findings = json.loads(in_process(offline, "doctor", "--json").stdout)["findings"]
    return ["{topic}: {text}; {fix}".format(**each) for each in findings if each["level"] == level]


def test_doctor_passes_a_correct_setup_at_no_cost(offline):
    Schedulers(offline)
    key = offline.env["ANTHROPIC_API_KEY"]
    configure(offline, f'token_command = "echo {key}"\nnotify.command = "true"\n{JOB}')
    in_process(offline, "job", "install", "--all")
    (warning,) = found(offline, "warning")
    assert '"BASH_DEFAULT_TIMEOUT_MS": "3600000"' in warning
    write(offline.home / ".claude/settings.json", {"env": {"BASH_DEFAULT_TIMEOUT_MS": "3600000"}})
    done = offline.nestguard("doctor")
    assert done.returncode == 0 and {line[:3] for line in done.stdout.splitlines()} == {"ok "}
    assert key not in done.stdout and not offline.api.requests and not ledger_runs(offline)


@pytest.mark.parametrize(
    ("toml", "env", "message"),
    [
        ("", {"NESTGUARD_CLAUDE": "/no/claude"}, "claude: .*correct NESTGUARD_CLAUDE"),
        ("", {"ANTHROPIC_API_KEY": ""}, "login: claude is not logged in\n.*/login"),
        ('billing = "subscription"', {}, "login: .*would use ANTHROPIC_API_KEY"),
        ('token_command = "exit 3"', {}, r"login: token_command failed \(exit 3\)"),
        ("[limits]\nmax_dept = 2", {}, "configuration: .*max_depth"),
        ('notify.urls = "nonsense://made-up-secret"', {}, "notifications: address 1"),
        ('[jobs.a]\nschedule = "@daily"\nprompt = "hi"', {}, "job a: no tool list"),
        ('[jobs.a]\nschedule = "@daily"', {}, "job a: .*prompt, prompt_file, brief or command"),
        (
            '[jobs.a]\nschedule = "@daily"\ncommand = ["./no.sh"]',
            {},
            "job a: .*no.sh was not found",
        ),
        ('[jobs.a]\nschedule = "@daily"\ncommand = "./nestguard.toml x"', {}, "job a: .*chmod"),
        ('notify.urls = "http://127.0.0.1/made-up-secret"', {}, "notifications: .*jsons://"),
        ("[jobs.a]\nmax_turns = 3", {}, r'configuration: .*claude_args = \["--max-turns"'),
        ("zzz = 3", {}, r"configuration: .*unlike any other \(the nearest valid one is \w+"),
        ('notify = "always"', {}, "configuration: .*notify: this is a table"),
        ("model = \u201copus\u201d", {}, "configuration: .*a curly quote"),
        ('model = "opus\u201d\n', {}, "configuration: .*a curly quote"),
        ("model\u00a0= 'opus'", {}, "configuration: .*a no-break space"),
        ("\n\u3000model = 'opus'", {}, "configuration: .*a full-width space"),
    ],
)
def test_doctor_names_each_error(offline, toml, env, message):
    configure(offline, toml)
    done = in_process(offline, "doctor", env=env)
    assert done.returncode == 1 and re.search(f"error +{message}", done.stdout)
    assert "made-up-secret" not in done.stdout and "ok       ledger" in done.stdout


def test_doctor_says_once_what_holds_for_many_jobs(offline):
    Schedulers(offline)
    jobs = (f'[jobs.{name}]\nschedule = "@daily"\ncommand = ["true"]\n' for name in "ab")
    configure(offline, f"[notify]\n{''.join(jobs)}")
    said = "\n".join(found(offline, "warning"))
    assert "jobs a, b: it is not installed; run `nestguard job install --all`" in said
    assert "no urls and no command" in said
    assert in_process(offline, "job", "install", "--all", "--format", "launchd").returncode == 0
    said = "\n".join(found(offline, "warning"))
    assert "jobs a, b: in launchd's environment, claude is not logged in" in said
    assert not found(offline, "error")


def test_doctor_goes_on_past_a_corrupt_ledger(offline):
    write(offline.state / "ledger.sqlite3", "not a database" * 100)
    (error,) = found(offline, "error")
    assert error.startswith("ledger: ") and "move it aside" in error
    configure(offline, 'token_command = "touch fetched"')
    assert offline.nestguard("doctor", env={"NESTGUARD_RUN_ID": "abc"}).returncode == 75
    assert not (offline.project / "fetched").exists()


def test_doctor_finds_units_that_no_longer_fit(offline):
    schedulers = Schedulers(offline)
    offline.project = offline.home / "Documents"
    configure(offline, JOB + JOB.replace("weekly", "gone"))
    in_process(offline, "job", "install", "--all", "--scheduler", "launchd")
    configure(offline, JOB.replace("0 7", "0 8"))
    schedulers.set(loaded={})
    shutil.rmtree(offline.state / "logs")
    offline.nestguard("pause")
    said = in_process(offline, "doctor").stdout
    for finding in (
        "error +job weekly: its unit has the old schedule",
        "error +job weekly: its unit needs .*logs, which is gone",
        "error +job weekly: launchd has not loaded it\n.*job install weekly",
        "error +job weekly: in launchd's environment, claude is not logged in",
        "error +job gone: .*no longer schedules it\n.*job uninstall gone",
        "warning +job weekly: macOS may keep a scheduled job out of",
        "warning +limits: everything is paused",
        "warning +notifications: nobody is told",
    ):
        assert re.search(finding, said)


def test_doctor_names_old_agents_that_would_run_a_job_twice(offline):
    Schedulers(offline)
    configure(offline, JOB)
    old = script(offline.home / "old.sh", 'claude -p "Check the manuscripts and report."')
    agents = {
        "com.me.weekly": ["/usr/local/bin/claude", "-p", "another wording"],
        "com.me.by-script": ["/bin/sh", str(old)],
        "com.me.weekly-backup": ["/usr/bin/rsync"],
    }
    folder = offline.home / "Library/LaunchAgents"
    for label, command in agents.items():
        agent = plistlib.dumps({"Label": label, "ProgramArguments": command})
        write(folder / f"{label}.plist", agent.decode())
    write(folder / "broken.plist", "<plist")
    before = unit_files(offline)
    assert sum("would run twice" in text for text in found(offline, "warning")) == 2
    assert "nestguard job install --replace " in offline.nestguard("doctor").stdout
    in_process(offline, "job", "install", "weekly", "--scheduler", "launchd")
    named = re.findall(r"bootout gui/\d+/([\w.-]+)", "".join(found(offline, "error")))
    assert named == ["com.me.by-script", "com.me.weekly"]
    assert before.items() <= unit_files(offline).items()
