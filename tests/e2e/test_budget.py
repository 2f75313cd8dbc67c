"""Each limit on money against the API's own bill: it holds, and it refuses nothing that fits."""

import json
import time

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
)

from nestguard.claude.gate import ANSWER_NOW
from nestguard.testing import agent, bash, say, stall, together, tool

TOOLS = "Bash,Agent"
TEN = [call(f"w{n}", "[[forever]]") for n in range(10)]
both_places = pytest.mark.parametrize("background", [False, True], ids=["foreground", "background"])
both_logins = pytest.mark.parametrize("subscription", [False, True], ids=["key", "subscription"])


def under_load(*values):
    return pytest.param(*values, marks=pytest.mark.load)


def is_told_to_answer(request):
    return ANSWER_NOW in json.dumps(request.body)


def obedient(*steps, answer):
    """A model that follows its script until it is told to answer."""
    return [lambda r, step=step: answer if is_told_to_answer(r) else step for step in steps]


def at_once(calls):
    return " & ".join(calls) + " & wait"


def cache_write(usd, **more):
    return {"usd": 0, "cache_write_usd": usd, **more}


def script_subagent_runaways(api, background, children, **pace):
    """Children that each start five subagents, whose every request is a $0.50 cache write."""
    api.script("sub", bash("true", **cache_write(0.5, **pace)))
    api.script("child", agent(*["[[sub]]"] * 5, background=background), say("child's answer"))
    calls = [call(f"w{n}", "[[child]]", tools=TOOLS) for n in range(children)]
    return api.script("root", bash(at_once(calls)), say("my answer"))


def assert_true_ledger(offline):
    assert recorded_usd(offline) == pytest.approx(offline.api.billed_usd, abs=1e-4)
    assert all(each.exact for each in ledger_runs(offline))


@pytest.mark.parametrize(
    "commands",
    [
        under_load(TEN),
        ["; ".join(TEN)],
        [at_once(TEN)],
        under_load([at_once(["claude -p '[[forever]]'"] * 10)]),
    ],
    ids=["a turn each", "in turn", "at once", "plain claude"],
)
def test_ten_runaways_share_one_budget(offline, commands):
    offline.api.script("forever", bash("true", usd=0.07))
    answer = say("my answer", usd=0.07)
    steps = obedient(*(bash(each, usd=0.07) for each in commands), answer, answer=answer)
    done = run(offline, "root", offline.api.script("root", *steps), "--tree-budget", "3")
    assert 2.40 <= offline.api.billed_usd <= 3.30
    assert_true_ledger(offline)
    assert done.returncode == 3 and done.stdout.startswith("my answer\n")


@pytest.mark.parametrize(
    ("background", "subscription"),
    [(True, False), under_load(False, False), under_load(False, True), under_load(True, True)],
)
def test_the_budget_holds_when_childrens_subagents_spend(offline, background, subscription):
    if subscription:
        log_in_with_a_subscription(offline)
    prompt = script_subagent_runaways(offline.api, background, 10, seconds=0.1)
    done = run(offline, "root", prompt, tools=TOOLS)
    assert 8 <= offline.api.billed_usd <= 11
    assert_true_ledger(offline)
    assert done.returncode == 3 and done.stdout.startswith("my answer\n")


def test_the_daily_cap_holds_over_such_trees(offline):
    configure(offline, "[limits]\ndaily_usd = 10\nlevel_usd = [3, 3]")
    prompt = script_subagent_runaways(offline.api, False, 2, seconds=0.1)
    trees = [offline.start(*run_args("root", prompt, tools=TOOLS)) for _ in range(3)]
    assert all(each.communicate()[0].startswith("my answer\n") for each in trees)
    assert "of the $10.00 daily_usd cap" in run(offline, "late", "hi").stderr
    assert 8 <= offline.api.billed_usd <= 11
    assert_true_ledger(offline)


def test_trees_that_fit_the_daily_cap_together_all_finish(offline):
    configure(offline, "[limits]\ndaily_usd = 1.41")
    steps = [bash("sleep 1", **cache_write(0.35)), bash("true"), say("done")]
    prompt = offline.api.script("root", *steps)
    trees = [offline.start(*run_args("root", prompt)) for _ in range(3)]
    assert [each.communicate()[0] for each in trees] == ["done\n"] * 3
    assert offline.api.billed_usd == pytest.approx(1.11)


@both_places
def test_a_root_whose_own_subagents_spend_it_all_still_answers(offline, background):
    offline.api.script("sub", bash("true", **cache_write(0.5, seconds=0.05)))
    start, answer = agent(*["[[sub]]"] * 5, background=background), say("my answer")
    prompt = offline.api.script("root", *obedient(start, say("working"), answer=answer))
    done = run(offline, "root", prompt, "--tree-budget", "3", tools=TOOLS)
    assert 3 <= offline.api.billed_usd <= 4
    assert_true_ledger(offline)
    assert done.returncode == 3 and "my answer\n" in done.stdout
    assert "of $3.00, the budget of root@L1" in done.stdout


def test_a_root_that_forgets_to_answer_is_stopped_within_the_overrun(offline):
    api = offline.api
    api.script("forever", bash("true", usd=0.1))
    api.script("root", bash("; ".join(TEN[:3])), bash("touch $RANDOM.late", usd=0.1))
    assert run(offline, "root", "[[root]]", "--tree-budget", "3").returncode == 3
    assert 3 <= api.billed_usd == recorded_usd(offline) <= 3.3
    told = [request for request in api.seen("root") if is_told_to_answer(request)]
    assert (
        told and len(list(offline.project.glob("*.late"))) == len(api.seen("root")) - len(told) - 1
    )


def test_runs_without_hooks_keep_to_the_budget_too(offline):
    # Nothing can hold such a run's next request, so the stop needs the time of a real response.
    offline.api.script("", bash("true", usd=0.2, seconds=0.5))
    items = ["a", "b", "c", "d", "--", "-p", "{}", "--bare", "--allowedTools", "Bash"]
    assert offline.nestguard("map", "--label", "m", "--tree-budget", "4", *items).returncode == 3
    assert 3 <= offline.api.billed_usd <= 4.4


def test_a_run_at_its_own_cap_names_that_limit(offline):
    offline.api.script("forever", bash("true", usd=0.3))
    done = run(offline, "root", offline.api.script("root", bash(TEN[0]), say("x")))
    assert "of $1.00, the cap of w0@L2" in done.stdout and "level_usd" in done.stdout


@pytest.mark.load
def test_eight_managers_with_three_workers_each_all_run(offline):
    api = offline.api
    api.script("worker", bash("true", **cache_write(0.18)), say("done", usd=0.009))
    workers = [call("worker", f"[[worker]] {n}") for n in range(3)]
    api.script("manager", bash(at_once(workers), **cache_write(0.35)), say("done", usd=0.009))
    managers = [call(f"m{n}", "[[manager]]") for n in range(8)]
    api.script("root", bash(at_once(managers), **cache_write(0.35)), say("done", usd=0.012))
    done = run(offline, "root", "[[root]]")
    assert (done.returncode, len(ledger_runs(offline, "worker"))) == (0, 24)
    assert api.billed_usd == pytest.approx(7.77) and not any(map(is_told_to_answer, api.requests))
    assert_true_ledger(offline)


def test_a_root_works_on_while_eight_managers_run_in_the_background(offline):
    api, waits = offline.api, "until [ -e go ]; do sleep 0.05; done"
    api.script("manager", bash(f"touch $$.up; {waits}", **cache_write(0.35)), say("done"))
    managers = " & ".join(call(f"m{n}", "[[manager]]") + " >/dev/null 2>&1" for n in range(8))
    steps = [
        bash(
            f"{managers} & until [ $(ls *.up | wc -l) = 8 ]; do sleep 0.1; done",
            **cache_write(0.35),
        ),
        *[bash("true", usd=0.115)] * 10,
        bash(
            "touch go; until [ $(nestguard runs --live --json | grep -c '\"id\"') = 1 ]; do :; done"
        ),
        say("done"),
    ]
    assert run(offline, "root", api.script("root", *steps)).returncode == 0
    assert api.billed_usd == pytest.approx(4.40)


@both_places
def test_healthy_subagents_that_nearly_fill_a_cap_all_finish(offline, background):
    offline.api.script("sub", bash("true", **cache_write(0.55)), say("done"))
    prompt = offline.api.script("a", agent(*["[[sub]]"] * 5, background=background), say("done"))
    done = run(offline, "a", prompt, tools=TOOLS)
    assert (done.returncode, done.stderr, len(offline.api.seen("sub"))) == (0, "", 10)
    assert_true_ledger(offline)


def test_a_subagent_that_waits_for_a_child_holds_no_money_from_it(offline):
    offline.api.script("sub", bash(call("b", "hi"), seconds=0.3), say("done"))
    prompt = offline.api.script("a", agent("[[sub]]", background=False), say("done"))
    began = time.monotonic()
    assert run(offline, "a", prompt, "--tree-budget", "0.5", tools=TOOLS).returncode == 0
    assert ledger_runs(offline, "b")[0].verdict.ok and time.monotonic() - began < 25


@both_logins
@both_places
@pytest.mark.parametrize("blow", ["terminate", "kill"])
def test_a_stop_books_the_requests_in_flight(offline, blow, background, subscription):
    if subscription:
        log_in_with_a_subscription(offline)
    configure(offline, "[limits]\nlevel_usd = [9]\ntree_usd = 20")
    offline.api.script("sub", say("mid-stream", **cache_write(0.5, seconds=600)))
    offline.api.script("b", agent(*["[[sub]]"] * 5, background=background), say("x", usd=0))
    prompt = offline.api.script("a", bash(call("b", "[[b]]", tools=TOOLS), usd=0.04))
    with offline.start(*run_args("a", prompt, tools=TOOLS)) as root:
        log = lambda: offline.nestguard("logs").stdout  # noqa: E731
        wait_for(lambda: offline.api.billed_usd >= 2.55 and log().count("mid-stream") == 5)
        getattr(root, blow)()
    wait_for(lambda: ledger_runs(offline)[0].ended)
    assert recorded_usd(offline) == pytest.approx(2.55, abs=0.01)
    # Their output so far is only estimated.
    assert [(each.exact, each.subtree_lost) for each in ledger_runs(offline)] == [
        (True, 0),
        (False, 0),
    ]


@pytest.mark.parametrize("cut", ["drop", "error"])
@pytest.mark.parametrize("where", ["main", "subagent"])
def test_a_response_that_broke_in_mid_stream_is_not_marked_exact(offline, where, cut):
    def breaks_once(request):
        is_first = len(offline.api.seen("broken")) == 1
        return (
            say("words", cache_write_usd=0.5, seconds=0.05, cut=cut) if is_first else say("words")
        )

    prompt = offline.api.script("broken", breaks_once)
    if where == "subagent":
        prompt = offline.api.script("a", agent(prompt, background=False), say("done"))
    assert run(offline, "a", prompt, tools=TOOLS).returncode == 0
    assert not ledger_runs(offline)[0].exact and "at least" in offline.nestguard("tree").stdout


def test_a_model_with_no_known_price_is_not_marked_exact(offline):
    done = run(offline, "a", "hi", claude=["--model", "claude-made-up-9"])
    assert done.returncode == 0 and "no price for claude-made-up-9" in done.stderr
    assert not ledger_runs(offline)[0].exact


@pytest.mark.parametrize("options", [[], ["--attempts", "2"]])
def test_time_in_the_queue_does_not_count_against_a_childs_timeout(offline, options):
    offline.api.script("slow", bash("touch up; sleep 4"), say("done"))
    queued = f"until [ -e up ]; do sleep 0.05; done; {call('q', 'hi', '--timeout=3s', *options)}"
    script = at_once([call("slow", "[[slow]]"), f"({queued})"])
    done = offline.nestguard("exec", "--label=a", "--max-parallel=1", "--", "sh", "-c", script)
    assert done.returncode == 0 and ledger_events(offline, "waiting")


def test_the_trees_timeout_applies_in_the_queue(offline):
    offline.api.script("", stall())
    script = at_once([call("b", "hi", "--timeout=1h")] * 2)
    options = ["--label=a", "--max-parallel=1", "--timeout=2s"]
    assert offline.nestguard("exec", *options, "--", "sh", "-c", script).returncode == 124
    assert [each.verdict.code for each in ledger_runs(offline)] == [124] * 3


@pytest.mark.parametrize(("toml", "ran"), [("", 120), ("[limits]\nmax_runs = 100", 100)])
@pytest.mark.load
def test_a_root_maps_items_count_only_against_a_stated_max_runs(offline, toml, ran):
    configure(offline, toml)
    args = ["map", "--label=m", *map(str, range(120)), "--", "-p", "{}", "--tools="]
    assert offline.nestguard(*args, env=stand_in(offline)).stdout.count(": OK\n") == ran
    assert {each.cap for each in ledger_runs(offline)[1:] if each.started} == {3_000_000}


def test_structured_output_needs_no_further_money(offline):
    schema = json.dumps({"type": "object", "properties": {"n": {"type": "integer"}}})
    offline.api.script("b", together(tool("StructuredOutput", n=1), usd=0.9))
    offline.api.script("first", say("x", usd=0.5))
    script = f"{call('a', '[[first]]')}; {call('b', '[[b]]', claude=['--json-schema', schema])}"
    done = offline.nestguard("exec", "--label=t", "--tree-budget=1", "--", "sh", "-c", script)
    assert done.returncode == 0
