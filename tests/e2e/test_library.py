"""The library inside somebody's program: beside its threads, tasks, forks and limits."""

import asyncio
import contextlib
import contextvars
import gc
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from helpers import ledger_runs, processes, run, stand_in, wait_for

from nestguard import Board, Refusal, run_child, run_child_async, tree
from nestguard.ledger import runs
from nestguard.ledger.database import Ledger
from nestguard.testing import bash, say


def program(code, **popen):
    command = [sys.executable, "-W", "error", "-c", textwrap.dedent(code)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **popen)


def parents(offline):
    labels = {each.id: each.label for each in ledger_runs(offline)}
    return {each.label: labels.get(each.parent) for each in ledger_runs(offline)}


def test_blocks_in_sibling_tasks_are_two_trees(offline):
    async def main():
        both_open, first_ended = asyncio.Barrier(2), asyncio.Event()

        async def first():
            async with tree("one"):
                await both_open.wait()
                await run_child_async("a", "hi", allowed_tools=[])
            first_ended.set()

        async def second():
            await asyncio.to_thread(wait_for, lambda: ledger_runs(offline))
            with tree("two"):
                await both_open.wait()
                await first_ended.wait()
                await run_child_async("b", "hi", allowed_tools=[])

        await asyncio.gather(first(), second())

    asyncio.run(main())
    assert parents(offline) == {"one": None, "two": None, "a": "one", "b": "two"}


def test_a_cancelled_async_block_stops_its_tree(offline):
    offline.api.script("a", bash("sleep 600"))

    async def block():
        async with tree("t"):
            await run_child_async("a", "[[a]]", allowed_tools="Bash")

    async def main():
        task = asyncio.create_task(block())
        await asyncio.to_thread(wait_for, lambda: offline.api.requests)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert [each.verdict.code for each in ledger_runs(offline)] == [130, 130]
    assert processes(offline) == []


@pytest.fixture
def sibling_trees(offline):
    """Two blocks that stay open, each in a thread of its own."""
    opened, leave = [], threading.Event()

    def block(label):
        with tree(label) as each:
            opened.append((each, contextvars.copy_context()))
            leave.wait()

    with ThreadPoolExecutor() as pool:
        blocks = []
        for count, label in enumerate(("one", "two"), 1):
            blocks.append(pool.submit(block, label))
            wait_for(lambda count=count: len(opened) == count)
        yield opened
        leave.set()
    assert [each.exception() for each in blocks] == [None, None]


def test_blocks_in_sibling_threads_are_two_trees(offline, sibling_trees):
    (_, context), (two, _) = sibling_trees
    assert context.run(run_child, "a", "hi", allowed_tools=[]).ok
    assert run(offline, "b", "hi", env={"NESTGUARD_RUN_ID": two.run_id}).returncode == 0
    assert parents(offline) == {"one": None, "two": None, "a": "one", "b": "two"}


def test_a_call_that_could_belong_to_either_tree_is_an_error(offline, sibling_trees):
    with pytest.raises(Refusal, match=r"several trees are open \(one, two\)"):
        run_child("a", "hi", allowed_tools=[])
    done = run(offline, "b", "hi")
    assert done.returncode == 2 and "NESTGUARD_RUN_ID" in done.stderr
    assert offline.api.requests == []


@pytest.mark.parametrize("block", ["outer()", "asyncio.run(async_outer())"])
def test_a_block_in_another_thread_stays_under_the_main_threads(offline, block):
    code = f"""
        import asyncio, concurrent.futures
        from nestguard import run_child, tree

        def inner():
            with tree("inner"):
                run_child("a", "hi", allowed_tools=[])

        def outer():
            with tree("outer"):
                pool.submit(inner).result()

        async def async_outer():
            async with tree("outer"):
                await asyncio.get_running_loop().run_in_executor(pool, inner)

        (pool := concurrent.futures.ThreadPoolExecutor(1)).submit(int)
        {block}
    """
    with program(code) as host:
        assert host.wait() == 0
    assert parents(offline) == {"outer": None, "inner": "outer", "a": "inner"}


def test_a_block_in_a_script_under_exec_is_its_child(offline):
    code = "import nestguard\nwith nestguard.tree('inner'): pass"
    assert (
        offline.nestguard("exec", "--label=job", "--", sys.executable, "-c", code).returncode == 0
    )
    assert parents(offline) == {"job": None, "inner": "job"}


def test_a_fork_works_under_the_block_that_is_open_when_it_is_given_work(offline):
    code = """
        import multiprocessing, os, sys, warnings
        from nestguard import run_child, tree
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking beside threads

        with tree("outer"):
            if not os.fork():
                sys.exit()  # which leaves the block
            os.wait()
            with multiprocessing.get_context("fork").Pool(1) as pool, tree("inner"):
                pool.apply(run_child, ("a", "hi"), {"allowed_tools": []})
    """
    with program(code) as host:
        assert host.wait(30) == 0
    assert parents(offline) == {"outer": None, "inner": "outer", "a": "inner"}


def test_a_second_ctrl_c_does_not_cut_the_stop_short(offline):
    offline.api.script("a", bash("touch started; sleep 600"))
    code = "import nestguard; nestguard.run_child('a', '[[a]]', allowed_tools='Bash')"
    with program(code, stderr=subprocess.DEVNULL) as host:
        wait_for((offline.project / "started").exists)
        while host.poll() is None:
            host.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                host.wait(0.03)
    assert ledger_runs(offline)[0].verdict.code == 130


def test_a_dropped_ledger_closes(offline):
    before = psutil.Process().num_fds()
    for _ in range(50):
        Board("b")
    gc.collect()
    assert psutil.Process().num_fds() <= before + 3


@pytest.mark.parametrize("option", ["dry_run", "model", "attempts", "max_budget_usd"])
def test_an_option_that_does_not_apply_to_a_tree_is_an_error(option):
    with pytest.raises(TypeError, match=f"'{option}' does not apply to a tree"):
        tree("t", **{option: 1})


FORKING = """
    import multiprocessing, os, sys, threading, time, warnings
    from nestguard import run_child
    warnings.simplefilter("ignore", DeprecationWarning)  # about forking beside threads

    def work(label):
        return run_child(label, "hi", allowed_tools=[]).verdict

    live = threading.Thread(target=run_child, args=("a", "[[a]]"), kwargs={"allowed_tools": "Bash"})
    live.start()
    while not os.path.exists("started"):
        time.sleep(0.01)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        print("forked", flush=True)
        live.join()
        print(*pool.map(work, "wxyz", 1), flush=True)
"""
WAITS = bash("touch started; until [ -e go ]; do sleep 0.05; done")


def test_workers_forked_beside_a_live_run_lose_no_record(offline):
    offline.api.script("a", WAITS, say("done"))
    with program(FORKING) as host:
        host.stdout.readline()
        (offline.project / "go").touch()
        assert host.stdout.read() == "w@L1: OK x@L1: OK y@L1: OK z@L1: OK\n"
    assert sorted(each.label for each in ledger_runs(offline) if each.verdict.ok) == list("awxyz")


def test_forked_workers_do_not_hide_the_supervisors_death(offline):
    offline.api.script("a", WAITS)
    with program(FORKING) as host:
        host.stdout.readline()
        own = psutil.Process(host.pid)
        workers = [each for each in own.children() if each.cmdline() == own.cmdline()]
        for worker in workers:
            worker.suspend()  # They would end with the pool's pipes.
        host.kill()
        try:
            assert len(workers) == 2 and wait_for(lambda: ledger_runs(offline)[0].ended, 20)
        finally:
            for worker in workers:
                worker.kill()


def test_ctrl_c_at_any_moment_leaves_no_live_run_and_no_zombie(offline):
    code = """
        import signal, psutil
        from nestguard import run_child

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for ms in (2, 5, 8, 12, 16, 20, 30, 50, 90):
            signal.setitimer(signal.ITIMER_REAL, ms / 1000)
            try:
                run_child("a", "[[a]]", allowed_tools="Bash")
            except KeyboardInterrupt:
                print(len(psutil.Process().children()), end="")
    """
    offline.api.script("a", bash("sleep 600"))
    with program(code) as host:
        assert host.stdout.read() == "0" * 9
    assert {each.verdict.code for each in ledger_runs(offline)} == {130}


@pytest.mark.parametrize(
    "calls",
    [
        "run_children('m', '{}', map(str, range(80)), jobs=40, max_parallel=40, **options)",
        "asyncio.run(gathered(run_child_async('a', 'hi', **options) for _ in range(80)))",
        "sum(asyncio.run(gathered(run_children_async('m', '{}', ['a', 'b'], attempts=2, **options)"
        " for _ in range(40))), [])",
    ],
    ids=["a wide map", "gathered calls", "gathered maps"],
)
@pytest.mark.load
def test_runs_queue_where_open_files_are_few(offline, calls):
    code = f"""
        import asyncio, resource
        from nestguard import *

        async def gathered(calls):
            return await asyncio.gather(*calls)

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        options = dict(allowed_tools=[])
        print(sum(result.ok for result in {calls}))
    """
    with program(code, env={**offline.env, **stand_in(offline)}) as host:
        assert host.stdout.read() == "80\n"


def test_a_long_read_does_not_fail_another_threads_write(offline):
    for label in "ab":
        offline.nestguard("exec", "--label", label, "--", "true")
    with Ledger() as shared, Ledger() as other, ThreadPoolExecutor() as pool:
        first = ledger_runs(offline)[0]
        reading = shared.each("SELECT * FROM runs")
        next(reading)
        runs.update(other, first, task="other")
        write = pool.submit(runs.update, shared, first, task="shared")
        assert len(list(reading)) == 1 and write.result().task == "shared"


def test_ctrl_c_while_the_thread_starts_is_waited_for(offline, monkeypatch):
    start = threading.Thread.start

    def interrupted(thread):
        monkeypatch.undo()
        start(thread)
        wait_for(lambda: offline.api.requests)
        raise KeyboardInterrupt

    prompt = offline.api.script("a", bash("sleep 600"))
    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run_child("a", prompt, allowed_tools="Bash")
    assert [each.verdict and each.verdict.code for each in ledger_runs(offline)] == [130]
