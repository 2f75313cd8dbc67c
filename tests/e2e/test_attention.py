"""The report leads with what needs attention, and its commands work."""

import html
import json
import os
import re
import subprocess
import sys
import time

import pytest
from click.testing import CliRunner
from helpers import configure, write

from nestguard.cli.group import cli
from nestguard.ledger import events, runs, spend
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import OK, Cause, Refusal, failed, stopped
from nestguard.policy.runs import Kind, Run, State
from nestguard.policy.usage import Usage

BROKEN = failed(Cause.STATUS, "3 tests")
ODD_LABEL = "-it's  $HOME <b>翻訳"


def report(*options):
    return CliRunner().invoke(cli, ["report", *options], catch_exceptions=False).stdout


def items(*options):
    return json.loads(report("--json", *options))["attention"]


def paste(*commands):
    env = {**os.environ, "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    subprocess.run(["sh", "-ec", "\n".join(commands)], env=env, check=True, timeout=60)


def record(label, verdict=OK, *, days_ago=0, usd=0, **fields):
    with Ledger() as ledger:
        count, at = ledger.value("SELECT count(*) FROM runs"), time.time() - days_ago * 86_400
        run = Run(f"{count:012x}", Kind.CLAUDE, label, 1, at, "/", state=State.ENDED, started=at)
        run = run._replace(verdict=verdict, ended=at, **fields)
        runs.insert(ledger, run)
        spend.book(ledger, run, {"opus": Usage(usd * 10**6)})
    return run


def test_the_commands_on_the_page_put_things_right(offline):
    waits = ["--", "sh", "-c", "[ -e go ] || sleep 60"]
    offline.nestguard("exec", "--label", ODD_LABEL, "--timeout", "1", *waits)
    offline.nestguard("pause", "--label", ODD_LABEL)
    page = report("-o", "-")
    shown = re.findall(r'<code class="command">(.*?)</code>', page)
    resume, finish = (html.unescape(re.sub("</?span>", "", each)) for each in shown)
    assert re.fullmatch("nestguard continue [0-9a-f]{12} --timeout 2s", finish)
    assert page.index("Needs attention") < page.index("Trend of each job") and "<b>翻" not in page
    write(offline.project / "go", "")
    paste(resume, finish)
    assert "Nothing needs attention" in report("-o", "-")


def test_repeats_are_one_entry_until_a_run_succeeds(offline):
    last = [record("a", BROKEN, days_ago=age) for age in (3, 2, 1)][-1]
    record("a", started=None)  # Skipped.
    record("a", Refusal(Cause.OVERLAP, "it is running").verdict)
    record("other")
    (item,) = items()
    assert item["text"].startswith("3 times since") and item["text"].endswith("3 tests")
    assert item["command"] == f"nestguard logs {last.id}"
    assert items("--label", "a") and not items("--label", "other") and not items("--since", "1h")
    record("a")
    assert not items()


def test_skipped_runs_crowd_out_no_tree(offline):
    worked = record("a", days_ago=1)
    record("a", started=None)
    assert [top["id"] for top in json.loads(report("--json", "--trees", "1"))["trees"]] == [
        worked.id
    ]


def test_other_work_without_a_label_makes_nothing_good(offline):
    record("unnamed", BROKEN, task="one")
    record("unnamed", task="two")
    assert len(items()) == 1
    record("unnamed", task="one")
    record("b", stopped(15, "the owner", by_owner=True))
    assert not items()


def test_the_list_of_failures_has_an_end(offline):
    for number in range(23):
        record(f"job{number}", BROKEN)
    assert [item["subject"] for item in items()[19:]] == ["job3", "3 more"]


@pytest.mark.parametrize("is_bad", [True, False])
def test_a_jump_a_cap_a_missed_run_and_a_lost_message_are_listed(offline, is_bad):
    schedule = "@hourly" if is_bad else "@yearly"
    job = f'[jobs.a]\nschedule = "{schedule}"\nprompt = "hi"\n'
    configure(offline, f"[limits]\ndaily_usd = 10\n{job}")
    for age in (20, 9):
        record("a", days_ago=age, usd=2)
    last = record("a", days_ago=1 if is_bad else 0, usd=5 if is_bad else 2)
    with Ledger() as ledger:
        events.add(ledger, last.id, "notified", failures=["command: exit 1"])
        if not is_bad:
            events.add(ledger, last.id, "notified", failures=[])
    found = {item["kind"]: item["command"] for item in items()}
    kinds = ["overdue", "cap nearly spent", "not delivered", "cost jumped"]
    assert list(found) == (kinds if is_bad else [])
    if is_bad:
        assert found["overdue"] == f"cd {offline.project} && nestguard job install a"
        paste(found["cap nearly spent"], found["cost jumped"])


def test_a_broken_configuration_is_not_all_well(offline):
    configure(offline, "[limits")
    assert [item["kind"] for item in items()] == ["configuration"]
