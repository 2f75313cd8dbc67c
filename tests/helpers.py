"""Shorthands for tests that drive real trees."""

import contextlib
import json
import os
import pty
import shlex
import shutil
import sys
import time
from pathlib import Path

import psutil
import pytest

from nestguard.config.load import read_values
from nestguard.ledger import events, runs
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import UsageError
from nestguard.testing import tool

# What a model says when it is asked about a denial that it has worked around.
REPORT_OK = tool("mcp__nestguard__status", status="ok")
STAND_IN = Path(__file__).with_name("stand_in_claude.py")
HAS_SANDBOX = sys.platform == "linux" and all(map(shutil.which, ("bwrap", "socat")))
NEEDS_SANDBOX = pytest.mark.skipif(
    not (HAS_SANDBOX or os.environ.get("REQUIRE_SANDBOX")),
    reason="Claude Code's sandbox is tested on Linux, with bubblewrap and socat",
)


def run_args(label, prompt, *options, tools="Bash", claude=()):
    return ["run", "--label", label, *options, "--", "-p", prompt, "--allowedTools", tools, *claude]


def call(label, prompt, *options, **more):
    """A nested call as a model would type it."""
    return shlex.join(["nestguard", *run_args(label, prompt, *options, **more)])


def run(offline, label, prompt, *options, tools="Bash", claude=(), **how):
    return offline.nestguard(*run_args(label, prompt, *options, tools=tools, claude=claude), **how)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return path


def script(path, text):
    write(path, f"#!/bin/sh\n{text}\n").chmod(0o755)
    return path


def configure(offline, toml):
    """It is validated here, where pydantic is loaded already. The command finds it in the cache."""
    path = write(offline.project / "nestguard.toml", toml)
    if offline.state.is_dir():
        with contextlib.suppress(UsageError):
            read_values([str(path)])
    return path


def give_secret(offline, source, label, name, secret):
    """As a variable of the runs of `label`. Returns the flags that their `claude` needs for it."""
    if source == "the job's env":
        configure(offline, f'[jobs.{label}]\nenv.{name} = "{secret}"')
        return []
    file = {"claude's settings": ".claude/settings.json", "--settings": "ci.json"}[source]
    path = write(offline.home / file, {"env": {name: secret}})
    return ["--settings", str(path)] if source == "--settings" else []


def stand_in(offline, **behaviour):
    """Variables that swap the real CLI for one with the faults in `behaviour`."""
    command = shlex.join([sys.executable, "-IS", str(STAND_IN), json.dumps(behaviour)])
    return {"NESTGUARD_CLAUDE": str(script(offline.home / "stand-in", f'exec {command} "$@"'))}


def ledger_runs(offline, label=None):
    with Ledger(str(offline.state)) as ledger:
        every = [runs.decode(row) for row in ledger.rows("SELECT * FROM runs ORDER BY seq")]
    return [run for run in every if label in (None, run.label)]


def ledger_events(offline, kind):
    with Ledger(str(offline.state)) as ledger:
        rows = ledger.rows("SELECT * FROM events WHERE kind = ? ORDER BY seq", (kind,))
    return [events.decode(row) for row in rows]


def recorded_usd(offline):
    return sum(run.spent for run in ledger_runs(offline)) / 1e6


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while True:
        before = time.thread_time()
        if value := condition():
            break
        assert time.monotonic() < deadline, "the condition was not met in time"
        # A costly look, such as at all processes, must not take the CPU from what it waits for.
        time.sleep(min(0.2, max(0.02, 10 * (time.thread_time() - before))))
    return value


def processes(offline):
    """The live processes, other than this one, that work in the test's folder."""
    folder = str(offline.project.resolve().parent)
    return [
        process
        for process in psutil.process_iter(["cwd", "status", "cmdline"])
        if f"{process.info['cwd']}/".startswith(f"{folder}/")
        and process.info["status"] != psutil.STATUS_ZOMBIE
        and process != psutil.Process()
    ]


def on_terminal(offline, *args, columns=100, **env):
    ours, theirs = pty.openpty()
    env = {"TERM": "xterm", "COLUMNS": str(columns), **env}
    with offline.start(*args, env=env, stdout=theirs), open(ours, "rb", buffering=0) as screen:
        os.close(theirs)
        output = b""
        with contextlib.suppress(OSError):
            while chunk := screen.read(65_536):
                output += chunk
    return output.decode()


def files_holding(folder, text):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return [path for path in files if text.encode() in path.read_bytes()]


def assert_refused(offline, done, code, words):
    assert (done.returncode, offline.api.requests) == (code, [])
    assert words in done.stderr and "Traceback" not in done.stderr
    assert done.stdout.count("\n") == 1 and words in done.stdout


def log_in_with_a_subscription(offline):
    login = {"accessToken": "sk-ant-oat01-made-up", "expiresAt": 4e12, "subscriptionType": "max"}
    login["scopes"] = ["user:inference", "user:profile"]
    write(offline.home / ".claude/.credentials.json", {"claudeAiOauth": login})
    del offline.env["ANTHROPIC_API_KEY"]


def listed_tools(request):
    """Those that the model was offered, but for nestguard's own and TaskStop."""
    return [name for name in request.tools if not name.startswith(("mcp__nestguard__", "TaskStop"))]
