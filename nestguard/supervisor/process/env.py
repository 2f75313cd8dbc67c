"""The variables that a run's processes get, and the shims that come first on their PATH, so
that plain calls come back to nestguard."""

import os
import pwd
import sys
from collections.abc import Mapping
from shlex import join, quote

from nestguard.claude import owner_hooks, program, sandbox
from nestguard.claude.launch import TRAP, TRAP_VARIABLE
from nestguard.claude.program import SHIM_MARK, is_shim_folder
from nestguard.config import calling_shell, paths
from nestguard.notify import traces
from nestguard.policy.rules import FORCE_PUSH
from nestguard.policy.runs import RUN_ID, Run
from nestguard.policy.units import digest
from nestguard.supervisor.process import shell_files, shell_sessions

DEPTH, MAX_DEPTH = "CLAUDE_NEST_DEPTH", "CLAUDE_MAX_DEPTH"
STATUS_FILE = "NESTGUARD_STATUS_FILE"
ENV_FILE = "env.sh"
ENV_FILE_VARIABLE = "CLAUDE_ENV_FILE"
OWN_ENV_FILE_VARIABLE = "NESTGUARD_USER_ENV_FILE"
PYTHON = [sys.executable, "-P", "-m"]


def inherited_env() -> dict[str, str]:
    """Ours, completed where a scheduler leaves out what Claude Code needs to find its login."""
    env = dict(os.environ)
    if not all(map(env.get, ("HOME", "USER", "LOGNAME"))):
        try:
            user = pwd.getpwuid(os.getuid())
            known = {"HOME": user.pw_dir, "USER": user.pw_name, "LOGNAME": user.pw_name}
        except KeyError:
            known = {"HOME": "/"}
        env.update({name: env.get(name) or value for name, value in known.items()})
    if claude := program.chosen():
        env[program.VARIABLE] = claude  # absolute, since a run may change its folder
    if env.get(TRAP_VARIABLE) == TRAP:
        del env[TRAP_VARIABLE]
    return env


def pinned(run: Run, home: str, env: Mapping[str, str]) -> dict[str, str]:
    """What ties a process to its run, to be laid over `env`."""
    assert run.permissions is not None
    plain_home = paths.without_spaces(home)
    folder = _shim_folder(plain_home, guard_git=set(FORCE_PUSH) <= set(run.permissions.deny))
    path = [each for each in env.get("PATH", os.defpath).split(":") if not is_shim_folder(each)]
    variables = {
        RUN_ID: run.id,
        STATUS_FILE: paths.without_spaces(run.status_file),
        "NESTGUARD_HOME": plain_home,
        DEPTH: str(run.level),
        MAX_DEPTH: str(run.max_depth),
        "PATH": ":".join([folder, *path]),
        ENV_FILE_VARIABLE: os.path.join(folder, ENV_FILE),
        **shell_files.variables(folder, env),
        **shell_sessions.variables(home, run.id),
        **traces.handed_down(run, env),
    }
    if (own := env.get(ENV_FILE_VARIABLE)) and not is_shim_folder(os.path.dirname(own)):
        variables[OWN_ENV_FILE_VARIABLE] = own
    return variables


def reporting(home: str, inbox: str, status_file: str) -> sandbox.Reporting:
    package = os.path.dirname(os.path.dirname(paths.__file__))
    programs = (os.path.join(home, "bin"), package, sys.prefix, sys.base_prefix)
    variables = {STATUS_FILE: paths.without_spaces(status_file)}
    return sandbox.Reporting(os.path.realpath(inbox), programs, variables)


# Deny rules see only the model's own command line. This sees scripts and `bash -c` too.
_GIT = f"""#!/bin/sh
command= skip=
for word do
  if [ -n "$skip" ]; then skip=; continue; fi
  case $command/$word in
    /-C|/-c|/--git-dir|/--work-tree|/--namespace|push/-o|push/--push-option) skip=1 ;;
    /-*|push/--follow-tags|push/-o*) ;;
    /push) command=push ;;
    /*) break ;;
    push/--for*|push/--m*|push/+*) command=forced ;;
    push/--*) ;;
    push/-*f*) command=forced ;;
  esac
done
if [ "$command" = forced ]; then
  echo "nestguard: force-pushing is denied; do not retry" >&2
  exit 77
fi
set -f; IFS=:
for folder in $PATH; do
  if [ -f "$folder/git" ] && [ -x "$folder/git" ] && [ ! -e "$folder/{SHIM_MARK}" ]; then
    exec "$folder/git" "$@"
  fi
done
echo "git: command not found" >&2
exit 127
"""


def _env_file(folder: str) -> str:
    """Claude Code reads this before each Bash command, after the user's aliases and PATH.

    It defines functions, since the trap of `shell_files` would slow each of a model's commands.
    """
    return f"""if [ -f "${{{OWN_ENV_FILE_VARIABLE}:-}}" ]; then . "${OWN_ENV_FILE_VARIABLE}"; fi
unset {owner_hooks.MARKER}
{shell_sessions.RECORDING}
unalias claude nestguard 2>/dev/null || true
{calling_shell.function("claude", f"{quote(folder)}/claude")}
{calling_shell.function("nestguard", f"{quote(folder)}/nestguard")}
export PATH={quote(folder)}:"$PATH"
export {TRAP_VARIABLE}="${{{TRAP_VARIABLE}:-{TRAP}}}"
"""


def _texts(folder: str) -> dict[str, str]:
    """The files that shells read. The last one marks the folder as complete."""
    return {**shell_files.files(folder), ENV_FILE: _env_file(folder)}


def _shim_folder(home: str, guard_git: bool) -> str:
    """Written once for each installation of nestguard."""
    head = f"#!/bin/sh\n{calling_shell.RECORD_PID}\nexport NESTGUARD_HOME={quote(home)}"
    start = f"{head}\nexec {join([*PYTHON, 'nestguard'])}"
    files = {"nestguard": f'{start} "$@"\n', "claude": f'{start} adopt -- "$@"\n'}
    if guard_git:
        files["git"] = _GIT
    folder = os.path.join(home, "bin", digest(files, _texts(""), chars=12))
    if not os.path.exists(os.path.join(folder, ENV_FILE)):
        paths.make_private_folder(folder)
        for name, text in {SHIM_MARK: "", **files, **_texts(folder)}.items():
            mode = 0o700 if name in files else 0o600
            paths.write_atomically(os.path.join(folder, name), os.fsencode(text), mode)
    return folder
