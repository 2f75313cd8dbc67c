"""The keywords of the public functions."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

from nestguard.policy.argument_types import checked
from nestguard.supervisor import PathLike

if TYPE_CHECKING:
    from pydantic import BaseModel

    from nestguard.events import Event

Strings = str | Iterable[str]
OnEvent = Callable[["Event"], object]


class TreeOptions(TypedDict, total=False):
    """Options of `nestguard exec`, under their Python names. None means not given."""

    task: str | None
    allowed_tools: Strings | None
    disallowed_tools: Strings | None
    delegate_tools: Strings | None
    protect: PathLike | Iterable[PathLike] | None
    sandbox: bool
    max_depth: int | str | None
    tree_budget: float | str | None
    max_parallel: int | str | None
    max_runs: int | str | None
    timeout: float | str | None
    verify: PathLike | Iterable[PathLike] | None
    status_file: PathLike | None
    require_status: bool
    cwd: PathLike | None
    on_event: OnEvent | None


class RunOptions(TreeOptions, total=False):
    """What `run_child` takes besides."""

    max_budget_usd: float | str | None
    worktree: bool
    merge: bool
    prompt_file: PathLike | None
    encoding: str | None
    data: str | None
    attempts: int | str | None
    workspace: PathLike | None
    phase: str | None
    model: str | None
    fallback_model: str | None
    effort: str | None
    env: Mapping[str, str] | None
    dry_run: bool
    json_schema: Mapping[str, Any] | type["BaseModel"] | None
    claude_args: Sequence[PathLike]


class MapOptions(RunOptions, total=False):
    """What `run_children` takes besides."""

    jobs: int | str | None
    fail_fast: bool
    resume: bool


def given(options: Mapping[str, Any], known: type) -> dict[str, Any]:
    """Those that are not None. A TypeError names an unknown keyword or a wrong type."""
    annotations = known.__annotations__
    if unknown := min(options.keys() - annotations.keys(), default=None):
        raise TypeError(_unknown(unknown, known))
    values = ((name, value) for name, value in options.items() if value is not None)
    return {name: checked(name, value, annotations[name]) for name, value in values}


def _unknown(name: str, known: type) -> str:
    from difflib import get_close_matches

    if known is TreeOptions and name in RunOptions.__annotations__:
        return f"{name!r} does not apply to a tree; give it to each run inside"
    nearest = get_close_matches(name, known.__annotations__, 1)
    hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
    return f"unexpected keyword argument {name!r}{hint}"
