"""Finds, by reading them, the calls in a job's scripts that would be stopped as a bypass."""

from nestguard import supervisor
from nestguard.config.settings import Settings, argv_of
from nestguard.jobs import catalog
from nestguard.jobs.scripts import shell
from nestguard.jobs.scripts.calls import Bypass


def find(settings: Settings, name: str) -> list[Bypass]:
    if not (command := settings.job(name).command):
        return []
    env = {**supervisor.inherited_env(), **(settings.secret("env", name) or {})}
    return shell.read(argv_of(command), catalog.folder_of(settings, name), env).bypasses
