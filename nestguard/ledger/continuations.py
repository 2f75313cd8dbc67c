"""Which run continues which."""

from itertools import takewhile

from nestguard.ledger import runs
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import Cause
from nestguard.policy.runs import Run

# The second term lets SQLite use the partial index.
_IS_OPEN = (
    "state = 'ended' AND NOT EXISTS "
    "(SELECT 1 FROM runs later WHERE later.continues = runs.id AND later.continues != '')"
)


def chain(ledger: Ledger, run: Run) -> list[Run]:
    """A run and those that it continues, latest first."""
    found = [run]
    while found[-1].continues:
        found.append(runs.get(ledger, found[-1].continues))
    return found


def since_ok(ledger: Ledger, run: Run) -> list[Run]:
    """The part of its chain that came after the last run that was OK."""
    return list(takewhile(lambda each: not each.is_ok, chain(ledger, run)))


def original(ledger: Ledger, run: Run) -> Run:
    """The first run of its chain, which continues none."""
    return chain(ledger, run)[-1]


def latest(ledger: Ledger, run: Run) -> Run:
    """The last continuation of a run, or the run itself."""
    while later := runs.select(ledger, "continues = ? AND continues != ''", run.id):
        (run,) = later
    return run


def whole(ledger: Ledger, run: Run) -> list[Run]:
    """The piece of work that a run is part of: the original, and then each continuation."""
    return chain(ledger, latest(ledger, run))[::-1]


def open_children(ledger: Ledger, parent: Run, task: str | None = None) -> list[Run]:
    """The ended runs that a call under `parent` may take over, latest first."""
    # With a task, the index of tasks is the quicker one.
    where = (
        f"{'+' if task else ''}parent = ? AND tree = ? AND {'task = ?' if task else '? IS NULL'}"
    )
    found = []
    for above in [parent, *_earlier(ledger, parent)]:
        children = runs.select(ledger, f"{where} AND {_IS_OPEN}", above.id, above.tree, task)
        own = above is parent
        found += [child for child in children if child.work.is_replayed or not own]
    return sorted(found, key=lambda run: run.created, reverse=True)


def _earlier(ledger: Ledger, run: Run) -> list[Run]:
    found = chain(ledger, run)[1:]
    if run.work.resumes and run.work.series:
        found += [each for each in _maps_before(ledger, run) if each not in found]
    return found


def _maps_before(ledger: Ledger, group: Run) -> list[Run]:
    """Back to the label's last fresh map in that folder: last week's says nothing of this one."""
    rows = ledger.rows(
        """SELECT runs.id, json_extract(events.data, '$.resumes')
        FROM runs CROSS JOIN events ON events.run = runs.id AND events.kind = 'map_started'
        WHERE label = ? AND cwd = ? AND runs.kind = 'group' AND created < ?
        ORDER BY runs.seq DESC""",
        (group.label, group.cwd, group.created),
    )
    ids = []
    for ident, resumes in rows:
        ids.append(ident)
        if not resumes:
            break
    return [runs.get(ledger, ident) for ident in ids]


def last_block(ledger: Ledger, block: Run) -> Run | None:
    """The `with tree()` block of the same label, folder and parent that came before this one."""
    found = runs.select(
        ledger,
        "label = ? AND +cwd = ? AND +parent IS ? AND id != ? AND json_extract(work, '$.is_block') "
        "AND json_extract(verdict, '$.cause') IS NOT ? ORDER BY seq DESC LIMIT 1",
        *(block.label, block.cwd, block.parent, block.id, Cause.OVERLAP),
    )
    return next(iter(found), None)
