"""Running a plain command for a run: that of an `exec`, a `--verify` check, or a `when`."""

import os
import shlex
import signal
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from nestguard.claude.launch import TRAP, TRAP_VARIABLE
from nestguard.claude.login import OAUTH_TOKEN
from nestguard.config import paths, platform
from nestguard.config.settings import argv_of
from nestguard.ledger import runs
from nestguard.policy.outcomes import OK, Cause, RunError, Verdict, failed, without_escapes
from nestguard.policy.runs import Run, passed_through
from nestguard.supervisor.log import Output
from nestguard.supervisor.mask import Mask
from nestguard.supervisor.monitor import Supervisor
from nestguard.supervisor.process.env import pinned
from nestguard.supervisor.process.spawn import Child
from nestguard.supervisor.request import Listener
from nestguard.supervisor.sweep import Processes
from nestguard.supervisor.verdict import Ending

ANSWER_FILE = "NESTGUARD_ANSWER_FILE"
# Of each stream of a failed command.
MAX_LINES = 10
MAX_LINE_CHARS = 300


class _Done(NamedTuple):
    code: int
    stdout: Output
    stderr: Output
    mask: Mask

    def failure(self, cause: Cause, source: str = "", code: int | None = None) -> Verdict:
        out, err = self._last_lines(self.stdout), self._last_lines(self.stderr)
        ending = f"ended by signal {-self.code}" if self.code < 0 else f"exit {self.code}"
        said = " ".join([*(line[-200:] for line in out[-1:]), *err[-1:]])
        reason = f"{said} ({ending})" if said else ending
        verdict = failed(cause, reason + self.mask.text(source), code)
        if len(out) > 1 or len(err) > 1:
            return verdict._replace(output=self.last_lines())
        return verdict

    def last_lines(self) -> str:
        return "\n".join([*self._last_lines(self.stdout), *self._last_lines(self.stderr)])

    def _last_lines(self, output: Output) -> list[str]:
        # Colour codes go first, since one may stand inside a secret.
        text = self.mask.text(without_escapes(output.tail))
        lines = [line for line in text.expandtabs(4).splitlines() if line.strip()]
        ends = (line.rstrip()[-MAX_LINE_CHARS:] for line in lines[-MAX_LINES:])
        return ["".join(char if char.isprintable() else " " for char in end) for end in ends]


def run_command(supervisor: Supervisor, processes: Processes) -> Ending:
    request, run = supervisor.plan.request, supervisor.run
    stdin = None if request.reads_stdin and not os.isatty(0) else subprocess.DEVNULL
    env = _without_token(supervisor) if run.ancestor_ids else supervisor.env
    done = _run(supervisor, processes, request.argv, env, run.cwd, stdin, supervisor.listener)
    if done.code == 0:
        return Ending(OK, done.stdout.tail)
    verdict = done.failure(Cause.COMMAND, code=done.code if done.code > 0 else 128 - done.code)
    last_child = next(iter(runs.ended_children(supervisor.ledger, run.id, limit=1)), None)
    return Ending(passed_through(verdict, last_child), done.stdout.tail)


def check_env(supervisor: Supervisor) -> dict[str, str]:
    answer = paths.answer_file(supervisor.ledger.home, supervisor.run.id)
    return {**_without_token(supervisor), ANSWER_FILE: paths.without_spaces(answer)}


def run_check(supervisor: Supervisor, processes: Processes, command: str) -> Verdict:
    done = _check(supervisor, processes, command, check_env(supervisor), supervisor.run.cwd)
    return done.failure(Cause.VERIFY, f", from the check `{command}`") if done.code else OK


def run_when(supervisor: Supervisor, processes: Processes, line: str) -> _Done:
    """What it prints goes only to the log."""
    env, cwd = _without_token(supervisor), supervisor.run.cwd
    argv = argv_of(line)
    return _run(supervisor, processes, argv, env, cwd, subprocess.DEVNULL, Listener(), "when")


def run_helper(supervisor: Supervisor, processes: Processes, argv: Sequence[str]) -> str:
    """What a program of nestguard's own prints. Its failure is the run's."""
    env, cwd = _without_token(supervisor), supervisor.run.cwd
    done = _run(supervisor, processes, argv, env, cwd, subprocess.DEVNULL, Listener())
    if done.code and not supervisor.stop_reason:
        raise RunError(done.failure(Cause.COMMAND))
    return done.stdout.tail


def rerun_check(
    supervisor: Supervisor, processes: Processes, run: Run, command: str, env: dict[str, str]
) -> bool:
    """Whether a descendant's check passes now."""
    supervisor.mask.add_variables(env)
    try:
        return _check(supervisor, processes, command, env, run.cwd).code == 0
    except RunError as error:
        if error.verdict.cause not in (Cause.NOT_FOUND, Cause.NOT_EXECUTABLE):
            raise
        return False  # Its folder is gone.


def _check(
    supervisor: Supervisor, processes: Processes, command: str, env: dict[str, str], cwd: str
) -> _Done:
    done = _run(supervisor, processes, argv_of(command), env, cwd, subprocess.DEVNULL, Listener())
    supervisor.event("verified", command=supervisor.mask.text(command), code=done.code)
    return done


def _without_token(supervisor: Supervisor) -> dict[str, str]:
    """For a command that a model may have chosen or written."""
    return {name: value for name, value in supervisor.env.items() if name != OAUTH_TOKEN}


def _run(
    supervisor: Supervisor,
    processes: Processes,
    argv: Sequence[str],
    env: dict[str, str],
    cwd: str,
    stdin: int | None,
    listener: Listener,
    log_kind: str = "command",
) -> _Done:
    run, log = supervisor.run, supervisor.log
    supervisor.guard_against_kill()
    log.text(log_kind, shlex.join(argv))
    with supervisor.ledger.reporting_errors():
        env = {TRAP_VARIABLE: TRAP, **env, **pinned(run, supervisor.ledger.home, env)}
    # Marked before it starts, because a command can detach a process within a millisecond.
    child = Child(argv, env, cwd, stdin=stdin, before_exec=platform.limit_marking(run.id))
    processes.adopt(child, signal.SIGTERM)
    stdout, stderr = Output(log, "stdout", listener.stdout), Output(log, "stderr", listener.stderr)
    child.read("stdout", stdout, stdout.relay)
    child.read("stderr", stderr, stderr.relay)
    return _Done(processes.follow(), stdout, stderr, supervisor.mask)
