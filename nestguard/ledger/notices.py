"""What is worth knowing about a branch, though it changes no verdict."""

from collections.abc import Iterable, Iterator

from nestguard.ledger import events, runs
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import some_of

MAX_LINES = 10
MAX_CALLS = 3


def by_run(ledger: Ledger, run_id: str) -> Iterator[tuple[str, str]]:
    """Each notice from every level of the branch, after the id of its run."""
    denials: dict[str, list[str]] = {}
    for event in events.of_branch(ledger, run_id, "notice", "denial"):
        assert event.run is not None
        if event.kind == "notice":
            yield event.run, event.data["text"]
        else:
            call, why = event.data["call"], event.data.get("why")
            denials.setdefault(event.run, []).append(f"{call}: {why}" if why else call)
    for denied_run, calls in denials.items():
        named = some_of(list(dict.fromkeys(calls)), MAX_CALLS, ". Denied ")
        yield denied_run, f"{runs.get(ledger, denied_run).key}: denied {named}"


def of_branch(ledger: Ledger, run_id: str) -> tuple[str, ...]:
    return at_most(text for _, text in by_run(ledger, run_id))


def was_given(ledger: Ledger, label: str, text: str) -> bool:
    """Whether a run with this label has had the notice, and got as far as starting."""
    sql = """SELECT 1 FROM runs JOIN events ON events.run = runs.id
        WHERE label = ? AND started IS NOT NULL AND events.kind = 'notice'
        AND instr(json_extract(data, '$.text'), ?) LIMIT 1"""
    return ledger.value(sql, (label, text)) is not None


def at_most(lines: Iterable[str]) -> tuple[str, ...]:
    """Few enough that they cannot flood a parent."""
    distinct = tuple(dict.fromkeys(lines))
    if (hidden := len(distinct) - MAX_LINES) > 0:
        return (*distinct[:MAX_LINES], f"and {hidden} more; see `nestguard logs`")
    return distinct
