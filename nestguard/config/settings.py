"""The settings that a run reads, with their defaults. They hold no secrets."""

import os
import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from nestguard.config import load
from nestguard.policy.outcomes import UsageError
from nestguard.policy.rules import FORCE_PUSH
from nestguard.policy.units import MICRO


class Limits(NamedTuple):
    """Money is in millionths of a dollar, and time in seconds."""

    max_depth: int = 3
    level_usd: list[int] = [3 * MICRO, MICRO, MICRO // 2]
    tree_usd: int | None = None
    min_usd: int = 3 * MICRO // 10
    daily_usd: int = 100 * MICRO
    monthly_usd: int | None = None
    max_usage_percent: int | None = None
    max_parallel: int = 8
    max_runs: int = 100
    timeout: float = 3600
    start_timeout: float = 30
    stall_timeout: float = 600
    linger_timeout: float = 5
    subagent_depth: int = 1
    subagent_parallel: int = 5
    deny: list[str] = FORCE_PUSH
    verify_from_level: int | None = None


class Model(NamedTuple):
    model: str | None = None
    fallback_model: str | None = None
    effort: str | None = None


class Job(NamedTuple):
    """A label's table, over that of its level and the top of the file."""

    model: str | None = None
    fallback_model: str | None = None
    effort: str | None = None
    claude: str | None = None
    billing: str | None = None
    wait_for_reset: bool = False
    handbook: str | None = None
    schedule: str | None = None
    prompt: str | None = None
    prompt_file: str | None = None
    brief: Mapping[str, str] | None = None
    command: str | list[str] | None = None
    when: str | None = None
    cwd: str | None = None
    claude_args: list[str] = []
    allowed_tools: list[str] | None = None
    delegate_tools: list[str] = []
    protect: list[str] = []
    sandbox: bool = False
    allowed_domains: list[str] | None = None
    max_budget_usd: int | None = None
    verify: str | None = None
    status_file: str | None = None
    require_status: bool = False
    worktree: bool = False
    merge: bool = False
    optional: bool = False
    attempts: int | None = None
    responsibilities: list[str] = []
    escalate: list[str] = []
    chapters: list[str] = []
    output_schema: str | None = None


# The caps on a day, a month and a subscription are the owner's of today.
_KEPT = {"allowed_tools", "cwd", "delegate_tools", "max_budget_usd", *Limits._fields}
_KEPT |= {"allowed_domains"}
_KEPT -= {"deny", "max_usage_percent", *load.CALENDAR_CAPS}


class Settings:
    """A view of `values`, the JSON that the ledger keeps for each tree."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values
        self.limits = Limits(**values["limits"])

    @classmethod
    def from_files(cls, files: list[str]) -> Self:
        return cls(load.read_values(files))

    @classmethod
    def for_folder(cls, cwd: str | None = None) -> Self:
        """The settings for a root run in `cwd`."""
        files, _ = load.find_files(cwd or os.getcwd())
        return cls.from_files(files)

    @property
    def files(self) -> list[str]:
        """The user's file, then the project's, where they exist."""
        return list(self.values["files"])

    @property
    def job_names(self) -> list[str]:
        return list(self.values["jobs"])

    def stated(self, label: str) -> Mapping[str, Any]:
        """What the label's own table says, with the `file` that it stands in."""
        table: Mapping[str, Any] = self.values["jobs"].get(label, {})
        return table

    def check_spelling(self, label: str) -> None:
        """A label that only just misses its job would run without the job's checks and caps."""
        if label not in self.job_names:
            for name in self.job_names:
                if _loosely(name) == _loosely(label):
                    raise UsageError(
                        f"the label {label} is not spelled like the job {name}, whose settings "
                        f"would not apply; write {name}, or choose a different label"
                    )

    def job(self, label: str, level: int = 1) -> Job:
        """The settings for a label, without its secrets."""
        merged = {**self.values, **self.values["levels"].get(str(level), {}), **self.stated(label)}
        return Job(**{key: value for key, value in merged.items() if key in Job._fields})

    def for_tree(self, root_label: str) -> Self:
        """With the limits of the root's job in force. Its calendar caps stay its own."""
        own = {
            key: value
            for key, value in self.stated(root_label).items()
            if key in Limits._fields and key not in (*load.CALENDAR_CAPS, "deny")
        }
        return type(self)({**self.values, "limits": {**self.values["limits"], **own}})

    def read_again(self, cwd: str) -> Self:
        """For a continuation: today's files, with the tools, folders and limits of these."""
        files = [*load.find_files(cwd)[0], *filter(os.path.exists, self.files)]
        now = load.read_values(list(dict.fromkeys(files)))

        def merged(new: Mapping[str, Any], old: Mapping[str, Any]) -> dict[str, Any]:
            table = {key: value for key, value in new.items() if key not in _KEPT}
            table.update((key, value) for key, value in old.items() if key in _KEPT)
            if old.get("sandbox"):
                table["sandbox"] = True
            if "deny" in old:
                table["deny"] = list(dict.fromkeys([*old["deny"], *new.get("deny", FORCE_PUSH)]))
            return table

        old = self.values
        jobs = {name: merged(now["jobs"].get(name, job), job) for name, job in old["jobs"].items()}
        tables = {"jobs": {**now["jobs"], **jobs}, "limits": merged(now["limits"], old["limits"])}
        tables["levels"] = {
            level: merged(now["levels"].get(level, {}), old["levels"].get(level, {}))
            for level in {**now["levels"], **old["levels"]}
        }
        return type(self)({**merged(now, old), **tables})

    def sets(self, key: str, label: str) -> bool:
        return key in self.values or key in self.stated(label)

    @property
    def has_secrets(self) -> bool:
        tables = (self.values, *self.values["jobs"].values())
        return any(key in table for table in tables for key in load.SECRET_KEYS)

    def secret(self, key: str, label: str) -> Any:
        """One of SECRET_KEYS for a label, read from the files now; None where it is not set."""
        if not self.sets(key, label):
            return None
        return load.secret_of(self.read_secrets(), key, label)

    def read_secrets(self) -> dict[str, dict[str, Any]]:
        return load.read_secrets(self.files)


def _loosely(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().replace("_", "-").replace(" ", "-")


def argv_of(command: str | list[str]) -> list[str]:
    """A command is a shell line, or a program with its arguments."""
    return ["/bin/sh", "-c", command] if isinstance(command, str) else command
