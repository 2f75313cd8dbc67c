"""Stop means stop."""

import os
import signal
import subprocess
import sys
import time
import unicodedata

import psutil
import pytest
from helpers import (
    call,
    configure,
    ledger_runs,
    processes,
    recorded_usd,
    run,
    run_args,
    script,
    stand_in,
    wait_for,
)

from nestguard.ledger import runs
from nestguard.ledger.database import Ledger
from nestguard.testing import bash, say, stall, tool

FINE = say("all fine")
FORK = "import os, sys; os.fork() or (os.setsid(), os.execvp(sys.argv[1], sys.argv[1:]))"
DETACH = f"{sys.executable} -c '{FORK}'"
# One of each kind of process that outlives an ordinary kill. macOS cannot follow the last two.
NAP = f"{sys.executable} -IS -c 'import time; time.sleep(604)'"
IS_LINUX = '[ -z "$MACOS_IMITATED" ]' if psutil.LINUX else "false"
KINDS = (
    f"nohup sleep 601 & {DETACH} {NAP}; "
    f"if {IS_LINUX}; then {DETACH} sleep 602; {DETACH} env -i sleep 603; fi"
)
STRAGGLERS = f"(trap '' TERM HUP INT; {KINDS}) >/dev/null 2>&1"


def sleepers(offline):
    return [p for p in processes(offline) if p.info["cmdline"][:1] == ["sleep"]]


def start_three_levels(offline, *options, **popen):
    """Returns once the third level is spending in a loop."""
    api = offline.api
    api.script("c", bash(STRAGGLERS), bash("sleep 0.2"))
    api.script("b", bash(call("c", "[[c]]") + " | tail -1"), FINE)
    prompt = api.script("a", bash(call("b", "[[b]]") + " || true"), FINE)
    root = offline.start(*run_args("a", prompt, *options), **popen)
    wait_for(lambda: len(api.seen("c")) >= 2)
    return root


def assert_cleared(offline):
    wait_for(lambda: not processes(offline), 10)
    assert all(each.ended for each in ledger_runs(offline))
    # A response that was on its way when the stop came may have been cut off. Claude Code then
    # counts the few tokens that it got, which the scripted API does not bill.
    assert -0.001 <= round(offline.api.billed_usd - recorded_usd(offline), 6) <= 0.01


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_the_whole_tree(offline, number):
    with start_three_levels(offline) as root:
        root.send_signal(number)
        stdout, _ = root.communicate()
    assert (root.returncode, sleepers(offline)) == (128 + number, [])
    assert stdout == f"nestguard: a@L1: FAILED: stopped by {number.name}\n"
    assert len(offline.api.seen("a") + offline.api.seen("b")) == 2
    assert_cleared(offline)


@pytest.mark.parametrize("how", ["id", "--label a", "--all"])
def test_the_stop_command_stops_the_whole_tree(offline, how):
    with start_three_levels(offline) as root:
        named = [ledger_runs(offline)[0].id[:6]] if how == "id" else how.split()
        assert offline.nestguard("stop", *named).returncode == 0
        assert sleepers(offline) == []
        assert root.wait() == 143
    assert len(offline.api.seen("a") + offline.api.seen("b")) == 2
    assert_cleared(offline)


def test_stopping_a_branch_fails_its_parent_which_goes_on(offline):
    with start_three_levels(offline) as root:
        offline.nestguard("stop", "--label", "b")
        assert root.communicate()[0].startswith("all fine\nnestguard: a@L1 > b@L2: FAILED: stopped")
    assert_cleared(offline)


def test_a_run_cannot_stop_what_is_not_below_it(offline):
    with start_three_levels(offline) as root:
        inside = ["exec", "--label", "x", "--", "nestguard", "stop"]
        assert offline.nestguard(*inside, "a").returncode == 77
        assert "nothing to stop" in offline.nestguard(*inside, "--all").stdout
        assert root.poll() is None
        root.terminate()


@pytest.mark.parametrize("group", [False, True])
def test_sigkill_of_the_root_supervisor_stops_the_whole_tree(offline, group):
    with start_three_levels(offline, "--status-file", "S", start_new_session=True) as root:
        (os.killpg if group else os.kill)(root.pid, signal.SIGKILL)
    assert_cleared(offline)
    top = ledger_runs(offline)[0]
    assert (top.verdict.code, top.exact) == (137, True)
    assert (offline.project / "S").read_text() == "FAILED\n"
    assert len(offline.api.seen("a") + offline.api.seen("b")) == 2


@pytest.mark.parametrize("victim", ["supervisor_pid", "pid"])
@pytest.mark.parametrize("label", ["b", "c"])
def test_sigkill_in_the_middle_is_a_failure_at_the_top(offline, label, victim):
    with start_three_levels(offline) as root:
        os.kill(getattr(ledger_runs(offline, label)[0], victim), signal.SIGKILL)
        stdout, _ = root.communicate()
    assert root.returncode == 1 and f"{label}@L" in stdout
    assert_cleared(offline)


def test_an_unknown_cost_is_marked_as_a_lower_bound(offline):
    offline.api.script("b", bash("true", usd=0.1), stall())
    prompt = offline.api.script("a", bash(call("b", "[[b]]")), FINE)
    with offline.start(*run_args("a", prompt)) as root:
        wait_for(lambda: len(offline.api.seen("b")) == 2)
        os.kill(ledger_runs(offline, "b")[0].pid, signal.SIGKILL)
        root.communicate()
    top, child = ledger_runs(offline)
    assert (child.spent, child.exact) == (100_000, False)
    assert (top.subtree_exact, top.subtree_lost) == (False, 1_000_000)


def test_a_frozen_supervisor_does_not_prevent_a_stop(offline):
    with start_three_levels(offline) as root:
        with Ledger() as ledger, ledger.write():  # so that it is not frozen while it writes
            root.send_signal(signal.SIGSTOP)
        offline.nestguard("stop", "--all")
        assert sleepers(offline) == [] and all(each.ended for each in ledger_runs(offline))
        root.send_signal(signal.SIGCONT)
        assert root.wait() == 143


def test_a_timeout_stops_the_run(offline):
    done = run(offline, "a", offline.api.script("a", bash(STRAGGLERS), stall()), "--timeout", "2s")
    assert done.returncode == 124 and "timed out after 2s" in done.stdout
    assert_cleared(offline)


@pytest.mark.parametrize("kind", ["run", "exec"])
def test_a_normal_end_leaves_nothing_behind(offline, kind):
    if kind == "run":
        done = run(offline, "a", offline.api.script("a", bash(STRAGGLERS), FINE))
    else:
        done = offline.nestguard(
            "exec", "--label", "a", "--", "sh", "-c", f"sleep 600 & {STRAGGLERS}"
        )
    assert (done.returncode, processes(offline)) == (0, [])


def test_a_child_that_outlives_its_parent_makes_the_parent_partial(offline):
    offline.api.script("b", bash("touch started; sleep 600"))
    command = (
        f"nohup {call('b', '[[b]]')} >/dev/null 2>&1 & until [ -e started ]; do sleep 0.05; done"
    )
    done = run(offline, "a", offline.api.script("a", bash(command), FINE))
    assert done.returncode == 3 and "a@L1 > b@L2: PARTIAL: still running" in done.stdout
    assert_cleared(offline)


def test_only_a_silent_stream_counts_as_a_stall(offline):
    configure(offline, "[limits]\nstall_timeout = 2")
    offline.api.script("b", bash("sleep 2.5"), stall())
    done = run(offline, "a", offline.api.script("a", bash(call("b", "[[b]]")), FINE))
    assert done.stdout.startswith(
        "all fine\nnestguard: a@L1 > b@L2: FAILED: claude was silent for 2s"
    )
    assert len(offline.api.seen("b")) == 2


@pytest.mark.parametrize(
    ("fault", "key", "code", "said"),
    [
        ("hang at start", "start_timeout", 124, "did not start"),
        ("linger", "linger_timeout", 0, "did not exit"),
    ],
)
def test_a_claude_that_hangs_is_killed(offline, fault, key, code, said):
    configure(offline, f"[limits]\n{key} = 0.5")
    done = run(offline, "a", "hi", env=stand_in(offline, fault=fault))
    assert (done.returncode, processes(offline)) == (code, []) and said in done.stderr


def test_a_reader_that_stops_reading_does_not_stop_the_clock(offline):
    args = run_args("a", "hi", "--timeout", "1s", claude=["--output-format=stream-json"])
    with offline.start(*args, env=stand_in(offline, flood_mb=50)) as root:
        wait_for(lambda: any(each.ended for each in ledger_runs(offline)))
        root.communicate()
    assert root.returncode == 124


def test_ctrl_c_in_a_script_is_raised_after_the_run_stops(offline):
    offline.api.script("a", bash(STRAGGLERS), stall())
    program = "import nestguard; nestguard.run_child('a', '[[a]]', allowed_tools='Bash')"
    with subprocess.Popen(
        [sys.executable, "-c", program], stderr=subprocess.PIPE, text=True
    ) as host:
        wait_for(lambda: len(offline.api.requests) == 2)
        host.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in host.stderr.read()
    assert ledger_runs(offline)[0].verdict.code == 130
    assert_cleared(offline)


def test_a_run_that_died_with_the_machine_is_settled_without_signalling_its_old_pid(offline):
    with offline.start(*run_args("a", offline.api.script("a", bash("true"), stall()))) as root:
        wait_for(lambda: len(offline.api.requests) == 2)
        everything = [psutil.Process(root.pid), *psutil.Process(root.pid).children(recursive=True)]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in everything:
                process.send_signal(number)
    wait_for(lambda: not processes(offline))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander, Ledger() as ledger:
        dead = ledger_runs(offline)[0]
        runs.update(
            ledger,
            dead,
            pid=bystander.pid,
            supervisor_pid=bystander.pid,
            pid_started=time.time() - 60,
        )
        assert offline.nestguard("exec", "--label", "next", "--", "true").returncode == 0
        assert bystander.poll() is None
    settled = ledger_runs(offline)[0]
    assert (settled.verdict.code, settled.spent, settled.exact) == (137, 10_000, False)


def test_stopping_one_tree_leaves_another_alone(offline):
    waiter = script(offline.project / "wait.sh", "until [ -e go ]; do sleep 0.05; done")
    with offline.start("exec", "--label", "other", "--", str(waiter)) as other:
        with start_three_levels(offline) as root:
            root.kill()
        wait_for(lambda: ledger_runs(offline, "a")[0].ended)
        (offline.project / "go").touch()
        assert other.wait() == 0


@pytest.mark.parametrize(
    "child", [call("late", "hi"), "claude -p hi --tools=", "sleep 9 | " + call("late", "hi")]
)
def test_a_child_that_is_still_starting_when_its_parent_ends_counts_too(offline, child):
    offline.api.script("", stall())
    done = offline.nestguard("exec", "--label", "a", "--", "sh", "-c", f"{child} & {child} &")
    assert (done.returncode, processes(offline)) == (3, [])
    assert ledger_runs(offline)[1].label in child


def test_a_kill_during_the_check_leaves_the_cost_exact(offline):
    label = unicodedata.normalize("NFD", "ガイド")
    for blow in ("kill", "stop"):
        with offline.start(*run_args(label, "hi", "--verify", "sleep 600")) as root:
            wait_for(lambda: sleepers(offline))
            root.kill() if blow == "kill" else offline.nestguard("stop", "--label", label)
        assert_cleared(offline)
    assert [(each.verdict.code, each.exact) for each in ledger_runs(offline)] == [
        (137, True),
        (143, True),
    ]


def test_a_long_command_of_a_subagents_subagent_is_not_a_stall(offline):
    configure(offline, "[limits]\nsubagent_depth = 2\nstall_timeout = 0.75")

    def delegate(mark):
        return tool("Agent", description="d", prompt=mark, run_in_background=False)

    offline.api.script("c", bash("sleep 3.3"), FINE)
    offline.api.script("b", delegate("[[c]]"), FINE)
    done = run(offline, "a", offline.api.script("a", delegate("[[b]]"), FINE), tools="Agent,Bash")
    assert (done.returncode, len(offline.api.seen("c"))) == (0, 2)


@pytest.mark.parametrize("how", ["SIGTERM", "stop", "timeout"])
def test_a_stop_does_not_wait_for_a_locked_ledger(offline, how):
    offline.api.script("b", bash("true", usd=0.1), bash("touch started; sleep 0.1", usd=0))
    prompt = offline.api.script("a", bash(call("b", "[[b]]"), usd=0.1))
    timeout = "5s" if how == "timeout" else "1h"
    with offline.start(*run_args("a", prompt, "--timeout", timeout)) as root:
        wait_for((offline.project / "started").exists)
        with Ledger() as ledger, ledger.write():
            if how == "SIGTERM":
                root.terminate()
            elif how == "stop":
                assert offline.nestguard("stop", "a").returncode == 0
            code = 124 if how == "timeout" else 143
            assert root.wait(15) == code
            assert [
                p for p in processes(offline) if p.info["cmdline"][0] == str(offline.claude)
            ] == []
    wait_for(lambda: not processes(offline))
    offline.nestguard("runs")
    assert [each.verdict.code for each in ledger_runs(offline)] == [code, code]
    assert recorded_usd(offline) == offline.api.billed_usd
