"""Every key of a suite file, and reading one."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Self

from pydantic import model_validator

from nestguard.config import models
from nestguard.config.models import AllowRules, ModelTable, Strings, Table, Usd, parsed_by
from nestguard.config.text import parse_toml, read_text
from nestguard.policy import rules, units
from nestguard.policy.outcomes import UsageError

MAX_NAME_CHARS = 60
MAX_TRIALS = 10_000
MAX_PARALLEL = 64
PROMPT = "{prompt}"
_IN_SUITE_FOLDER = re.compile(r"""\$\{?SUITE\}?"?/([^\s"';|&<>()$]+)""")


def _name(value: object) -> str:
    name = units.parse_label(value)
    if name != value or len(name) > MAX_NAME_CHARS or not name.isprintable():
        raise ValueError(f"use up to {MAX_NAME_CHARS} plain characters, with no space at the ends")
    if not name.strip("."):
        raise ValueError("a name of dots cannot name a folder; choose another")
    return name


Name = Annotated[str, parsed_by(_name)]


class Variant(ModelTable):
    """One way to do every task: a `claude` run, or a command that is given the prompt."""

    prompt: str = PROMPT
    command: str | None = None
    label: models.Label | None = None
    allowed_tools: AllowRules | None = None
    delegate_tools: AllowRules = []
    claude_args: list[str] = []
    max_depth: models.Level | None = None
    max_budget_usd: Usd | None = None
    tree_usd: Usd | None = None
    timeout: models.Seconds | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if PROMPT not in self.prompt:
            raise ValueError(f"its prompt lacks {PROMPT}, which stands for the task's; add it")
        for key in ("model", "fallback_model", "effort", "claude_args", "max_budget_usd"):
            if self.command and getattr(self, key):
                raise ValueError(f"{key} has no effect on a command; pass it to claude there")
        return self


class Task(Table):
    prompt: str = ""
    prompt_file: str | None = None
    folder: str | None = None
    required: Strings = []
    forbidden: Strings = []
    tools: AllowRules = []
    tool_order: Strings = []
    check: str | None = None
    rubric: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.prompt.strip()) == bool(self.prompt_file):
            raise ValueError("give it either a prompt or a prompt_file")
        for key in ("check", "rubric"):
            if (text := getattr(self, key)) is not None and not text.strip():
                raise ValueError(f"its {key} is empty and would pass anything; remove it")
        for pattern in (*self.required, *self.forbidden):
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"{pattern!r} is no regular expression: {error}") from None
        try:
            # One by one, since an order may name a tool twice.
            named = [each for text in self.tool_order for each in rules.split(text)]
            self.tool_order = [rule for each in named for rule in rules.parse(each) or [each]]
        except UsageError as error:
            raise ValueError(f"tool_order: {error}") from None
        return self


class Suite(Table):
    variants: dict[Name, Variant]
    tasks: dict[Name, Task]
    budget_usd: Usd | None = None
    repeats: models.Count = 3
    parallel: Annotated[int, parsed_by(units.parse_count, most=MAX_PARALLEL)] = 1
    seed: int | None = None
    note: str | None = None
    hidden: Strings = []
    grader: ModelTable = ModelTable()


def load(path: str, overrides: dict[str, object]) -> Suite:
    """The suite with its prompts read and its paths absolute. `overrides` replace its keys."""
    suite = models.validate(Suite, {**parse_toml(read_text(path), path), **overrides}, path)
    if len(suite.variants) < 2 or not suite.tasks:
        raise UsageError(f"{path} needs two [variants.NAME] tables and one [tasks.NAME], or more")
    for names in (suite.variants, suite.tasks):
        # Their trials would share folders on macOS.
        if len({name.casefold() for name in names}) < len(names):
            raise UsageError(f"{path}: two names differ only in letter case; rename one")
    if (count := len(suite.variants) * len(suite.tasks) * suite.repeats) > MAX_TRIALS:
        raise UsageError(
            f"{path} makes {count:,} trials, over the limit of {MAX_TRIALS:,}; split it"
        )
    if suite.budget_usd is None:
        raise UsageError(f"{path} has no budget; put budget_usd = 20 at its top, or give --budget")
    here = os.path.dirname(os.path.realpath(path))

    def located(key: str, relative: str) -> str:
        found = os.path.realpath(os.path.join(here, os.path.expanduser(relative)))
        if not (os.path.isdir if key.endswith(".folder") else os.path.exists)(found):
            raise UsageError(
                f"{path}: {key}: cannot find {found}; paths start at the suite's folder"
            )
        return found

    suite.hidden = [located("hidden", each) for each in suite.hidden]
    for name, task in suite.tasks.items():
        if task.folder is not None:
            task.folder = located(f"tasks.{name}.folder", task.folder)
        if task.prompt_file:
            task.prompt = read_text(located(f"tasks.{name}.prompt_file", task.prompt_file))
            if not task.prompt.strip():
                raise UsageError(f"{path}: tasks.{name}: {task.prompt_file} is empty; fill it in")
    suite.hidden = sorted({*suite.hidden, *_files_of_checks(suite, here, path)})
    return suite


def _files_of_checks(suite: Suite, here: str, path: str) -> Iterator[str]:
    """What the checks name as `$SUITE/...` is hidden without being listed."""
    named = {n for task in suite.tasks.values() for n in _IN_SUITE_FOLDER.findall(task.check or "")}
    copied = {task.folder for task in suite.tasks.values() if task.folder}
    for name in sorted(named):
        found = Path(here, name).resolve()
        if found.exists() and not any(map(found.is_relative_to, suite.hidden)):
            if any(map(found.is_relative_to, copied)):
                raise UsageError(
                    f"{path}: a check uses {name}, which a task's folder would show to the run; "
                    "list it under hidden, or give the check a copy outside that folder"
                )
            yield str(found)
