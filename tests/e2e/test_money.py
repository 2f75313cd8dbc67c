"""A tree is bounded in money, width and count, and every dollar is on the ledger."""

import dataclasses
import time
from pathlib import Path

import pytest
from helpers import (
    call,
    configure,
    ledger_events,
    ledger_runs,
    log_in_with_a_subscription,
    recorded_usd,
    run,
    run_args,
    stand_in,
    wait_for,
    write,
)

from nestguard.config import paths
from nestguard.ledger import spend
from nestguard.ledger.database import Ledger
from nestguard.policy.usage import Usage
from nestguard.testing import agent, bash, error, say, stall

ANSWER = say("my answer", usd=0.07)


def test_a_parent_can_spend_what_its_child_did_not(offline):
    steps = bash(call("b", "hi")), *[bash("true", usd=0.5)] * 4, ANSWER
    assert run(offline, "a", offline.api.script("a", *steps), "--tree-budget", "3").returncode == 0


@pytest.mark.parametrize(
    ("options", "claude", "cap", "budget"),
    [
        ([], [], 3, 10),
        (["--tree-budget", "2"], [], 2, 2),
        (["--tree-budget", "0.1"], [], 0.1, 0.1),
        ([], ["--max-budget-usd", "25"], 25, 25),
    ],
)
def test_nothing_is_held_back_from_a_childless_run(offline, options, claude, cap, budget):
    assert run(offline, "a", "hi", *options, claude=claude).returncode == 0
    assert [(r.cap, r.budget) for r in ledger_runs(offline)] == [(cap * 1e6, budget * 1e6)]


def test_a_child_can_only_lower_its_limits(offline):
    greedy = ["--tree-budget", "99", "--max-depth", "5", "--timeout", "9h"]
    children = [
        call("b", "hi", *greedy, claude=["--max-budget-usd", "50"]),
        call("b", "hi", claude=["--max-budget-usd", "0.2"]),
        call("b", "hi", "--tree-budget", "0.4"),
    ]
    run(offline, "a", offline.api.script("a", bash(";".join(children)), ANSWER))
    root, *below = ledger_runs(offline)
    assert [r.cap for r in below] == [1_000_000, 200_000, 400_000]
    assert (below[0].max_depth, below[0].deadline) == (3, root.deadline)


@pytest.mark.parametrize("slots", [1, 2])
def test_max_parallel_queues_without_deadlock(offline, slots):
    def two(label):
        return bash(f"{call(label, f'[[{label}]]')} & {call(label, f'[[{label}]]')} & wait")

    offline.api.script("leaf", say("leaf", delay=0.3))
    offline.api.script("mid", two("leaf"), ANSWER)
    prompt = offline.api.script("root", two("mid"), ANSWER)
    assert run(offline, "root", prompt, "--max-parallel", str(slots)).returncode == 0
    leaves = ledger_runs(offline, "leaf")
    assert len(leaves) == 4 and ledger_events(offline, "waiting")
    assert max(sum(o.started <= r.started < o.ended for o in leaves) for r in leaves) <= slots


def test_max_runs_refuses(offline):
    prompt = offline.api.script("a", bash("; ".join([call("b", "hi")] * 3)), ANSWER)
    done = run(offline, "a", prompt, "--max-runs", "3")
    assert done.returncode == 3 and "max_runs" in done.stderr
    assert [r.verdict.code for r in ledger_runs(offline, "b")] == [0, 0, 75]


@pytest.mark.parametrize("subscription", [False, True])
def test_cost_is_saved_while_a_run_is_live(offline, subscription):
    if subscription:
        log_in_with_a_subscription(offline)
    prompt = offline.api.script("a", bash("true", usd=0.9), stall())
    with offline.start(*run_args("a", prompt)) as process:
        wait_for(lambda: 0.89 < recorded_usd(offline) <= 0.9 and len(offline.api.requests) == 2)
        process.terminate()
    (ended,) = ledger_runs(offline)
    # The API may have billed the request that it never answered.
    assert (ended.spent, ended.exact) == (900_000, False)
    assert ended.billing == ("subscription" if subscription else "api")


def test_under_a_subscription_metering_makes_no_network_call(offline, dead_end_proxy):
    log_in_with_a_subscription(offline)
    # With that switch set, `claude` would skip the call that this test looks for.
    del offline.env["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"]
    proxy = dict.fromkeys(("HTTPS_PROXY", "HTTP_PROXY"), dead_end_proxy.url)
    prompt = offline.api.script("a", *[bash("true")] * 20, ANSWER)
    assert run(offline, "a", prompt, env={**proxy, "NO_PROXY": "127.0.0.1"}).returncode == 0
    # Starting and ending make a handful of attempts. There were 40 readings.
    assert 0 < dead_end_proxy.connections < 20


def test_tokens_are_booked_by_model_with_subagents_once(offline):
    offline.api.script("sub", say("x", usd=0.1))
    prompt = offline.api.script("a", agent("[[sub]]", "[[sub]]"), say("done"))
    assert run(offline, "a", prompt, tools="Agent").returncode == 0
    with Ledger() as ledger:
        usage = spend.usage_of(ledger, ledger_runs(offline)[0].id)
    cost = round(offline.api.billed_usd * 1e6)
    ((model, used),) = usage.items()
    assert model.startswith(offline.api.requests[0].body["model"])
    assert used in [Usage(cost, 0, cost // price) for price in (20, 25)]


@pytest.mark.load
@pytest.mark.no_ledger
def test_64_runs_at_once_on_a_new_ledger_lose_nothing(offline):
    env = stand_in(offline, usd=0.25)
    started = [offline.start(*run_args(f"r{n}", "hi"), env=env) for n in range(64)]
    assert [(*process.communicate(), process.returncode) for process in started] == [
        ("hi\n", "", 0)
    ] * 64
    assert [r.spent for r in ledger_runs(offline)] == [250_000] * 64


def test_a_run_that_cannot_be_metered_keeps_its_cap_reserved(offline):
    env = stand_in(
        offline, lacks=["get_usage", "get_session_cost"], fault="answer after two readings"
    )
    done = run(offline, "a", "hi", env=env)
    assert done.returncode == 0 and "its whole cap stays reserved" in done.stderr
    assert run(offline, "a", "hi", claude=["--continue"], env=env).returncode == 2


def test_jobs_that_start_together_cannot_pass_the_daily_cap(offline):
    configure(offline, "[limits]\ndaily_usd = 2\nlevel_usd = [1.5]")
    cheap = [
        offline.start(*run_args("a", offline.api.script("a", say("x", delay=0.5))))
        for _ in range(3)
    ]
    assert [p.communicate() and p.returncode for p in cheap] == [0] * 3
    assert ledger_events(offline, "waiting")
    prompt = offline.api.script("b", bash("true", usd=0.1))
    endless = [offline.start(*run_args("b", prompt)) for _ in range(4)]
    assert {p.communicate() and p.returncode for p in endless} <= {3, 75}
    assert 2 <= offline.api.billed_usd <= 2.2
    assert run(offline, "c", "hi").returncode == 75


def test_a_jobs_cap_binds_only_its_own_branch(offline):
    configure(offline, "[jobs.a]\nmonthly_usd = 1.5")
    offline.api.script("b", say("x", usd=0.9))
    prompt = offline.api.script("a", bash(call("b", "[[b]]")), say("x", usd=0.4))
    assert run(offline, "a", prompt).returncode == 0
    refused = run(offline, "a", "hi")
    assert (
        refused.returncode == 75
        and "$0.19 is left of the $1.50 monthly_usd cap of a" in refused.stderr
    )
    assert run(offline, "other", "hi").returncode == 0


def test_the_day_is_the_local_calendar_day(offline):
    with Ledger() as ledger, ledger.write():
        ledger.rows("INSERT INTO spend VALUES ('', ?, 100000000, 0)", (time.time() // 900 - 8,))

    def at_local_hour(hour):
        return {"TZ": f"XXX{(time.gmtime().tm_hour - hour + 12) % 24 - 12:+d}"}

    assert run(offline, "a", "hi", env=at_local_hour(12)).returncode == 75
    assert run(offline, "a", "hi", env=at_local_hour(0)).returncode == 0


def test_the_users_own_limits_hold_whatever_the_project_says(offline):
    write(Path(paths.user_config_file()), '[limits]\ndaily_usd = 1\ndeny = ["Bash(rm *)"]')
    configure(offline, "[limits]\ndaily_usd = 500\ndeny = []")
    run(offline, "a", "hi")
    (ended,) = ledger_runs(offline)
    assert "Bash(rm *)" in ended.permissions.deny
    run(offline, "a", offline.api.script("a", say("x", usd=1)))
    assert "the $1.00 daily_usd cap" in run(offline, "a", "hi").stderr


def test_a_pause_refuses_runs_until_resume(offline):
    def codes():
        return [offline.nestguard("exec", "--label", x, "--", "true").returncode for x in "ab"]

    for command, expected in [("pause a", [75, 0]), ("pause", [75, 75]), ("resume", [0, 0])]:
        assert offline.nestguard(*command.split()).returncode == 0
        assert codes() == expected
    assert offline.nestguard("exec", "--label", "a", "--", "nestguard", "resume").returncode == 77


def test_a_bad_or_missing_login_ends_before_the_retries_do(offline):
    assert run(offline, "a", offline.api.script("a", error(401))).returncode == 78
    assert len(offline.api.requests) <= 3
    del offline.env["ANTHROPIC_API_KEY"]
    assert run(offline, "a", "hi").returncode == 78


@pytest.mark.parametrize("status", [500, 529, 429])
def test_an_outage_blocks_nothing(offline, status):
    prompt = offline.api.script("a", error(status))
    assert run(offline, "a", prompt, env={"CLAUDE_CODE_MAX_RETRIES": "0"}).returncode == 69
    assert run(offline, "a", "hi").returncode == 0


def test_a_usage_limit_holds_that_login_until_resume(offline):
    key = {"ANTHROPIC_API_KEY": offline.env["ANTHROPIC_API_KEY"]}
    log_in_with_a_subscription(offline)
    resets = int(time.time()) + 7200
    limit = {"status": "rejected", "reset": str(resets), "representative-claim": "five_hour"}
    headers = {f"anthropic-ratelimit-unified-{name}": value for name, value in limit.items()}
    prompt = offline.api.script("a", error(429, "limit", headers))
    for _ in range(2):
        done = run(offline, "a", prompt, env={"TZ": "UTC"})
        assert done.returncode == 69 and time.strftime("%H:%M", time.gmtime(resets)) in done.stderr
        assert len(offline.api.requests) == 1
    assert run(offline, "other-login", "hi", env=key).returncode == 0

    configure(offline, "[jobs.patient]\nwait_for_reset = true")
    with offline.start(*run_args("patient", "hi")) as patient:
        wait_for(lambda: ledger_events(offline, "waiting"))
        offline.nestguard("resume")
        assert patient.communicate()[0] == "ok\n"


def test_billing_subscription_refuses_a_stray_api_key(offline):
    key = {"ANTHROPIC_API_KEY": offline.env["ANTHROPIC_API_KEY"]}
    log_in_with_a_subscription(offline)
    configure(offline, '[jobs.a]\nbilling = "subscription"')
    done = run(offline, "a", "hi", env=key)
    assert (done.returncode, offline.api.requests) == (78, [])
    assert "ANTHROPIC_API_KEY" in done.stderr
    assert run(offline, "a", "hi").returncode == 0


def test_extra_usage_is_no_usage_limit(offline):
    log_in_with_a_subscription(offline)
    limit = {
        "status": "rejected",
        "reset": str(int(time.time()) + 7200),
        "overage-status": "allowed",
    }
    headers = {f"anthropic-ratelimit-unified-{name}": value for name, value in limit.items()}
    first = dataclasses.replace(bash("true"), headers=headers)
    assert run(offline, "a", offline.api.script("a", first, error(400))).returncode == 1
    assert run(offline, "a", "hi").returncode == 0


def test_trees_that_all_wait_on_the_daily_cap_still_get_their_children(offline):
    configure(offline, "[limits]\ndaily_usd = 0.9")
    both_started = (
        "touch $NESTGUARD_RUN_ID.up; until [ $(ls *.up | wc -l) = 2 ]; do sleep 0.05; done"
    )
    prompt = offline.api.script("a", bash(f"{both_started}; {call('b', 'hi')}"), say("x"))
    roots = [offline.start(*run_args("a", prompt, claude=["--max-budget-usd=0.4"])) for _ in "12"]
    assert [root.communicate() and root.returncode for root in roots] == [0, 0]
