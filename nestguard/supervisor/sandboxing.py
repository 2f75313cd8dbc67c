"""`--sandbox` in a run's plan: what it hands down, and what it refuses."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence

from nestguard.claude import confinement
from nestguard.claude.launch import Launch
from nestguard.claude.permissions import user_folder
from nestguard.config import load, paths, platform
from nestguard.config.settings import Settings
from nestguard.policy import permissions, rules
from nestguard.policy.outcomes import Cause, Refusal, UsageError
from nestguard.policy.runs import Permissions, Run
from nestguard.supervisor import parent
from nestguard.supervisor.mask import Mask
from nestguard.supervisor.process import env
from nestguard.supervisor.request import Options

# In the home folder.
_CREDENTIALS = (
    *(".aws", ".azure", ".claude.json", ".config/gcloud", ".config/gh", ".docker/config.json"),
    *(".git-credentials", ".gnupg", ".kube", ".netrc", ".npmrc", ".pypirc", ".ssh"),
    "Library/Keychains",
)
# In the run's folder. They name programs that would later run outside the sandbox.
_CONFIGURATION = (".claude", ".git/config", ".git/hooks", ".githooks", ".husky", ".mcp.json")
_TRY = "bwrap --unshare-net --unshare-pid --ro-bind / / --proc /proc --dev /dev socat -V"


def is_in_one(run: Run | None) -> bool:
    return bool(run and run.permissions and run.permissions.domains is not None)


def refuse_below_a_model(ancestors: Sequence[Run], what: str, fix: str) -> None:
    """For what a supervisor would start, outside the sandbox."""
    if is_in_one(parent.calling_model(ancestors)):
        raise Refusal(Cause.TOOLS, f"{what} would run outside the sandbox; {fix}")


def confined(run: Run, ancestors: Sequence[Run], options: Options, settings: Settings) -> Run:
    """The run with the sandbox that it asks for or inherits, if any."""
    job, own = settings.job(run.label), run.permissions
    assert own is not None
    if own.domains is None:
        if not (options.sandbox or job.sandbox):
            return run
        _require_available()
    own = own._replace(domains=permissions.narrowed_domains(own.domains, job.allowed_domains))
    variables = {**env.inherited_env(), **(options.env or {})}
    workspace = variables.get("NESTGUARD_WORKSPACE")
    if workspace and not is_in_one(parent.calling_model(ancestors)):
        own = own._replace(writable=[os.path.realpath(workspace)])
    for folder in (run.cwd, *own.writable):
        if f"{os.path.realpath(paths.state_home())}/".startswith(os.path.join(folder, "")):
            raise UsageError(
                f"--sandbox cannot keep the ledger read-only inside {folder}; "
                "work in a folder further down, or set NESTGUARD_HOME to another"
            )
    _require_safe_folder(run.cwd, job.cwd, parent.calling_model(ancestors))
    deny = [*own.deny, *_hidden(settings, variables), *_read_only(run.cwd, own, settings)]
    return run._replace(permissions=own._replace(deny=list(dict.fromkeys(deny))))


def _require_safe_folder(cwd: str, of_job: str | None, model: Run | None) -> None:
    if any(os.path.realpath(os.path.join(cwd, each)) == cwd for each in os.get_exec_path()):
        raise UsageError(
            "PATH holds the run's own folder, so a program that the model wrote could start "
            "outside the sandbox; remove it, `.` and any empty entry from PATH"
        )
    inside = f"{model.cwd}/" if model and is_in_one(model) else None
    if inside and (of_job or "").startswith(inside) and not f"{cwd}/".startswith(inside):
        raise Refusal(Cause.TOOLS, f"{of_job} is a link that leads out of the sandbox; remove it")


def _require_available() -> None:
    if platform.has_own_sandbox():
        return
    try:
        done = subprocess.run(_TRY.split(), capture_output=True, stdin=subprocess.DEVNULL, cwd="/")
        problem = done.stderr.decode(errors="replace").strip() if done.returncode else None
    except OSError as error:
        problem = f"bwrap: {error.strerror}"
    if problem is not None:
        raise Refusal(
            Cause.TOOLS,
            f"the sandbox cannot start ({problem}); install the packages bubblewrap and socat, "
            "and let bwrap create user namespaces",
        )


def rule_for(tool: str, path: str) -> str:
    return str(rules.path_rule(tool, os.path.realpath(path), "**" if os.path.isdir(path) else ""))


def _hidden(settings: Settings, variables: Mapping[str, str]) -> list[str]:
    """Deny rules bind the file tools, `@path` and the sandbox alike."""
    files = [os.path.join(variables["HOME"], name) for name in _CREDENTIALS]
    files += [
        os.path.join(user_folder(variables), name)
        for name in (".claude.json", ".credentials.json", "backups", "settings.json")
    ]
    if settings.has_secrets:
        files += settings.files
    return [rule_for("Read", path) for path in files if os.path.exists(path)]


def _read_only(cwd: str, own: Permissions, settings: Settings) -> list[str]:
    ours = [*settings.files, os.path.dirname(os.path.dirname(paths.__file__)), sys.prefix]
    # A `git` or `bwrap` that a model put there would be started outside the sandbox.
    ours += [os.path.join(cwd, each) for each in os.get_exec_path()]
    found = [*(os.path.join(cwd, name) for name in _CONFIGURATION), *map(os.path.realpath, ours)]
    folders = tuple(f"{each}/" for each in (cwd, *own.writable))
    inside = [path for path in found if path.startswith(folders) and os.path.exists(path)]
    # A continuation would read a new one.
    return [rule_for("Edit", path) for path in (*inside, os.path.join(cwd, load.FILE_NAME))]


def fitted(launch: Launch, run: Run, ancestors: Sequence[Run]) -> Launch:
    """The launch of a run that `confined` has put in a sandbox."""
    assert run.permissions is not None
    own, line = run.permissions, launch.line
    models = [each for each in ancestors if is_in_one(each) and parent.calling_model([each])]
    if any(run.worktree or each.cwd != run.cwd for each in models):
        # A model above may have written this folder's settings, hooks and all.
        line = line.with_flag("--setting-sources", "user")
    roots = (os.environ.get("CLAUDE_CODE_TMPDIR"), os.environ.get("TMPDIR"), "/tmp")
    launch = launch._replace(
        line=line,
        deny=own.deny,
        domains=own.domains,
        writable=own.writable,
        temporary=[os.path.join(root, f"claude-{os.getuid()}") for root in roots if root],
    )
    confinement.check(launch)
    return launch


def secret_variables(variables: Mapping[str, str]) -> list[str]:
    """The names of those whose values a log would mask."""
    (mask := Mask()).add_variables(variables)
    return [name for name, value in variables.items() if mask.text(value) != value]
