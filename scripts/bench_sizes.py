"""Pairs each command on a small input with the same on a large one."""

import plistlib
import shutil
import subprocess
import time
from pathlib import Path

import big_history
from bench_timing import NESTGUARD, TOOLS, Bench
from big_ledger import fill

from nestguard.ledger import runs
from nestguard.ledger.database import Ledger
from nestguard.testing import stall

LEDGERS = Path(__file__).parents[1] / "build" / "ledgers"


class Sizes(Bench):
    def ledgers(self, *sizes):
        """Kept between runs, because a million rows take minutes to make."""
        for size in sizes:
            if not (home := LEDGERS / str(size)).exists():
                shutil.rmtree(draft := LEDGERS / "draft", ignore_errors=True)
                fill(str(draft), size)
                draft.rename(home)
            yield size, {"NESTGUARD_HOME": str(home)}

    def million(self):
        homes = dict(self.ledgers(100, 1_000_000))
        looks = [["costs"], ["costs", "--by=day"], ["costs", "--by=tree"], ["tree"], ["runs"]]
        for argv in [*([NESTGUARD, *look] for look in looks), self.guarded()]:
            name = " ".join(argv[1:3]).removesuffix(" --label")
            self.pair({f"{name}, {n:,} runs": self.command(argv, env=e) for n, e in homes.items()})

    def continuing(self):
        """Each kept item has its check run again, and one item keeps failing."""
        env, counts = self.stand_in(usd=0.001), (30, 300)
        for count in counts:
            options = [f"--label=m{count}", "--verify=test {} != 0", *map(str, range(count))]
            self.command([NESTGUARD, "map", *options, "--", "-p", "{}", *TOOLS], 1, env)()
        for words, code in (("continue --dry-run", 0), ("continue", 1)):
            calls = {
                n: self.command([NESTGUARD, *words.split(), f"m{n}"], code, env) for n in counts
            }
            self.pair({f"{words}, {n} items": call for n, call in calls.items()}, 3)

    def others(self):
        homes = dict(self.ledgers(10_000, 100_000))
        looks = ["logs", "report", "costs --by=job --by=week", "audit dept-ops", "audit"]
        for words in (*looks, "job list", "prune --dry-run", "stop --all"):
            argv = [NESTGUARD, *words.split()]
            self.pair(
                {f"{words}, {n:,} runs": self.command(argv, env=e) for n, e in homes.items()}, 3
            )
        env, maps = self.stand_in(usd=0.001), {}
        for count in (30, 300):
            options = ["--workspace=ws", "--max-runs=300", *map(str, range(count))]
            argv = [NESTGUARD, "map", *self.guarded("{}", *options)[2:]]
            maps[f"map into a workspace, {count} stand-ins"] = self.command(argv, env=env)
        self.pair(maps, 3)
        for count in (1000, 10_000):
            (self.world.project / f"{count}.txt").write_text("\n".join(map(str, range(count))))
            self.command([NESTGUARD, "task", "add", f"--board={count}", f"--items={count}.txt"])()
        for words in ("task claim", "task list"):
            boards = {n: [NESTGUARD, *words.split(), f"--board={n}"] for n in (1000, 10_000)}
            self.pair({f"{words}, {n:,} tasks": self.command(a) for n, a in boards.items()}, 3)

    def agents(self, count):
        """Each has a script of 60 lines. The first one's prompt is that of the history."""
        (folder := self.world.home / f"agents-{count}").mkdir()
        for n in range(count):
            prompt = f"Write report number {n}" if n else big_history.PROMPT
            steps = 'echo "step $(date)" >> "$HOME/log"\n' * 58
            (script := folder / f"{n}.sh").write_text(f'#!/bin/bash\n{steps}claude -p "{prompt}"\n')
            agent = {"Label": f"com.example.job{n}", "ProgramArguments": [str(script)]}
            agent |= {"StartInterval": 3600, "WorkingDirectory": big_history.FOLDER}
            (folder / f"{n}.plist").write_bytes(plistlib.dumps(agent))
        return [NESTGUARD, "job", "import", str(folder)]

    def importing(self):
        few, many = self.agents(17), self.agents(170)
        self.pair({"17 agents": self.command(few), "170 agents": self.command(many)}, 3)
        # Megabytes, files, the job's share of them, and the size of each tool's result.
        histories = {
            "1 MB": (1, 10, 1, 4000),
            "1 GB, all one job's": (1000, 200, 1, 50_000),
            "1 GB in 20,000 files": (1000, 20_000, 0.005, 4000),
        }
        for name, shape in histories.items():
            big_history.fill(config := self.world.home / ".claude", *shape)
            with self.start(few, stdout=subprocess.PIPE) as process:
                assert b"Bash(git log *)" in process.communicate()[0]
            self.pair({f"17 agents, {name}": self.command(few)}, 3)
            self.peak_memory(name, few)
            shutil.rmtree(config)

    def skipping(self):
        job = "[jobs.poll]\nwhen = 'false'\ncommand = 'true'\n"
        (self.world.project / "nestguard.toml").write_text(job)
        skip, old = [NESTGUARD, "job", "run", "poll"], str(self.world.home / "old")
        self.command(skip, env={"NESTGUARD_HOME": old})()
        with Ledger(old) as ledger, ledger.write():
            first = runs.named(ledger, "poll")
            for n in range(100_000):
                runs.insert(ledger, first._replace(id=f"{n:012x}"))
        homes = {"a new ledger": {}, "100,000 skips": {"NESTGUARD_HOME": old}}
        for name, argv in (("a skip", skip), ("job list", [NESTGUARD, "job", "list"])):
            self.pair({f"{name}, {home}": self.command(argv, env=e) for home, e in homes.items()})

    def steering(self):
        prompt = self.api.script("waits", stall())
        for size, env in self.ledgers(100, 100_000):
            # A copy, since the run would change the ledger that is kept.
            env = {
                name: shutil.copytree(home, self.world.home / str(size))
                for name, home in env.items()
            }
            self.api.requests.clear()
            with self.start(self.guarded(prompt), env) as live:
                while not self.api.requests and live.poll() is None:
                    time.sleep(0.05)
                calls = {w: [NESTGUARD, *w.split()] for w in ("tree", "tell bench hello")}
                self.pair(
                    {f"{w}, {size:,} runs": self.command(a, env=env) for w, a in calls.items()}
                )
                live.terminate()
