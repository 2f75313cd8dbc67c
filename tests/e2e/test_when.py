"""A job's `when` skips it at no cost, and hides nothing."""

import time

import pytest
from helpers import configure, ledger_runs, processes, run, wait_for, write
from scheduling_helpers import in_process

from nestguard.ledger.database import Ledger

TOLD = "[notify]\non = 'always'\ncommand = 'cat >> told'\n"
PROMPT = "prompt = 'hi'\nallowed_tools = ['Read']\n"


def job(offline, when, more="command = 'touch ran'"):
    configure(offline, f"{TOLD}[jobs.poll]\nwhen = '''{when}'''\n{more}")
    return offline.nestguard("job", "run", "poll")


def told(offline):
    path = offline.project / "told"
    return path.read_text() if path.exists() else ""


def test_a_skip_starts_nothing_and_tells_nobody(offline):
    status = write(offline.project / "STATUS", "FAILED: earlier\n")
    more = f"{PROMPT}attempts = 2\nstatus_file = 'STATUS'\ndaily_usd = 0\nschedule = '* * * * *'"
    done = job(offline, "echo looked; test -e work", more)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert (offline.api.requests, told(offline)) == ([], "")
    assert status.read_text() == "FAILED: earlier\n"
    for command in ("job list", "runs", "tree", "logs"):
        assert "skipped" in in_process(offline, *command.split()).stdout.lower()
    assert offline.json("costs")["rows"] == []
    write(offline.project / "work", "")
    assert offline.nestguard("job", "run", "poll").returncode == 75  # Now it meets the cap.


def test_when_runs_once_in_the_jobs_folder_with_its_variables(offline):
    (offline.project / "sub").mkdir()
    more = f"{PROMPT}attempts = 2\nverify = 'false'\ncwd = 'sub'\nenv.WORD = 'yes'"
    assert job(offline, "echo $WORD >> asked", more).returncode == 1
    assert len(offline.api.requests) == 2
    assert "echo $WORD" in offline.nestguard("job", "run", "poll", "--dry-run").stdout
    assert run(offline, "poll", "hi", "--attempts", "1").returncode == 1
    assert (offline.project / "sub/asked").read_text() == "yes\n"


def test_a_skip_leaves_an_earlier_failure_standing(offline):
    more = "command = 'test -e fixed'\nstatus_file = 'STATUS'\nschedule = '* * * * *'"
    assert job(offline, "true", more).returncode == 1
    with Ledger(str(offline.state)) as ledger:
        ledger.rows("UPDATE runs SET created = created - 3600, ended = ended - 3600")
    assert offline.json("job", "list")["jobs"][0]["overdue"]
    assert job(offline, "false", more).returncode == 0
    (listed,) = offline.json("job", "list")["jobs"]
    assert (listed["last_run"]["outcome"], listed["overdue"]) == ("failed", False)
    assert listed["last_skipped"] and (offline.project / "STATUS").read_text() == "FAILED\n"
    job(offline, "true", more)
    assert told(offline).count("FAILED") == 1
    job(offline, "false", more)
    write(offline.project / "fixed", "")
    assert offline.nestguard("continue", "poll").returncode == 0
    assert ledger_runs(offline)[-1].continues == ledger_runs(offline)[2].id


@pytest.mark.parametrize(
    ("when", "code", "words"),
    [
        ("echo $A_TOKEN; no-such-program", 1, "exit 127"),
        ("echo $A_TOKEN; kill -9 $$", 1, "signal 9"),
        ("echo $A_TOKEN; sleep 60", 124, "timed out"),
        ("nestguard exec --label below -- sh -c 'echo $A_TOKEN; exit 1' ", 1, "below@L0: FAILED"),
    ],
)
def test_any_other_end_is_a_failure(offline, when, code, words):
    more = (
        f"command = 'touch ran'\nenv.A_TOKEN = 'made-up-secret'\ntimeout = {2 if code > 1 else 60}"
    )
    done = job(offline, when, more)
    assert done.returncode == code and not (offline.project / "ran").exists()
    assert words in told(offline) and "[secret]" in told(offline)
    assert "run the job again" in in_process(offline, "continue", "poll").stderr
    assert processes(offline) == []


def test_a_claude_in_when_is_a_child(offline):
    done = job(offline, "claude -p look && exit 1", PROMPT)
    root, child = ledger_runs(offline)
    assert (done.returncode, root.is_skipped, child.parent) == (0, True, root.id)
    assert root.subtree_spent == child.spent > 0
    assert "$" in in_process(offline, "runs", "--roots").stdout
    assert "$" in in_process(offline, "logs").stdout.splitlines()[-1]


def test_when_is_exclusive_and_can_be_stopped_or_paused(offline):
    configure(offline, "[jobs.poll]\nwhen = 'echo >> asked; sleep 60'\ncommand = 'true'")
    with offline.start("job", "run", "poll") as first:
        wait_for((offline.project / "asked").exists)
        assert offline.nestguard("job", "run", "poll").returncode == 75
        began = time.monotonic()
        in_process(offline, "stop", ledger_runs(offline)[0].id)
        assert first.wait() == 143 and time.monotonic() < began + 30
    in_process(offline, "pause")
    assert offline.nestguard("job", "run", "poll").returncode == 75
    assert (offline.project / "asked").read_text() == "\n"


def test_a_wrong_when_is_found_before_it_runs(offline):
    configure(offline, "[jobs.poll]\nwhen = ' '\ncommand = 'true'")
    assert "jobs.poll.when: write a shell line" in in_process(offline, "job", "list").stderr
    configure(offline, "[jobs.poll]\nwhen = './gone.sh'\ncommand = 'true'\nschedule = '@daily'")
    assert "gone.sh was not found" in in_process(offline, "job", "install", "poll").stderr


@pytest.mark.parametrize("attempts", [1, 2])
def test_the_prompt_file_is_read_after_when(offline, attempts):
    more = f"prompt_file = 'p.md'\nallowed_tools = []\nattempts = {attempts}\nverify = 'test -e ok'"
    assert job(offline, "test -s p.md", more).returncode == 0
    write(offline.project / "p.md", "yesterday's work")
    assert job(offline, "echo new work > p.md", more).returncode == 1
    assert [each.prompt.split("\n")[0] for each in offline.api.requests] == ["new work"] * attempts
    write(offline.project / "ok", "")
    assert offline.nestguard("continue", "poll").returncode == 0
    assert len(offline.api.requests) == attempts


def test_a_continuation_says_when_a_failed_job_is_now_skipped(offline):
    configure(offline, "[jobs.poll]\nwhen = 'mkdir seen'\ncommand = 'false'")
    done = offline.nestguard("exec", "--label", "top", "--", "nestguard", "job", "run", "poll")
    assert done.returncode == 1
    assert "poll@L0 was not OK, and was not called again" in offline.nestguard("continue").stderr
