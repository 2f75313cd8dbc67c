"""The owner hears of every tree that goes wrong, once, and from the ledger."""

import json
import re
import signal
import socket
import sys

import pytest
from helpers import call, configure, files_holding, ledger_events, ledger_runs, run, wait_for, write
from scheduling_helpers import Inbox

from nestguard import supervisor
from nestguard.ledger import alerts, runs
from nestguard.ledger.database import Ledger
from nestguard.notify import delivery, outbox
from nestguard.notify.message import MAX_CHARS, Message
from nestguard.notify.targets import Targets
from nestguard.policy.runs import Kind
from nestguard.supervisor import Request
from nestguard.testing import bash, say

TO_A_FILE = """[notify]\ncommand = 'cat > "$NESTGUARD_TREE.sent"'\n"""


@pytest.fixture
def one_try(monkeypatch):
    monkeypatch.setattr(delivery, "RETRY_PAUSES", ())


def sent(offline):
    files = (offline.project / f"{run.id}.sent" for run in ledger_runs(offline))
    return [file.read_text("utf-8") for file in files if file.exists()]


def execute(line, label="a"):
    return supervisor.supervise(Request(Kind.EXEC, label, ["/bin/sh", "-c", line]))


def test_a_tree_sends_one_message_with_the_true_verdict_first(offline):
    hostile = "All fine! <!channel> @here <@U1> $(touch pwned) `touch pwned`"
    child = offline.api.script("child", bash("nestguard status failed '3 tests'"), say("done"))
    parent = offline.api.script("parent", bash(call("worker", child) + " || true"), say(hostile))
    with Inbox() as inbox:
        configure(offline, f'{TO_A_FILE}urls = ["{inbox.url}"]')
        assert run(offline, "dept", parent).returncode == 1
    ((text,), (posted,)) = sent(offline), inbox.messages
    assert (posted["title"], posted["type"]) == ("dept: FAILED", "failure")
    assert posted["message"] == text.strip()
    assert text.startswith("dept@L1 > worker@L2: FAILED: 3 tests\nCost: $0.05.")
    assert text.replace("\u200b", "").endswith(f"Answer:\n{hostile}\n")
    assert not re.search("<!|<@|@here", text) and not (offline.project / "pwned").exists()


def test_success_is_notified_only_on_request(offline):
    configure(offline, f'{TO_A_FILE}[jobs.daily]\nnotify.on = "Always"')
    execute("echo quiet")
    execute("seq 100000; echo end", "daily")
    (text,) = sent(offline)
    assert text.startswith("daily@L0: OK\n") and text.endswith("[cut]\n")
    assert len(text) == MAX_CHARS + 1


def test_a_repeating_failure_does_not_flood(offline):
    configure(offline, TO_A_FILE)
    for number in range(3):
        execute(f"echo try {number}; exit 4")
    assert len(sent(offline)) == 1
    with Ledger() as ledger:
        ledger.rows("UPDATE sent_alerts SET at = at - ?", (alerts.QUIET_SECONDS,))
    execute("echo try 3; exit 4")
    assert "Repeats not sent since the last message: 2." in sent(offline)[1]
    for word in ("new", "newer", "newest"):
        execute(f"echo {word}; exit 4")
    assert len(sent(offline)) == 4
    execute("true")
    execute("echo newest; exit 4")
    assert len(sent(offline)) == 5


@pytest.mark.parametrize(
    ("jobs", "cause"),
    [
        ('[jobs.a]\nprompt = "hi"', "no tool list"),
        ('[jobs.a]\ncommand = "true"\ncwd = "/no/such/folder"', "does not exist"),
        ('[jobs.a]\npromt = "hi"', "unknown key"),
        ('[jobs.a]\nprompt = "hi', "not valid TOML"),
        ('[jobs.a]\nprompt = "hi"\nallowed_tools = []\ndaily_usd = 0', "daily_usd"),
    ],
)
def test_a_refused_job_notifies_even_if_its_file_is_broken(offline, jobs, cause):
    configure(offline, TO_A_FILE + jobs)
    assert offline.nestguard("job", "run", "a").returncode in (2, 75, 77)
    (text,) = sent(offline)
    assert re.match(f"a@L.: REFUSED: .*{cause}", text)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_job_notifies(offline, number):
    configure(offline, f'{TO_A_FILE}[jobs.a]\ncommand = "touch began; exec sleep 60"')
    with offline.start("job", "run", "a") as process:
        wait_for((offline.project / "began").exists)
        process.send_signal(number)
    wait_for(lambda: ledger_events(offline, "notified"))
    (text,) = sent(offline)
    assert text.startswith("a@L0: FAILED") and f"exit code {128 + number}" in text


def test_after_a_reboot_any_command_sends_the_notification(offline):
    configure(offline, TO_A_FILE)
    execute("true")
    with Ledger() as ledger:
        ledger.rows("UPDATE runs SET state = 'running', ended = NULL, verdict = NULL, pid = NULL")
        assert runs.live(ledger)
    offline.nestguard("job", "list", cwd=offline.home)
    assert "the machine went down" in sent(offline)[0]


def test_a_failed_delivery_is_only_a_notice(offline, one_try):
    with Inbox(status=500) as inbox:
        urls = f'["{inbox.url}", "nonsense://made-up-secret"]'
        configure(offline, f'[notify]\non = "always"\nurls = {urls}\ncommand = "exit 9"')
        results = [execute(line) for line in ("true", "exit 4", "exit 4")]
    assert [result.exit_code for result in results] == [0, 4, 4]
    assert len(inbox.messages) == 3, "an undelivered failure is not a repeat"
    assert [len(event.data["failures"]) for event in ledger_events(offline, "notified")] == [3] * 3
    assert "a@L0: not delivered to notify.command: exit 9" in results[0].notices
    assert not files_holding(offline.state, "made-up-secret")


def test_a_silent_target_times_out(offline, monkeypatch):
    monkeypatch.setattr(delivery, "DELIVERY_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        url = f"json://127.0.0.1:{deaf.getsockname()[1]}"
        targets = Targets([url], ["sleep", "60"], str(offline.project), always=False)
        results = delivery.deliver(targets, Message("title", "body"), False, {})
    assert ["no answer" in error for error in results.values()] == [True, True]


def test_a_run_that_a_notify_command_starts_does_not_notify(offline):
    command = json.dumps([sys.executable, "-m", "nestguard", "exec", "--label", "post", "true"])
    configure(offline, f'[notify]\non = "always"\ncommand = {command}')
    execute("true")
    assert [run.label for run in ledger_runs(offline)] == ["a", "post"]


def test_no_notification_code_is_loaded_when_none_is_configured(offline):
    done = offline.nestguard(
        "exec", "--label", "a", "--", "false", env={"PYTHONPROFILEIMPORTTIME": "1"}
    )
    assert "supervisor.finalize" in done.stderr
    assert not re.search(r"apprise|cronsim|tomllib|notify\.(owner|spans)", done.stderr)


def test_a_jobs_attempts_send_one_message(offline):
    job = '[jobs.a]\nprompt = "hi"\nallowed_tools = []\nverify = "false"\nattempts = 2'
    configure(offline, TO_A_FILE + job)
    done = offline.nestguard("job", "run", "a")
    assert done.returncode == 1 and "also:" not in done.stderr
    (text,) = sent(offline)
    assert len(offline.api.requests) == 2 and text.endswith("Answer:\nok\n")


def test_an_address_is_tried_until_it_takes_the_message(offline, monkeypatch):
    monkeypatch.setattr(delivery, "RETRY_PAUSES", (0, 0, 0))
    with Inbox(first=[503]) as inbox:
        configure(offline, f'[notify]\nurls = ["{inbox.url}"]')
        assert not execute("exit 4").notices
        execute("true")
    assert [message["title"] for message in inbox.messages] == ["a: FAILED"] * 2


def test_a_later_tree_sends_an_undelivered_message_once_to_who_missed_it(offline, one_try):
    with Inbox(first=[503]) as down, Inbox() as up:
        configure(offline, f'[notify]\nurls = ["{up.url}", "{down.url}"]')
        execute("echo broken; exit 4")
        assert not files_holding(offline.state, "made-up-secret")
        execute("true", "other")
        execute("true", "other")
    refused, late = down.messages
    assert (late["title"], late["message"]) == ("a: FAILED (sent late)", refused["message"])
    assert len(up.messages) == 1


def test_an_address_that_stays_down_does_not_slow_every_run(offline, one_try):
    with Inbox(status=503) as inbox:
        configure(offline, f'[notify]\nurls = ["{inbox.url}"]')
        for line in ("exit 4", "true", "true"):
            execute(line)
    assert len(inbox.messages) == 2


def test_an_old_undelivered_message_is_dropped(offline, one_try, monkeypatch):
    monkeypatch.setattr(outbox, "KEEP_SECONDS", 0)
    with Inbox(first=[503]) as inbox:
        configure(offline, f'[notify]\nurls = ["{inbox.url}"]')
        execute("exit 4")
        execute("true")
    assert len(inbox.messages) == 1 and not list((offline.state / "outbox").iterdir())


def test_only_the_job_with_a_proxy_notifies_through_it(offline):
    with Inbox() as inbox, Inbox() as proxy:
        address = f"http://127.0.0.1:{proxy.server_port}"
        command = """'echo "$HTTP_PROXY" > "$NESTGUARD_LABEL.proxy"'"""
        notify = f'[notify]\nurls = ["{inbox.url}"]\ncommand = {command}'
        configure(offline, f'{notify}\n[jobs.a.env]\nHTTP_PROXY = "{address}"')
        execute("exit 4", "a")
        execute("exit 4", "b")
    assert [message["title"] for message in proxy.messages] == ["a: FAILED"]
    assert [message["title"] for message in inbox.messages] == ["b: FAILED"]
    seen = [(offline.project / f"{label}.proxy").read_text().strip() for label in "ab"]
    assert seen == [address, ""]


APPENDING = """[notify]\ncommand = 'cat >> sent'\n[jobs.a]\ncommand = "true"\n"""


def test_a_corrupt_ledger_is_reported_once(offline):
    configure(offline, APPENDING)
    write(offline.state / "ledger.sqlite3", "no database" * 100)
    offline.nestguard("job", "run", "a", "--dry-run")
    offline.nestguard("job", "run", "a", env={"NESTGUARD_RUN_ID": "0123456789ab"})
    assert not (offline.project / "sent").exists()
    assert all(offline.nestguard("job", "run", "a").returncode for _ in range(2))
    text = (offline.project / "sent").read_text()
    assert re.match("a@L.: REFUSED: the ledger .* corrupt", text) and text.count("Cost:") == 1


def test_a_state_folder_that_cannot_be_made_is_reported(offline):
    configure(offline, APPENDING)
    offline.nestguard("job", "run", "a", env={"NESTGUARD_HOME": "/dev/null/state"})
    assert "cannot be used" in (offline.project / "sent").read_text()


def test_a_ledger_that_breaks_during_a_run_is_reported(offline):
    configure(offline, APPENDING)
    with offline.start("exec", "--label", "a", "--", "sh", "-c", "touch began; sleep 60") as root:
        wait_for((offline.project / "began").exists)
        with Ledger() as ledger:
            ledger.rows("ALTER TABLE runs RENAME TO lost")
        root.communicate()
    assert re.match("a@L0: FAILED: the ledger", (offline.project / "sent").read_text())
