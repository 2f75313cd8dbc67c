"""Timing commands against each other.

Each round runs every contender once, in a shuffled order. A ratio is the median of the rounds'
own ratios, so that a slow moment of the machine hits both sides.
"""

import contextlib
import json
import random
import shlex
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

NESTGUARD = str(Path(sys.executable).with_name("nestguard"))
STAND_IN = Path(__file__).parents[1] / "tests" / "stand_in_claude.py"
TOOLS = ["--allowedTools", "Read,Bash"]
JOB = """[jobs.job-{0}]
schedule = "0 7 * * {1}"
prompt = "Write the weekly report."
allowed_tools = ["Read", "Bash(git *)"]
"""
CONFIGURATION = (
    '[limits]\ndaily_usd = 90000\nmonthly_usd = 900000\ndeny = ["Bash(rm *)"]\n'
    + "".join(JOB.format(n, n % 7) for n in range(17))
)


class Bench:
    def __init__(self, world, rounds):
        self.world, self.api, self.rounds = world, world.api, rounds
        (world.project / "nestguard.toml").write_text(CONFIGURATION)

    def bare(self, prompt="hi"):
        return [str(self.world.claude), "-p", prompt, *TOOLS]

    def guarded(self, prompt="hi", *options):
        return [NESTGUARD, "run", "--label", "bench", *options, "--", "-p", prompt, *TOOLS]

    def start(self, argv, env=(), **popen):
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        env = {**self.world.env, **dict(env)}
        return subprocess.Popen(argv, env=env, cwd=self.world.project, **{**quiet, **popen})

    def command(self, argv, code=0, env=()):
        def call():
            ended = self.start(argv, env).wait()
            assert ended == code, f"{shlex.join(argv)} exited with {ended}"

        return call

    def pair(self, contenders, rounds=None):
        """Print each contender's time, and its ratio to the first."""
        times = {name: [] for name in contenders}
        for _ in range(1 + (rounds or self.rounds)):
            for name in random.sample(list(contenders), len(contenders)):
                began = time.perf_counter()
                contenders[name]()
                times[name].append(time.perf_counter() - began)
        first = next(iter(times.values()))[1:]
        for name, (_warm_up, *own) in times.items():
            ratio = statistics.median(a / b for a, b in zip(own, first, strict=True))
            print(f"  {name:<42}{statistics.median(own) * 1000:9.0f} ms {ratio:7.2f}x", flush=True)

    def stand_in(self, **behaviour):
        path = self.world.home / "stand-in"
        start = shlex.join([sys.executable, "-IS", str(STAND_IN), json.dumps(behaviour)])
        path.write_text(f'#!/bin/sh\nexec {start} "$@"\n')
        path.chmod(0o755)
        return {"NESTGUARD_CLAUDE": str(path)}

    def peak_memory(self, name, argv, env=()):
        with self.start(argv, env) as process, contextlib.suppress(psutil.NoSuchProcess):
            peak, watched = 0, psutil.Process(process.pid)
            while process.poll() is None:
                peak = max(peak, watched.memory_info().rss)
                time.sleep(0.002)
        assert process.returncode == 0
        print(f"  {'peak RSS, ' + name:<42}{peak / 2**20:9.1f} MiB")
