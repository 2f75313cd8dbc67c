"""Making a stored call again."""

from nestguard import supervisor, workspace
from nestguard.fanout import map as fanout
from nestguard.ledger import continuations
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import UsageError
from nestguard.policy.runs import Run
from nestguard.supervisor import Listener, Request, Result, StopHandle


def call_of(ledger: Ledger, run: Run) -> Request:
    """The call that continues `run`. A UsageError says why there is none."""
    if run.work.is_block:
        raise UsageError(
            "it is a Python program's block, whose tree() needs resume=True, "
            "or a session of `nestguard mcp`, whose model has to delegate again"
        )
    for each in continuations.chain(ledger, run):
        if request := supervisor.stored_call(ledger.home, each):
            return request._replace(continues=run.id)
    raise UsageError("its call is not stored: it was mistyped, pruned, or made by an older release")


def replay(request: Request, stop: StopHandle, listener: Listener) -> Result:
    if request.map is None:
        return workspace.run(request, stop, listener)
    items, options = request.map["items"], fanout.MapOptions(**request.map["options"])
    progress = listener if isinstance(listener, fanout.Progress) else fanout.Progress()
    return fanout.run_map(request, lambda _: items, options, stop, progress)
