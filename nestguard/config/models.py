"""What `nestguard.toml` may say, and the error for anything else.

Only the keys that a file sets are passed on. Their defaults are in `settings.py`.
"""

from __future__ import annotations

import re
import typing
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, PlainValidator, ValidationError, model_validator

from nestguard.policy import rules, units
from nestguard.policy.outcomes import UsageError
from nestguard.policy.schedules import parse_schedule

MAX_ERRORS_SHOWN = 3
# Options of `claude` that people take for keys.
_CLAUDE_OPTIONS = {
    *("add_dir", "agent", "agents", "append_system_prompt", "disallowed_tools", "max_turns"),
    *("mcp_config", "output_format", "permission_mode", "settings", "system_prompt", "tools"),
}


def parsed_by(parser: Callable[..., object], **options: object) -> PlainValidator:
    return PlainValidator(lambda value: parser(value, **options))


def _strings(value: object) -> list[str]:
    values: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) for each in values):
        raise ValueError("write a string, or a list of strings")
    return values


def _tool_rules(value: object, deny: bool = False) -> list[str]:
    try:
        return rules.parse(_strings(value), deny=deny)
    except UsageError as error:
        raise ValueError(str(error)) from None


def _domains(value: object) -> list[str]:
    domains = [each.strip().lower() for each in _strings(value)]
    for domain in domains:
        if not re.fullmatch(r"localhost|(\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)+", domain):
            raise ValueError(f"{domain!r} is not a host; write example.com or *.example.com")
    return domains


def _caps(value: object) -> list[int]:
    amounts = value if isinstance(value, list) else [value]
    if not amounts:
        raise ValueError("give at least one amount, such as [3, 1, 0.5]")
    return [units.parse_usd(amount) for amount in amounts]


def _command(value: object) -> str | list[str]:
    return value if isinstance(value, str) else _strings(value)


def _shell_line(value: object) -> str:
    if not (isinstance(value, str) and value.strip()) or "\0" in value:
        raise ValueError('write a shell line, such as "test -s inbox.txt"')
    return value


def _choice(value: object, among: tuple[str, ...]) -> str:
    choice = unicodedata.normalize("NFKC", str(value)).strip().lower()
    if choice not in among:
        nearest = "".join(f"; did you mean {c}?" for c in get_close_matches(choice, among, 1))
        raise ValueError(f"{value!r} is not one of {', '.join(among)}{nearest}")
    return choice


Usd = Annotated[int, parsed_by(units.parse_usd)]
UsdOrZero = Annotated[int, parsed_by(units.parse_usd, zero=True)]
Seconds = Annotated[float, parsed_by(units.parse_seconds)]
Count = Annotated[int, parsed_by(units.parse_count)]
Level = Annotated[int, parsed_by(units.parse_count, most=units.MAX_DEPTH)]
LevelOrZero = Annotated[int, parsed_by(units.parse_count, least=0, most=units.MAX_DEPTH)]
Label = Annotated[str, parsed_by(units.parse_label)]
Strings = Annotated[list[str], parsed_by(_strings)]
Command = Annotated[str | list[str], parsed_by(_command)]
AllowRules = Annotated[list[str], parsed_by(_tool_rules)]
Effort = Annotated[str, parsed_by(_choice, among=("low", "medium", "high", "xhigh", "max"))]


class Table(BaseModel, extra="forbid", defer_build=True):
    """A TOML table."""


class LimitsTable(Table):
    max_depth: Level | None = None
    level_usd: Annotated[list[int], parsed_by(_caps)] | None = None
    tree_usd: Usd | None = None
    min_usd: UsdOrZero | None = None
    daily_usd: UsdOrZero | None = None
    monthly_usd: UsdOrZero | None = None
    max_usage_percent: Annotated[int, parsed_by(units.parse_count, most=100)] | None = None
    max_parallel: Count | None = None
    max_runs: Count | None = None
    timeout: Seconds | None = None
    start_timeout: Seconds | None = None
    stall_timeout: Seconds | None = None
    linger_timeout: Seconds | None = None
    subagent_depth: LevelOrZero | None = None
    subagent_parallel: Count | None = None
    deny: Annotated[list[str], parsed_by(_tool_rules, deny=True)] | None = None
    verify_from_level: Level | None = None


class ModelTable(Table):
    model: str | None = None
    fallback_model: str | None = None
    effort: Effort | None = None


class LevelTable(ModelTable):
    allowed_tools: AllowRules | None = None


class NotifyTable(Table):
    urls: Strings | None = None
    command: Command | None = None
    ping_url: Annotated[str, parsed_by(units.parse_ping_url)] | None = None
    on: Annotated[str, parsed_by(_choice, among=("failure", "always"))] | None = None


class BriefTable(Table):
    goal: str
    scope: str
    output: str
    do_not: str
    stop_when: str


class SharedKeys(LevelTable):
    """Keys that stand at the top of the file, or in a job's table."""

    claude: str | None = None
    billing: Annotated[str, parsed_by(_choice, among=("subscription", "api", "cloud"))] | None = (
        None
    )
    token_command: Command | None = None
    wait_for_reset: bool | None = None
    notify: NotifyTable | None = None
    handbook: str | None = None
    limits: LimitsTable | None = None


class JobTable(SharedKeys, LimitsTable):
    """A job's limits stand beside its other keys, or in `[jobs.NAME.limits]`."""

    schedule: Annotated[str, parsed_by(parse_schedule)] | None = None
    prompt: str | None = None
    prompt_file: str | None = None
    brief: BriefTable | None = None
    command: Command | None = None
    when: Annotated[str, parsed_by(_shell_line)] | None = None
    cwd: str | None = None
    env: dict[str, str] | None = None
    claude_args: list[str] | None = None
    delegate_tools: AllowRules | None = None
    protect: Strings | None = None
    sandbox: bool | None = None
    allowed_domains: Annotated[list[str], parsed_by(_domains)] | None = None
    max_budget_usd: Usd | None = None
    verify: str | None = None
    status_file: str | None = None
    require_status: bool | None = None
    worktree: bool | None = None
    merge: bool | None = None
    optional: bool | None = None
    attempts: Annotated[int, parsed_by(units.parse_count, most=units.MAX_ATTEMPTS)] | None = None
    responsibilities: Strings | None = None
    escalate: Strings | None = None
    chapters: Strings | None = None
    output_schema: str | None = None

    @model_validator(mode="after")
    def _has_one_kind_of_work(self) -> Self:
        work = [key for key in ("prompt", "prompt_file", "brief", "command") if getattr(self, key)]
        if len(work) > 1:
            raise ValueError(f"has both {work[0]} and {work[1]}; keep one")
        return self


class ConfigFile(SharedKeys):
    levels: dict[Level, LevelTable] = {}
    jobs: dict[Label, JobTable] = {}


T = TypeVar("T", bound=Table)


def validate(table: type[T], data: Mapping[str, Any], path: str) -> T:
    """`data` as that table, or an error with the file, the key and the fix."""
    try:
        return table.model_validate(data)
    except ValidationError as invalid:
        errors = invalid.errors(include_input=False)[:MAX_ERRORS_SHOWN]
        raise UsageError(f"{path}: {'; '.join(_describe(e, table) for e in errors)}") from None


def _describe(error: Mapping[str, Any], table: type[Table]) -> str:
    keys = [str(key) for key in error["loc"] if key != "[key]"]
    text = error["msg"]
    if error["type"] == "value_error":
        text = str(error["ctx"]["error"])
    elif error["type"] == "missing":
        text = "this key is required; add it"
    elif error["type"] == "extra_forbidden":
        text = _unknown(keys[-1].lower().replace("-", "_"), _table_at(table, keys[:-1]))
    elif error["type"] in ("dict_type", "model_type"):
        example = 'on = "always", urls = [...]' if keys[-1] == "notify" else "KEY = VALUE"
        text = f"this is a table; write it like {{ {example} }}"
    return f"{'.'.join(keys)}: {text}"


def _unknown(key: str, table: type[Table]) -> str:
    valid = list(table.model_fields)
    if key not in valid:
        for name, inner in _inner_tables(table):
            if key in inner.model_fields:
                return f"unknown key here; it belongs in a [{name}] table"
    (nearest,) = get_close_matches(key, valid, 1, 0)
    named = f"the nearest valid one is {nearest}"
    if key in _CLAUDE_OPTIONS and "claude_args" in valid:
        flag = f"--{key.replace('_', '-')}"
        return f'unknown key ({named}); for claude\'s option, write claude_args = ["{flag}", "..."]'
    is_close = get_close_matches(key, [nearest]) or key in nearest.split("_")
    return f"unknown key; {named}" if is_close else f"unknown key, and unlike any other ({named})"


def _inner_tables(table: type[Table]) -> Iterator[tuple[str, type[Table]]]:
    for name, field in table.model_fields.items():
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Table):
                yield name, kind


def _table_at(table: type[Table], keys: list[str]) -> type[Table]:
    remaining = iter(keys)
    for key in remaining:
        if typing.get_origin(table.model_fields[key].annotation) is dict:
            next(remaining, None)
        table = dict(_inner_tables(table))[key]
    return table
