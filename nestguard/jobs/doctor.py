"""Checks of the whole set-up. None costs money, sends a message or fixes anything."""

from __future__ import annotations

import json
import os
import shlex
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from nestguard import supervisor
from nestguard.claude import login, program, settings_file
from nestguard.claude.permissions import settings_variables
from nestguard.config import platform
from nestguard.config.load import find_files
from nestguard.config.settings import Settings
from nestguard.jobs import bypasses, catalog, installing, overview, tool_use
from nestguard.jobs.importing import finding
from nestguard.jobs.importing.origins import Doubles
from nestguard.jobs.launchd import Launchd
from nestguard.jobs.overview import JobStatus
from nestguard.jobs.scheduler import SCHEDULE_VARIABLE, Scheduler, Unit, ask, log_folder
from nestguard.ledger import holds, queries, usage_readings
from nestguard.ledger.database import CORRUPT_HINT, Ledger, LedgerError
from nestguard.notify import delivery, targets
from nestguard.notify.delivery import failed_deliveries
from nestguard.policy.outcomes import Cause, Refusal, UsageError, one_line
from nestguard.policy.runs import RUN_ID
from nestguard.policy.units import format_seconds, format_usd
from nestguard.reports import costs

# Longer than a token refresh, which `claude auth status` may make and must finish.
ANSWER_SECONDS = 40
BASH_TIMEOUT_VARIABLE = "BASH_DEFAULT_TIMEOUT_MS"
DEFAULT_BASH_TIMEOUT_MS = 120_000

Level = Literal["ok", "warning", "error"]


class Finding(NamedTuple):
    # An "error" stops runs or doubles them. A "warning" is worth a look.
    level: Level
    topic: str
    text: str
    # Empty where `text` names the fix itself.
    fix: str = ""


def examine() -> Iterator[Finding]:
    """An error in one part does not keep the others from being checked."""
    settings, about_settings = _settings()
    logins = _Logins(settings)
    about_ledger: list[Finding] = []
    try:
        with Ledger() as ledger:
            # The checks run the configuration's token_command.
            supervisor.require_owner(ledger, "doctor")
            supervisor.recover_dead(ledger)
            about_ledger += _ledger(ledger, settings)
            about_ledger += _JobChecks(ledger, settings, logins).findings()
            about_ledger += (Finding("warning", *each) for each in tool_use.find(ledger, settings))
    except LedgerError as error:
        if os.environ.get(RUN_ID):
            raise  # Without the ledger, nothing shows that the caller is the owner.
        about_ledger.append(Finding("error", "ledger", str(error)))
    yield from _claude(settings, logins)
    yield from about_settings
    yield from _claude_settings(settings)
    yield from _notifications(settings)
    yield from about_ledger
    yield _bash_timeout(settings.limits.timeout)


def _settings() -> tuple[Settings, list[Finding]]:
    try:
        files, notices = find_files(os.getcwd())
        settings = Settings.from_files(files)
    except Refusal as refusal:
        return Settings.from_files([]), [Finding("error", "configuration", str(refusal))]
    text = ", ".join(files) or "no file, so the defaults hold; `nestguard init` writes one"
    ignored = [Finding("warning", "configuration", notice) for notice in notices]
    return settings, [Finding("ok", "configuration", text), *ignored]


def _claude(settings: Settings, logins: _Logins) -> Iterator[Finding]:
    topic, env = "claude", supervisor.inherited_env()
    try:
        claude = program.locate(settings.job("").claude)
        yield (version := _version(claude, env))
        if version.level != "error":
            topic = "login"
            yield logins.check("", claude, env)
    except Refusal as refusal:
        yield Finding("error", topic, str(refusal))


def _notifications(settings: Settings) -> Iterator[Finding]:
    from nestguard.notify.services import sender_for  # Apprise is slow to load

    topic = "notifications"
    labels = ["", *settings.job_names]
    tables = targets.read(settings.files, labels)
    urls: dict[str, str] = {}
    for label, table in tables.items():
        for index, url in enumerate(table.urls):
            name = delivery.url_name(index)
            urls.setdefault(url, f"{name} of {label}" if label else name)
    unknown = [name for url, name in urls.items() if sender_for(url) is None]
    for name in unknown:
        yield Finding("error", topic, f"{name}: {targets.UNKNOWN_URL}")
    for path in settings.files:
        holds_one = any(
            each.urls or each.ping_url for each in targets.read([path], labels).values()
        )
        if holds_one and os.stat(path).st_mode & 0o044:
            text = f"other users can read the addresses in {path}"
            yield Finding("warning", topic, text, f"run `chmod 600 {shlex.quote(path)}`")
    yield from _shared_pings(settings, tables)
    unheard = [name for name in catalog.scheduled(settings) if name not in tables]
    if not tables and any(settings.sets("notify", label) for label in labels):
        text = "the notify table has no urls and no command, so nobody is told"
        yield Finding("warning", topic, text, "add one of them")
    elif unheard:
        more = f" and {len(unheard) - 1} more" if len(unheard) > 1 else ""
        text = f"nobody is told of a failure of {unheard[0]}{more}"
        yield Finding("warning", topic, text, "add a [notify] table with urls or a command")
    elif tables and not unknown:
        yield Finding("ok", topic, "they are set up; none was sent as a test")


def _shared_pings(settings: Settings, tables: Mapping[str, targets.Targets]) -> Iterator[Finding]:
    jobs_of: dict[str, list[str]] = {}
    for name in settings.job_names:
        if name in tables and tables[name].ping_url and catalog.has_work(settings.job(name)):
            jobs_of.setdefault(tables[name].ping_url.rstrip("/"), []).append(name)
    for jobs in jobs_of.values():
        if len(jobs) > 1:
            text = f"{', '.join(jobs)} share one ping_url, so one can hide that another never ran"
            yield Finding("warning", "notifications", text, "give each its own notify.ping_url")


def _ledger(ledger: Ledger, settings: Settings) -> Iterator[Finding]:
    with ledger.write():  # A run needs to write, not only to read.
        standing = holds.standing(ledger)
    if damage := queries.damage(ledger):
        raise LedgerError(ledger.path, f"it is malformed ({damage}); {CORRUPT_HINT}")
    yield Finding("ok", "ledger", ledger.path)
    for hold in standing:
        if hold.cause is Cause.PAUSE:
            fix = f"run `{shlex.join(['nestguard', 'resume', *filter(None, [hold.subject])])}`"
        elif hold.has_extra_usage:
            fix = 'wait; billing = "subscription" keeps a job from paying'
        else:
            fix = "wait, or run `nestguard resume`"
        yield Finding("warning", "limits", str(hold), fix)
    for reading in usage_readings.latest(ledger):
        if reading.reaches(settings.limits.max_usage_percent):
            fix = "wait, or raise max_usage_percent"
            yield Finding("warning", "subscription", str(reading), fix)
        else:
            yield Finding("ok", "subscription", str(reading))
    for label, key, amount, spent in costs.caps(ledger, settings):
        if spent >= amount:
            whose = f" of {label}" if label else ""
            text = f"the {format_usd(amount)} {key} cap{whose} is spent"
            yield Finding("warning", "limits", text, f"wait, or raise {key}")


def _ask(claude: str, env: Mapping[str, str], *words: str) -> subprocess.CompletedProcess[str]:
    """For questions that do not call the API."""
    env = {**env, "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    try:
        return ask([claude, *words], ANSWER_SECONDS, env=env, start_new_session=True)
    except OSError as error:
        message = f"{claude} does not start ({error.strerror}); reinstall Claude Code"
        raise Refusal(Cause.NOT_EXECUTABLE, message) from None


def _version(claude: str, env: Mapping[str, str]) -> Finding:
    done = _ask(claude, env, "--version")
    found = program.version_in(done.stdout)
    if done.returncode or found is None:
        said = one_line(done.stderr or done.stdout, 100)
        text = f"{claude} gives no version, but says {said!r}"
        return Finding("error", "claude", text, "reinstall Claude Code, or set NESTGUARD_CLAUDE")
    if problem := program.too_old(done.stdout):
        return Finding("error", "claude", f"{problem} ({claude})", "run `claude update`")
    return Finding("ok", "claude", f"{program.spelled(found)} at {claude}")


class _Logins:
    """Asks once for each distinct environment, since many jobs share one."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._findings: dict[str, Finding] = {}

    def check(self, label: str, claude: str, base: Mapping[str, str]) -> Finding:
        env = {**base, **(self._settings.secret("env", label) or {})}
        command = self._settings.secret("token_command", label)
        wanted = self._settings.job(label).billing
        if (key := ascii((claude, command, env, wanted))) not in self._findings:
            credential = supervisor.fetch_credential(command, env) if command else {}
            self._findings[key] = _login(claude, {**env, **credential}, wanted)
        return self._findings[key]


def _login(claude: str, env: Mapping[str, str], wanted: str | None) -> Finding:
    topic, version = "login", program.version_in(_ask(claude, env, "--version").stdout)
    if version is None or version < program.OLDEST_SAFE_AUTH_STATUS:
        text = "the login is not checked, since asking this version of claude can log you out"
        return Finding("warning", topic, text, "run `claude update`")
    if (status := _status(claude, env)) is None:
        return Finding("warning", topic, "claude does not say", "run `claude auth status`")
    if not status.get("loggedIn"):
        return Finding("error", topic, "claude is not logged in", login.LOGIN_HINT)
    route, source = _billing(status, env)
    if wanted not in (None, route):
        text = f'billing is "{wanted}", but runs would use {source}'
        return Finding("error", topic, text, "unset it" if route == "api" else login.LOGIN_HINT)
    if wanted is None and route == "api" and _has_subscription(claude, env):
        return Finding("warning", topic, login.displacement_text(source))
    return Finding("ok", topic, f"logged in through {source}; billing is {route}")


def _status(claude: str, env: Mapping[str, str], *flags: str) -> dict[str, Any] | None:
    try:
        return dict(json.loads(_ask(claude, env, *flags, "auth", "status").stdout))
    except (ValueError, TypeError):
        return None


def _billing(status: Mapping[str, Any], env: Mapping[str, str]) -> tuple[str, str]:
    method = str(status.get("authMethod"))
    token = "ANTHROPIC_AUTH_TOKEN" if env.get("ANTHROPIC_AUTH_TOKEN") else method
    return login.billing({**status, "tokenSource": token})


def _has_subscription(claude: str, env: Mapping[str, str]) -> bool:
    """`claude` names only the login that it would use, so it is asked without any key."""
    env = {name: value for name, value in env.items() if name not in login.KEYS}
    status = _status(claude, env, "--setting-sources", "") or {}
    return bool(status.get("loggedIn")) and _billing(status, env)[0] == "subscription"


def user_folder() -> Path:
    return Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")


def _claude_settings(settings: Settings) -> Iterator[Finding]:
    folders = {os.getcwd(), *filter(None, (settings.job(name).cwd for name in settings.job_names))}
    files = {user_folder() / "settings.json"}
    for name in ("settings.json", "settings.local.json"):
        files.update(Path(folder, ".claude", name) for folder in folders)
    for path in sorted(filter(os.path.isfile, files)):
        try:
            settings_file.read(str(path))
        except UsageError as error:
            yield Finding("error", "claude settings", str(error))


def _bash_timeout(tree_seconds: float) -> Finding:
    """Inside a tree nestguard sets this itself, but it cannot for the session at the top."""
    own, env = user_folder() / "settings.json", supervisor.inherited_env()
    value = {**env, **settings_variables(os.getcwd(), env)}.get(BASH_TIMEOUT_VARIABLE, "")
    milliseconds = int(value) if value.isdecimal() else DEFAULT_BASH_TIMEOUT_MS
    waits = f"an interactive Claude Code waits {format_seconds(milliseconds / 1000)} for a child"
    if milliseconds >= (needed := round(tree_seconds * 1000)):
        return Finding("ok", "bash timeout", waits)
    return Finding(
        "warning",
        "bash timeout",
        f"{waits}, and a tree may take {format_seconds(tree_seconds)}",
        f'add "env": {{"{BASH_TIMEOUT_VARIABLE}": "{needed}"}} to {own}',
    )


class _Problem(NamedTuple):
    """A finding without its job, so that jobs which share it can be named together."""

    level: Level
    text: str
    fix: str = ""
    # The `nestguard job` command that belongs at the {} in `fix`.
    command: str = ""

    def of(self, jobs: Sequence[str]) -> Finding:
        if len(jobs) == 1:
            topic, argument = f"job {jobs[0]}", shlex.quote(jobs[0])
        else:
            topic = f"jobs {', '.join(jobs)}"
            argument = "--all" if self.command.startswith("install") else "NAME"
        fix = self.fix
        if self.command:
            fix = fix.format(f"run `nestguard job {self.command} {argument}`")
        return Finding(self.level, topic, self.text, fix)


class _JobChecks:
    def __init__(self, ledger: Ledger, settings: Settings, logins: _Logins) -> None:
        self._ledger, self._settings, self._logins = ledger, settings, logins
        self._units = installing.installed()
        self._doubles = Doubles(settings, finding.own().agents)

    def findings(self) -> list[Finding]:
        """What holds for several jobs is said once."""
        jobs_with: dict[_Problem, dict[str, None]] = {}
        for name, problem in self._of_each_job():
            jobs_with.setdefault(problem, {})[name] = None
        return [problem.of(list(jobs)) for problem, jobs in jobs_with.items()]

    def _of_each_job(self) -> Iterator[tuple[str, _Problem]]:
        scheduled = catalog.scheduled(self._settings)
        for job in overview.statuses(self._ledger, self._settings):
            for failure in failed_deliveries(self._ledger, job.last) if job.last else ():
                text = f"its last message was not delivered to {failure}"
                yield job.name, _Problem("warning", text, "correct its notify table")
            if job.schedule:
                text = f"{job.scheduler} runs it next on {job.next_run:%a %Y-%m-%d %H:%M}"
                for problem in list(self._job(job)) or [_Problem("ok", text)]:
                    yield job.name, problem
        for name in self._settings.job_names:
            for text, fix in bypasses.find(self._settings, name):
                yield name, _Problem("warning", text, fix)
        for name, (_, unit) in self._units.items():
            is_here = installing.is_from(unit, self._settings.files)
            if (is_here and name not in scheduled) or not os.path.exists(unit.config):
                text = f"it is installed, but {unit.config} no longer schedules it"
                yield name, _Problem("error", text, "{}", "uninstall")

    def _job(self, job: JobStatus) -> Iterator[_Problem]:
        path = self._units[job.name][1].env["PATH"] if job.scheduler else None
        if reason := catalog.why_cannot_run(self._settings, job.name, path):
            yield _Problem("error", reason)
        yield from (duplicates := list(self._duplicates(job)))
        yield from self._privacy(job)
        if job.overdue_since:
            text = f"it is overdue: nothing ran at {job.overdue_since:%Y-%m-%d %H:%M}"
            yield _Problem("warning", text, "if the machine was off, {}; else read its log", "run")
        if not job.scheduler:
            fix = "{}, unless something else starts it"
            command = "install --replace" if duplicates else "install"
            yield _Problem("warning", "it is not installed", fix, command)
            return
        try:
            yield from self._unit(job, *self._units[job.name])
        except Refusal as refusal:
            yield _Problem("error", str(refusal))

    def _unit(self, job: JobStatus, host: Scheduler, unit: Unit) -> Iterator[_Problem]:
        needed = [unit.argv[0]]
        if isinstance(host, Launchd):
            needed.append(log_folder(unit.home))
        gone = [path for path in needed if not os.path.exists(path)]
        errors = [f"its unit needs {path}, which is gone" for path in gone]
        if unit.schedule != job.schedule:
            errors.append(f"its unit has the old schedule {unit.schedule!r}")
        if os.path.realpath(unit.home) != os.path.realpath(self._ledger.home):
            errors.append(f"its unit uses another ledger, in {unit.home}")
        if not host.is_loaded(job.name):
            errors.append(f"{host.name} has not loaded it")
        for error in errors:
            yield _Problem("error", error, "{}", "install")
        level, _, text, fix = self._login(job.name, unit)
        if level == "error" and self._settings.job(job.name).command:
            level, text = "warning", f"{text} (this matters if the command starts claude)"
        if level != "ok":
            yield _Problem(level, f"in {host.name}'s environment, {text}", fix)

    def _login(self, label: str, unit: Unit) -> Finding:
        shell = supervisor.inherited_env()
        bare = {name: shell[name] for name in ("USER", "LOGNAME") if name in shell} | unit.env
        del bare[SCHEDULE_VARIABLE]
        chosen = unit.env.get("NESTGUARD_CLAUDE") or self._settings.job(label).claude
        with (
            catalog.temporary_env("NESTGUARD_CLAUDE", chosen),
            catalog.temporary_env("PATH", bare["PATH"]),
        ):
            try:
                claude = program.locate()
            except Refusal as refusal:
                return Finding("error", "claude", str(refusal))
        return self._logins.check(label, claude, bare)

    def _duplicates(self, job: JobStatus) -> Iterator[_Problem]:
        result = "it runs twice" if job.scheduler else "it would run twice if installed"
        level: Level = "error" if job.scheduler else "warning"
        for double in self._doubles.of(job.name):
            yield _Problem(level, f"{double.text}, so {result}", double.fix)

    def _privacy(self, job: JobStatus) -> Iterator[_Problem]:
        if Launchd.name not in (platform.scheduler_name(), job.scheduler):
            return
        folder = Path(catalog.folder_of(self._settings, job.name)).resolve()
        for guarded in (Path.home().resolve() / name for name in platform.PRIVATE_FOLDERS):
            if folder.is_relative_to(guarded):
                text = f"macOS may keep a scheduled job out of {guarded}, also after an update"
                yield _Problem("warning", text, "move the job's folder out of it")
        for synced in (Path.home().resolve() / name for name in platform.CLOUD_FOLDERS):
            if folder.is_relative_to(synced):
                text = f"macOS may evict files in {synced}, or keep a scheduled job out of it"
                fix = "move the job's folder out of it, or keep it downloaded"
                yield _Problem("warning", text, fix)
