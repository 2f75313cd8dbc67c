"""Where a label's messages go."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nestguard.config import load, paths
from nestguard.config.settings import argv_of
from nestguard.policy.outcomes import UsageError
from nestguard.policy.units import parse_ping_url

# Set for a notify command, which would call itself for ever if the runs that it starts notified.
NOTIFYING = "NESTGUARD_NOTIFYING"
UNKNOWN_URL = (
    "Apprise does not understand this address; write it like slack://TokenA/TokenB/TokenC or, "
    "for a plain webhook, with jsons:// in place of https:// and json:// in place of http://"
)
NO_ANSWER = "no answer in time"


class Targets(NamedTuple):
    urls: list[str]
    command: list[str]
    # The folder of the file that names the command.
    folder: str
    always: bool
    # The job's `env` table, as the files have it.
    env: object = None
    files: Sequence[str] = ()
    ping_url: str = ""

    @property
    def takes_messages(self) -> bool:
        return bool(self.urls or self.command)


def files_around(cwd: str) -> list[str]:
    """For a run that was refused before its settings were stored."""
    try:
        return load.find_files(cwd or os.getcwd())[0]
    except (UsageError, OSError):
        return [paths.user_config_file()]


def read(files: Sequence[str], labels: Sequence[str]) -> dict[str, Targets]:
    """For each label that has any."""
    tables = load.read_notify(files, labels)
    found = {label: _targets(table, files) for label, table in tables.items()}
    return {label: each for label, each in found.items() if each.takes_messages or each.ping_url}


def _targets(table: Mapping[str, Any], files: Sequence[str]) -> Targets:
    """Takes what is usable, since the table may come from a broken file."""
    command = table.get("command")
    argv = argv_of(command) if command and isinstance(command, str) else _strings(command)
    always = str(table.get("on")).strip().lower() == "always"
    folder = str(table.get("folder", "/"))
    urls, ping_url = _strings(table.get("urls")), ""
    with contextlib.suppress(ValueError):
        ping_url = parse_ping_url(table.get("ping_url", ""))
    return Targets(urls, argv, folder, always, table.get("env"), files, ping_url)


def _strings(value: object) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [each for each in values if isinstance(each, str)] if value else []
