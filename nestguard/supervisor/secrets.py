"""A run's credentials and secret settings: from the files at a root, from the vault below it."""

import contextlib
import functools
import json
import os
import socket
import subprocess
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from nestguard.claude import login, sandbox
from nestguard.config import paths, platform
from nestguard.config.load import secret_of
from nestguard.config.settings import Settings, argv_of
from nestguard.ledger import runs
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import Cause, Refusal
from nestguard.policy.runs import Run
from nestguard.supervisor.process import descriptors
from nestguard.supervisor.process.spawn import Worker

TOKEN_COMMAND_SECONDS = 30
VAULT_SECONDS = 20
MAX_SOCKET_PATH = 103


class Secrets:
    def __init__(
        self,
        run: Run,
        settings: Settings,
        inherited_env: Mapping[str, str],
        extra_env: Mapping[str, str],
    ) -> None:
        self._settings, self._inherited_env = settings, inherited_env
        self._label = run.label
        self._handed_down = _fetch(run.vault) if run.vault else None
        #: The job's and the caller's variables.
        self.env: dict[str, str] = {**(self._get("env") or {}), **extra_env}
        inherited = self._handed_down["credentials"] if self._handed_down else {}
        #: Variables that go to `claude` alone.
        self.credentials: dict[str, str] = dict(inherited)
        if token := {**inherited_env, **self.env}.get(login.OAUTH_TOKEN):
            self.credentials[login.OAUTH_TOKEN] = token
        fetches = "token_command" in settings.stated(run.label) or not run.ancestor_ids
        if fetches and (command := self._get("token_command")):
            self.credentials = fetch_credential(command, {**inherited_env, **self.env})
        self.needs_vault = self.credentials != inherited or (
            settings.has_secrets and not run.ancestor_ids
        )

    @functools.cached_property
    def _by_label(self) -> dict[str, dict[str, Any]]:
        if self._handed_down:
            return dict(self._handed_down["settings"])
        return self._settings.read_secrets() if self._settings.has_secrets else {}

    def _get(self, key: str) -> Any:
        if not self._settings.sets(key, self._label):
            return None
        return secret_of(self._by_label, key, self._label)

    def for_descendants(self) -> dict[str, Any]:
        return {"credentials": self.credentials, "settings": self._by_label}

    def variable_tables(self) -> Iterator[Mapping[str, str]]:
        """Everything that may hold a secret which a log must not."""
        yield from (os.environ, self._inherited_env, self.env, self.credentials)
        for table in self._by_label.values():
            yield table.get("env", {})
            notify = table.get("notify", {})
            yield {"WEBHOOK": notify.get("ping_url", "").strip().partition("?")[0].rstrip("/")}
            urls = notify.get("urls", [])
            yield from ({"WEBHOOK": url} for url in ([urls] if isinstance(urls, str) else urls))


def fetch_credential(command: str | list[str], env: Mapping[str, str]) -> dict[str, str]:
    """Run a `token_command`. No error repeats its output, which may be the secret."""
    try:
        done = subprocess.run(
            argv_of(command),
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=TOKEN_COMMAND_SECONDS,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        problem = getattr(error, "strerror", None) or f"no answer in {TOKEN_COMMAND_SECONDS}s"
    else:
        words = done.stdout.decode("utf-8-sig", errors="replace").split()
        if done.returncode == 0 and len(words) == 1 and words[0].isprintable():
            return {login.variable_for(words[0]): words[0]}
        problem = f"exit {done.returncode}" if done.returncode else "it must print one token"
    raise Refusal(Cause.LOGIN, f"token_command failed ({problem}); run it by hand and fix it")


def socket_path(home: str, run_id: str, name: str) -> str:
    path = os.path.join(paths.run_folder(home, run_id), f"{name}.sock")
    if len(os.fsencode(path)) > MAX_SOCKET_PATH:
        return f"/tmp/nestguard-{run_id}/{name}.sock"
    return path


class Server:
    """Answers the supervisors of a run's branch, and nobody else, over a private socket.

    Descriptors do not pass through the Bash tool, and variables would show in the model's shell.
    """

    def __init__(
        self, ledger: Ledger, run: Run, name: str, answer: Callable[[socket.socket], None]
    ) -> None:
        self._ledger, self._run, self._answer = ledger, run, answer
        self._closing = False
        self.path = socket_path(ledger.home, run.id, name)
        with ledger.reporting_errors():
            folder = os.path.dirname(self.path)
            if not (os.path.isdir(folder) and os.lstat(folder).st_uid == os.getuid()):
                os.mkdir(folder, 0o700)
            with descriptors.private() as keep_private:
                self._listener = socket.create_server(self.path, family=socket.AF_UNIX, backlog=128)
                keep_private(self._listener)
            os.chmod(self.path, 0o600)
        self._server = Worker(self._serve)

    def _serve(self) -> None:
        with self._listener:
            while not self._closing:
                with (
                    contextlib.suppress(OSError, Refusal, ValueError),
                    self._listener.accept()[0] as peer,
                ):
                    peer.settimeout(VAULT_SECONDS)
                    if not self._closing and self._is_supervisor(platform.peer_pid(peer)):
                        self._answer(peer)

    def _is_supervisor(self, pid: int) -> bool:
        below = runs.live_below(self._ledger, self._run.id)
        return pid in {run.supervisor_pid for run in (self._run, *below)}

    def close(self) -> None:
        self._closing = True
        # Closing a socket does not wake the thread that waits in accept().
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as knock:
            knock.connect(self.path)
            self._server.join(1)


def open_vault(ledger: Ledger, run: Run, contents: Callable[[], dict[str, Any]]) -> Server:
    """Serves a supervisor's secrets to its descendants' supervisors."""
    return Server(ledger, run, run.id, lambda peer: peer.sendall(json.dumps(contents()).encode()))


def exchange(path: str, question: bytes = b"") -> Any:
    """A Server's answer, which is JSON."""
    if os.stat(path).st_uid != os.getuid():  # Anybody can make a path under /tmp.
        raise PermissionError("another user owns it")
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(VAULT_SECONDS)
        connection.connect(path)
        if question:
            connection.sendall(question)
            connection.shutdown(socket.SHUT_WR)
        with connection.makefile("rb") as answer:
            return json.load(answer)


def _fetch(path: str) -> dict[str, Any]:
    try:
        return dict(exchange(path))
    except (OSError, ValueError) as error:
        raise Refusal(
            Cause.LOGIN,
            f"cannot get the tree's login from {path} ({error}); {sandbox.HINT}",
        ) from None


def remove_socket(home: str, run_id: str, name: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path := socket_path(home, run_id, name))
        if path.startswith(f"/tmp/nestguard-{run_id}/"):
            os.rmdir(os.path.dirname(path))
