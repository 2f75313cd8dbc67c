"""The public functions."""

import contextlib
import itertools
import json
import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self, TypeVar, Unpack

from nestguard import supervisor, workspace
from nestguard.api.options import MapOptions, OnEvent, RunOptions, Strings, TreeOptions, given
from nestguard.config.prompts import Brief
from nestguard.continuing import tree as continuing
from nestguard.continuing.replay import replay
from nestguard.fanout import map as fanout
from nestguard.fanout.items import MAX_ITEMS, Item, Source
from nestguard.ledger.database import Ledger
from nestguard.policy.argument_types import checked
from nestguard.policy.outcomes import OK
from nestguard.policy.runs import Kind
from nestguard.supervisor import Listener, Request, Result, StopHandle, Tree

T = TypeVar("T")
Work = Callable[[Request, StopHandle], T]


class Batch(list[Result]):
    """A map's results: one for each item that was given, in their order."""

    #: The verdict and the cost of the whole map.
    total: Result

    @property
    def ok(self) -> bool:
        return self.total.ok

    def raise_for_status(self) -> Self:
        """Raise `RunFailed` unless every item is OK."""
        self.total.raise_for_status()
        return self


def _request(label: str, prompt: str | Brief | None, options: dict[str, Any]) -> Request:
    checked("label", label, str)
    if isinstance(checked("prompt", prompt, str | Brief | None), Brief):
        for name in Brief._fields:
            checked(f"a Brief's {name}", getattr(prompt, name), str)
    schema, parse_output = options.pop("json_schema", None), None
    why_not_stored = ""
    if isinstance(schema, type):
        from nestguard.api import schemas  # pydantic is slow to load

        model, schema = schema, schemas.schema_of(schema)
        parse_output = partial(schemas.instance, model)
        if schemas.has_validators(model):
            why_not_stored = (
                f"only your program has the validators of {model.__name__}; "
                "call it again there, with resume=True for a map or a tree() block"
            )
    argv = ["-p", *([] if schema is None else ["--json-schema", json.dumps(schema)])]
    argv += map(os.fspath, options.pop("claude_args", ()))
    request = supervisor.parse_request(Kind.CLAUDE, label, argv, options)
    text = None if prompt is None else str(prompt)
    return request._replace(prompt=text, parse_output=parse_output, why_not_stored=why_not_stored)


def _with_instance(request: Request, result: Result) -> Result:
    """Where the model class rejects the output, the verdict has said why, and `raw` has it."""
    if request.parse_output is None or result.structured_output is None:
        return result
    with contextlib.suppress(ValueError):
        return result._replace(structured_output=request.parse_output(result.structured_output))
    return result._replace(structured_output=None)


def _child(
    label: str, prompt: str | Brief | None, keywords: RunOptions
) -> tuple[Work[Result], Request, OnEvent | None]:
    def work(request: Request, stop: StopHandle) -> Result:
        return _with_instance(request, workspace.run(request, stop, Listener()))

    options = given(keywords, RunOptions)
    on_event = options.pop("on_event", None)
    return work, _request(label, prompt, options), on_event


class _Collector(fanout.Progress):
    def __init__(self, request: Request) -> None:
        self._request = request
        self.results: dict[int, Result] = {}
        self.warnings: list[str] = []

    def begins(self, count: int, statement: str, warnings: list[str]) -> None:
        self.warnings = warnings

    def item_ended(self, item: Item, result: Result, skipped: bool) -> None:
        self.results.update(dict.fromkeys(item.positions, _with_instance(self._request, result)))


def _children(
    label: str, prompt: str | Brief, items: Iterable[Source], keywords: MapOptions
) -> tuple[Work[Batch], Request, OnEvent | None]:
    def work(request: Request, stop: StopHandle) -> Batch:
        collector = _Collector(request)
        total = fanout.run_map(request, lambda _: listed, fanout.MapOptions(**own), stop, collector)
        batch = Batch(result for _, result in sorted(collector.results.items()))
        batch.total = total._replace(notices=(*collector.warnings, *total.notices))
        return batch

    options = given(keywords, MapOptions)
    on_event = options.pop("on_event", None)
    own = {name: options.pop(name) for name in fanout.MapOptions._fields if name in options}
    request = _request(label, prompt, options)
    # In the caller's thread, to which an iterator such as a database cursor may be tied.
    listed = list(itertools.islice(checked("items", items, Iterable[Any]), MAX_ITEMS + 1))
    return work, request, on_event


def _followed(
    request: Request, on_event: OnEvent | None
) -> tuple[Request, Callable[[], None] | None]:
    """The request, and what to call while it runs."""
    if on_event is None:
        return request, None
    from nestguard.api.following import Follower  # dataclasses is slow to load

    follower = Follower(on_event, may_await=False)
    return request._replace(on_planned=follower.include), follower.deliver


def _run(work: Work[T], request: Request, on_event: OnEvent | None) -> T:
    request, meanwhile = _followed(request, on_event)
    return supervisor.uninterrupted(partial(work, request), meanwhile)


async def _run_async(work: Work[T], request: Request, on_event: OnEvent | None) -> T:
    if on_event is None:
        return await supervisor.in_a_thread(partial(work, request))
    from nestguard.api.following import Follower

    follower = Follower(on_event, may_await=True)
    request = request._replace(on_planned=follower.include)
    return await supervisor.in_a_thread(partial(work, request), meanwhile=follower.deliver_async)


def run_child(
    label: str, prompt: str | Brief | None = None, **options: Unpack[RunOptions]
) -> Result:
    """Run `claude -p` under every guard, and return once it and all below it have ended.

    A refusal or a failure is a Result too; `raise_for_status()` turns it into an exception.
    """
    return _run(*_child(label, prompt, options))


def run_children(
    label: str, prompt: str | Brief, items: Iterable[Source], **options: Unpack[MapOptions]
) -> Batch:
    """Run `prompt` for each item, as `nestguard map` does.

    An item is a string, for `{}` in the prompt, or a mapping, for `{column}`.
    """
    return _run(*_children(label, prompt, items, options))


async def run_child_async(
    label: str, prompt: str | Brief | None = None, **options: Unpack[RunOptions]
) -> Result:
    """`run_child` for asyncio. Cancelling it stops the branch, and waits until that is gone."""
    return await _run_async(*_child(label, prompt, options))


async def run_children_async(
    label: str, prompt: str | Brief, items: Iterable[Source], **options: Unpack[MapOptions]
) -> Batch:
    """`run_children` for asyncio. Cancelling it stops every item."""
    return await _run_async(*_children(label, prompt, items, options))


def continue_run(
    run: str | None = None,
    *,
    tree_budget: float | str | None = None,
    max_budget_usd: float | str | None = None,
    timeout: float | str | None = None,
    allow: Strings | None = None,
    dry_run: bool = False,
    on_event: OnEvent | None = None,
) -> Result:
    """Finish a tree that did not end OK, as `nestguard continue` does. `run` is a label or an id.

    A tree that is OK comes back as it is. `Refusal` is raised where it cannot be continued.
    """
    limits = {"tree_budget": tree_budget, "max_budget_usd": max_budget_usd, "timeout": timeout}
    checked("run", run, str | None)
    given({"dry_run": dry_run, "on_event": on_event}, RunOptions)
    allow = checked("allow", allow, Strings | None)
    changes = continuing.parse_changes({**given(limits, RunOptions), "allow": allow})
    with Ledger() as ledger:
        root = continuing.find(ledger, run)
        assert root.verdict is not None
        if root.verdict.ok:
            return supervisor.result_of(root, OK, ledger.home)
        request = continuing.request_for(ledger, root, changes)
        if dry_run:
            lines = [line._asdict() for line in continuing.preview(ledger, root)]
            return supervisor.result_of(root, OK, None)._replace(plan={"runs": lines})
    return _run(partial(replay, listener=Listener()), request, on_event)


def tree(
    label: str, *, check: bool = True, resume: bool = False, **options: Unpack[TreeOptions]
) -> Tree:
    """A `with` or `async with` block whose runs are one tree with one budget.

    On leaving it, `RunFailed` is raised if the tree is not OK, unless `check` is false.
    With `resume`, it continues the last block of its label and folder, if that was not OK.
    """
    known = given(options, TreeOptions)
    on_event = known.pop("on_event", None)
    request = supervisor.parse_request(Kind.GROUP, checked("label", label, str), [], known)
    request = request._replace(resumes=checked("resume", resume, bool))
    return Tree(*_followed(request, on_event), check=checked("check", check, bool))
