"""`nestguard continue`: from a tree's name to the call that finishes it."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from nestguard import supervisor
from nestguard.continuing.replay import call_of
from nestguard.ledger import continuations, events, queries, runs
from nestguard.ledger.database import Ledger
from nestguard.policy import rules
from nestguard.policy.outcomes import Cause, Refusal, UsageError
from nestguard.policy.runs import UNNAMED, Action, Kind, Run, unresolved
from nestguard.supervisor import Grant, Options, Request


class Line(NamedTuple):
    """What would become of one run."""

    run_id: str
    run: str
    depth: int
    action: Action
    why: str


def parse_changes(typed: Mapping[str, Any]) -> Options:
    """The options of `continue`. Its rules become `allowed_tools`."""
    names = {"allowed_tools" if name == "allow" else name: value for name, value in typed.items()}
    request = supervisor.parse_request(Kind.GROUP, UNNAMED, (), names)
    if request.verdict:
        raise UsageError(request.verdict.reason)
    return request.options


def find(ledger: Ledger, name: str | None) -> Run:
    """The root that now stands for the named tree."""
    if supervisor.enclosing_run(ledger):
        raise Refusal(
            Cause.TOOLS,
            "only the owner may continue a tree, as that brings fresh money; retry your child",
        )
    supervisor.recover_dead(ledger)
    last = queries.last_of_label(ledger, name, root=True) if name else queries.last_root(ledger)
    run = last or runs.named(ledger, name)
    root = runs.get(ledger, run.tree)
    if root.verdict and root.verdict.cause is Cause.OVERLAP:
        root = queries.last_of_label(ledger, root.label, root=True) or root
    root = continuations.latest(ledger, root)
    if root.verdict is None:
        raise Refusal(
            Cause.OVERLAP, f"{root.key} is still running as {root.id}; wait for it, or stop it"
        )
    return root


def request_for(ledger: Ledger, root: Run, changes: Options) -> Request:
    """`changes` has the owner's new limits, and in `allowed_tools` the rules to grant."""
    first = continuations.original(ledger, root)
    try:
        request = call_of(ledger, root)
        if request.reads_stdin and not supervisor.stdin_is_piped(or_empty=True):
            raise UsageError("its input was piped, and is not stored; pipe it in again")
    except UsageError as problem:
        raise UsageError(f"{root.key} ({root.id}) cannot be continued: {problem}") from None
    limits = {"tree_budget": changes.tree_budget, "timeout": changes.timeout}
    if first.permissions:
        limits["max_depth"] = first.max_depth
    if changes.max_budget_usd and not changes.tree_budget and first.budget:
        limits["tree_budget"] = max(first.budget, changes.max_budget_usd)
    request = request.with_options(**{k: v for k, v in limits.items() if v is not None})
    folder = first.callers_folder
    settings = runs.settings_of(ledger, first).read_again(folder) if first.settings else None
    return request._replace(settings=settings, grants=_grants(ledger, root, changes))


def _unfinished(ledger: Ledger, run: Run) -> Iterator[list[Run]]:
    """The path from `run` to itself, and to each unfinished run below it."""
    yield [run]
    for child, _ in unresolved(_children(ledger, run)):
        yield from ([run, *path] for path in _unfinished(ledger, child))


def _continuation_of(run: Run) -> Run:
    """One that has no children yet."""
    return run._replace(id="", continues=run.id)


def _children(ledger: Ledger, run: Run) -> list[Run]:
    """As a continuation of `run` would find them, the last to end first."""
    found = continuations.open_children(ledger, _continuation_of(run))
    return sorted(found, key=lambda child: child.ended or 0, reverse=True)


def _grants(ledger: Ledger, root: Run, changes: Options) -> dict[str, Grant]:
    grants: dict[str, Grant] = {}
    allowed, denied = rules.parse(changes.allowed_tools or ()), 0
    for *above, run in _unfinished(ledger, root):
        grant = grants.get(run.id, Grant())
        if run is root or _ran_out_of_money(ledger, run):
            grant = grant._replace(cap=changes.max_budget_usd)
        if allowed and supervisor.last_denied(ledger, run):
            anchored = supervisor.anchored_for(run, allowed)
            grant, denied = grant._replace(tools=anchored), denied + 1
            for each in above:
                before = grants.get(each.id, Grant())
                grants[each.id] = before._replace(delegated=[*before.delegated, *anchored])
        grants[run.id] = grant
    if allowed and not denied:
        raise UsageError(f"no run of {root.key} was denied a tool; leave out --allow")
    return {ident: grant for ident, grant in grants.items() if grant != Grant()}


def _ran_out_of_money(ledger: Ledger, run: Run) -> bool:
    return any(
        events.of_run(ledger, each.id, "out_of_money") for each in continuations.chain(ledger, run)
    )


def preview(ledger: Ledger, run: Run, depth: int = 0) -> Iterator[Line]:
    """It runs no check, so a run that is kept or checked again may yet have to work."""
    step = supervisor.step_for(ledger, run, supervisor.inherited_env())
    if supervisor.still_tampered(ledger, run):
        yield Line(run.id, run.title, depth, Action.REFUSE, "protected files are still changed")
        return
    why = step.why or ("its calls are matched again" if step.action is Action.RERUN else "")
    yield Line(run.id, run.title, depth, step.action, why or "it ended OK")
    called = [] if step.action is Action.KEEP else _called_again(ledger, run)
    again, children = {child.id for child in called}, _children(ledger, run)
    for child in sorted(children, key=lambda each: continuations.original(ledger, each).created):
        if child.id in again:
            yield from preview(ledger, child, depth + 1)
        elif child.is_ok:
            yield from _kept(ledger, child, depth + 1)


def _called_again(ledger: Ledger, run: Run) -> list[Run]:
    """nestguard makes a model's calls again. A script or a map is taken to repeat its own."""
    if run.kind is Kind.CLAUDE:
        return supervisor.children_to_replay(ledger, _continuation_of(run))
    children = _children(ledger, run)
    if children and children[0].kind is Kind.CLAUDE and children[0].max_attempts > 1:
        children = children[:1]  # A series of attempts goes on from its last.
    return [*(each for each in children if each.is_ok), *(each for each, _ in unresolved(children))]


def _kept(ledger: Ledger, run: Run, depth: int) -> Iterator[Line]:
    yield Line(run.id, run.title, depth, Action.KEEP, "it ended OK")
    for child in reversed(_children(ledger, run)):
        if child.is_ok:
            yield from _kept(ledger, child, depth + 1)
