"""Continues the children of the run in which it is started, and prints their reports."""

import sys
from collections.abc import Sequence

from nestguard import supervisor
from nestguard.config import paths
from nestguard.continuing.replay import call_of, replay
from nestguard.ledger import continuations
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import UsageError
from nestguard.policy.runs import Run
from nestguard.supervisor import Listener, Result, Saved, StopHandle, Worker

# For all reports together.
MAX_BYTES = 60_000


def main() -> None:
    stop = supervisor.stop_on_signals()
    with Ledger() as ledger:
        parent = supervisor.ancestors(ledger)[-1]
        started: list[tuple[Run, Worker[Result]]] = []
        children = supervisor.children_to_replay(ledger, parent)
        for child in children:
            first = continuations.original(ledger, child)
            # Those that had ended before it was first called may have made its input.
            before = [worker for run, worker in started if (run.ended or 0) <= first.created]
            started.append((first, _start(ledger, parent, child, before, stop)))
        reports = [
            _report(ledger.home, run, worker.result(), MAX_BYTES // len(children))
            for run, worker in started
        ]
    sys.stdout.buffer.write("\n\n".join(reports).encode(errors="replace"))


def _report(home: str, child: Run, result: Result, limit: int) -> str:
    if child.work.series:  # A map's answers are only in its file.
        saved = Saved(result.run_id, paths.answer_file(home, result.run_id))
        result = result._replace(text=saved.text())
    return supervisor.answer_for(result, home, limit).text


def _start(
    ledger: Ledger, parent: Run, child: Run, before: Sequence[Worker[Result]], stop: StopHandle
) -> Worker[Result]:
    def work() -> Result:
        for each in before:
            each.done.wait()
        try:
            request = call_of(ledger, child)
            if request.reads_stdin:
                raise UsageError("its input was piped, and is not stored")
        except UsageError as problem:
            return supervisor.carry_over(ledger, parent, child, str(problem))
        return replay(request, stop, Listener())

    return Worker(work)


if __name__ == "__main__":
    main()
