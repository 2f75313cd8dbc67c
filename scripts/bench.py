"""Pairs nestguard with bare `claude -p`, the official SDK and a shell wrapper."""

import argparse
import functools
import random
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from bench_sizes import Sizes
from bench_timing import NESTGUARD, Bench

from nestguard.testing import (
    Offline,
    ScriptedAPI,
    bash,
    bundled_claude,
    delegate,
    say,
    stall,
    together,
    tool,
)

GATE_TURNS = 50
SDK = """
import sys, anyio
from claude_agent_sdk import ClaudeAgentOptions, query
async def main():
    options = ClaudeAgentOptions(allowed_tools=["Read", "Bash"], cli_path=sys.argv[1])
    async for message in query(prompt="hi", options=options):
        pass
    print(message.result)
anyio.run(main)
"""
WRAPPER = """out=$("$@" --output-format json) || exit
printf '%s\\n' "$out" | sed 's/.*"total_cost_usd":\\([0-9.]*\\).*/\\1/' >> costs
printf '%s\\n' "$out" | sed 's/.*"result":"\\([^"]*\\)".*/\\1/'
"""
# A long-lived program that makes one call for each line on its stdin.
HOST = """
import subprocess, sys
from pydantic import BaseModel
from nestguard import run_child
class Answer(BaseModel):
    n: int
more = {"events\\n": {"on_event": id}, "model\\n": {"json_schema": Answer}}
for line in sys.stdin:
    if line == "bare\\n":
        subprocess.run(sys.argv[1:], stdin=subprocess.DEVNULL, capture_output=True, check=True)
    else:
        options = {"allowed_tools": ["Read", "Bash"], **more.get(line, {})}
        run_child("bench", f"[[{line.strip()}]]", **options).raise_for_status()
    print(flush=True)
"""


class Overhead(Bench):
    def run(self):
        self.pair(
            {
                "bare claude -p": self.command(self.bare()),
                "nestguard run": self.command(self.guarded()),
                "shell wrapper": self.command(["sh", "-c", WRAPPER, "-", *self.bare()]),
                "bare, offered only Read and Bash": self.command(
                    [*self.bare(), "--tools=Read,Bash"]
                ),
            }
        )

    def narrow(self):
        """A user with a settings file, and a list with a rule, which needs managed settings."""
        (self.world.home / ".claude").mkdir()
        (self.world.home / ".claude/settings.json").write_text(
            '{"permissions": {"allow": ["Bash"]}}'
        )
        both = {"bare claude -p": self.bare(), "nestguard run": self.guarded()}
        self.pair({name: self.command([*a[:-1], "Read,Bash(git *)"]) for name, a in both.items()})

    def sdk(self):
        self.pair(
            {
                "nestguard run": self.command(self.guarded()),
                "official Python SDK": self.command([sys.executable, "-c", SDK, self.bare()[0]]),
            }
        )

    def library(self):
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        with self.start([sys.executable, "-c", HOST, *self.bare()], bufsize=0, **pipes) as host:

            def ask(line):
                host.stdin.write(line)
                assert host.stdout.readline()

            self.api.script("model", tool("StructuredOutput", n=1))
            lines = {"subprocess.run": b"bare\n", "run_child": b"plain\n"}
            lines |= {"with on_event": b"events\n", "with a pydantic model": b"model\n"}
            self.pair({name: functools.partial(ask, line) for name, line in lines.items()})

    def chain(self):
        for level in range(1, 5):
            for name, call in (("bare", self.bare), ("guarded", self.guarded)):
                below = shlex.join(call(f"[[{name} {level + 1}]]"))
                self.api.script(f"{name} {level}", bash(below), say("ok"))
            below = delegate("bench", f"[[tool {level + 1}]]", "Read", "Bash")
            self.api.script(f"tool {level}", below, say("ok"))
        self.pair(
            {
                "five bare levels": self.command(self.bare("[[bare 1]]")),
                "by the delegate tool": self.command(self.guarded("[[tool 1]]", "--max-depth=5")),
                "by nestguard run": self.command(self.guarded("[[guarded 1]]", "--max-depth=5")),
            },
            self.rounds // 2,
        )

    def fanout(self):
        self.api.script("slow", say("ok", delay=2))
        prompts = [f"[[slow]] {n}" for n in range(8)]
        by_shell = together(*(bash(shlex.join(self.bare(each))) for each in prompts))
        by_tool = together(*(delegate("bench", each, "Read", "Bash") for each in prompts))
        calls = {
            "eight 2 s children by the delegate tool": self.guarded("[[tool]]"),
            "eight bare Bash calls": self.bare("[[shell]]"),
        }
        self.api.script("tool", by_tool, say("ok"))
        self.api.script("shell", by_shell, say("ok"))
        self.pair({name: self.command(argv) for name, argv in calls.items()}, self.rounds // 5)

    def tree(self):
        """The memory of all that nestguard itself runs, while 30 runs are live."""
        self.api.script("leaf", stall())
        self.api.script("manager", together(*(delegate("w", f"[[leaf]] {n}") for n in range(5))))
        managers = [delegate("m", f"[[manager]] {n}", "Bash") for n in range(5)]
        prompt = self.api.script("root", together(*managers))
        with self.start(self.guarded(prompt, "--max-parallel=30", "--tree-budget=100")) as root:
            while len(self.api.seen("leaf")) < 25 and root.poll() is None:
                time.sleep(0.1)
            top = psutil.Process(root.pid)
            watchdogs = [each for each in top.children() if each.name() == "sh"]
            size = top.memory_info().rss + sum(each.memory_full_info().uss for each in watchdogs)
            root.terminate()
        print(f"  {f'supervisor and {len(watchdogs)} watchdogs':<42}{size / 2**20:9.1f} MiB")

    def map(self):
        (self.world.project / "items").write_text("\n".join(map(str, range(64))))
        xargs = f"xargs -P8 -I{{}} {shlex.join(self.bare('Edit {}'))} < items"
        ours = [NESTGUARD, "map", "--items=items", "--jobs=8", *self.guarded("Edit {}")[2:]]
        contenders = {"xargs -P8, 64 items": ["sh", "-c", xargs], "nestguard map": ours}
        self.pair({name: self.command(argv) for name, argv in contenders.items()}, self.rounds // 5)

    def gate(self):
        """Timed at the API, from a run's second request to its last, so start-up is left out."""
        (self.world.project / "note").write_text("hello")
        read = tool("Read", file_path=str(self.world.project / "note"), usd=0.001)
        prompt = self.api.script("turns", *[read] * GATE_TURNS, say("ok"))
        # With the same tools, both send requests of about the same size.
        both = {"bare": [*self.bare(prompt), "--tools=Read,Bash"], "guarded": self.guarded(prompt)}
        ms = {name: [] for name in both}
        for _ in range(self.rounds):
            for name in random.sample(list(both), len(both)):
                self.api.requests.clear()
                self.command(both[name])()
                _first, *later = self.api.seen("turns")
                assert len(later) == GATE_TURNS
                ms[name].append((later[-1].at - later[0].at) * 1000 / (len(later) - 1))
        added = [guarded - bare for bare, guarded in zip(ms["bare"], ms["guarded"], strict=True)]
        for name, each in ms.items():
            print(f"  {'a request, ' + name:<42}{statistics.median(each):9.1f} ms")
        print(f"  {'added by the gate':<42}{statistics.median(added):9.1f} ms")

    def memory(self):
        self.command(self.guarded())()
        stream = [*self.guarded(), "--output-format=stream-json"]
        cases = {
            "a run": (self.guarded(), {}),
            "1 GB of stream": (stream, self.stand_in(flood_mb=1024)),
        }
        for name, (argv, env) in cases.items():
            self.peak_memory(name, argv, env)

    def idle(self):
        prompt = self.api.script("wait", bash("sleep 14"), say("ok"))
        with self.start(self.guarded(prompt)) as process:
            time.sleep(3)
            share = psutil.Process(process.pid).cpu_percent(10)
            print(f"  {'a waiting supervisor':<42}{share:9.1f} % of a core")

    def request(self):
        for argv in (self.bare(), self.guarded("one"), self.guarded("two")):
            self.command(argv)()
        bare, one, two = self.api.requests[-3:]
        print(f"  {'first request, bare':<42}{bare.size:9} bytes")
        print(f"  {'first request, guarded':<42}{one.size:9} bytes {one.size / bare.size:4.2f}x")
        # The first system block is a billing line that varies with the prompt, bare too.
        shared = [(r.body["tools"], r.body["system"][1:]) for r in (one, two)]
        print(f"  siblings share tools and system prompt: {shared[0] == shared[1]}")

    def quick(self):
        (self.world.project / "tasks").write_text("\n".join(map(str, range(self.rounds + 1))))
        self.command([NESTGUARD, "task", "add", "--items=tasks"])()
        holder = [
            NESTGUARD,
            "exec",
            "--label=holder",
            "--",
            "sh",
            "-c",
            "echo $NESTGUARD_RUN_ID; cat",
        ]
        with self.start(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
            inside = {"NESTGUARD_RUN_ID": run.stdout.readline().decode().strip()}
            self.pair(
                {
                    'python -c "import click"': self.command(
                        [sys.executable, "-c", "import click"]
                    ),
                    "--help": self.command([NESTGUARD, "--help"]),
                    "status": self.command([NESTGUARD, "status", "ok"], env=inside),
                    "task claim": self.command([NESTGUARD, "task", "claim"], env=inside),
                    "a refusal": self.command(self.guarded("hi", "--max-depth=0"), 75, inside),
                }
            )


USUAL = [
    "run",
    "narrow",
    "sdk",
    "library",
    "chain",
    "fanout",
    "tree",
    "map",
    "gate",
    "memory",
    "idle",
    "request",
    "quick",
]
SLOW = ["continuing", "importing", "million", "others", "skipping", "steering"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"by default {USUAL}; or of {SLOW}")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    if unknown := set(options.parts) - {*USUAL, *SLOW}:
        parser.error(f"no such part: {min(unknown)}")
    for part in options.parts or USUAL:
        print(part, flush=True)
        with tempfile.TemporaryDirectory(prefix="bench-") as folder, ScriptedAPI() as api:
            world = Offline(Path(folder), api, bundled_claude())
            kind = Sizes if part in SLOW else Overhead
            getattr(kind(world, max(5, options.rounds)), part)()


if __name__ == "__main__":
    main()
