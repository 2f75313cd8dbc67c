"""Sends an ended tree to an OpenTelemetry collector: one trace, with a span for each run."""

from __future__ import annotations

import contextlib
import os
import threading

from nestguard.ledger import events, runs, spend
from nestguard.ledger.database import Ledger
from nestguard.notify import traces
from nestguard.policy.runs import Run

PATIENCE_SECONDS = 5.0
_NO_EXTRA = (
    "it needs the otel extra; "
    "in nestguard's clone, run `pip install '.[otel]'` or `uv tool install '.[otel]'`"
)
_NOT_TAKEN = (
    "the collector did not take it; check OTEL_EXPORTER_OTLP_ENDPOINT, "
    "which must accept OTLP over HTTP (usually port 4318)"
)


def export(ledger: Ledger, root: Run) -> None:
    """Waits a few seconds at most. Trouble becomes a notice on the root."""
    if trouble := _send(ledger, root):
        events.add(ledger, root.id, "notice", text=f"{root.key}: no trace was sent: {trouble}")


def _send(ledger: Ledger, root: Run) -> str | None:
    try:
        from nestguard.notify import otlp
    except ImportError:
        return _NO_EXTRA
    tree = [(run, spend.usage_of(ledger, run.id)) for run in runs.branch(ledger, root.id)]
    taken = threading.Event()

    def deliver() -> None:
        # An error's text may quote the endpoint or its headers, which can hold secrets.
        with contextlib.suppress(Exception):
            if otlp.send(otlp.spans_of(tree, traces.caller(os.environ))):
                taken.set()

    # The exporter's own timeout covers neither a name lookup nor an answer that trickles in.
    courier = threading.Thread(target=deliver, daemon=True)
    courier.start()
    courier.join(PATIENCE_SECONDS)
    return None if taken.is_set() else _NOT_TAKEN
