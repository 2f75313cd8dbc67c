"""Runs as spans of the OpenTelemetry SDK. Importing this needs the `otel` extra."""

from __future__ import annotations

from collections.abc import Sequence

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, Status, StatusCode, TraceFlags
from opentelemetry.util.types import AttributeValue

from nestguard.notify import traces
from nestguard.policy.runs import Kind, Run
from nestguard.policy.units import to_usd
from nestguard.policy.usage import ByModel, Usage
from nestguard.version import VERSION

BATCH_SPANS = 512
REQUEST_SECONDS = 2


def spans_of(
    tree: Sequence[tuple[Run, ByModel]], caller: traces.Parent | None
) -> list[ReadableSpan]:
    """Built whole, not through a tracer, since their ids and times are already fixed."""
    trace = int(caller.trace if caller else traces.trace_id(tree[0][0]), 16)
    resource = Resource.create({SERVICE_NAME: "nestguard"}).merge(OTELResourceDetector().detect())
    scope = InstrumentationScope("nestguard", VERSION)

    def context(span: str) -> SpanContext:
        return SpanContext(trace, int(span, 16), False, TraceFlags(TraceFlags.SAMPLED))

    spans = []
    for run, usage in tree:
        parent = traces.span_id(run.parent) if run.parent else caller.span if caller else None
        trouble = run.verdict.line(run.key) if run.verdict and not run.verdict.ok else None
        spans.append(
            ReadableSpan(
                name=f"{'invoke_agent' if run.kind is Kind.CLAUDE else run.kind} {run.label}",
                context=context(traces.span_id(run.id)),
                parent=context(parent) if parent else None,
                resource=resource,
                instrumentation_scope=scope,
                attributes=_attributes(run, usage),
                status=Status(StatusCode.ERROR, trouble) if trouble else Status(),
                start_time=round(run.created * 1e9),
                end_time=round((run.ended or run.created) * 1e9),
            )
        )
    return spans


def _attributes(run: Run, usage: ByModel) -> dict[str, AttributeValue]:
    values: dict[str, AttributeValue] = {
        "nestguard.run.id": run.id,
        "nestguard.label": run.label,
        "nestguard.level": run.level,
        "nestguard.attempt": run.attempt,
        "nestguard.cost_usd": to_usd(run.spent),
        "nestguard.subtree_cost_usd": to_usd(run.subtree_spent),
        "nestguard.cost_exact": run.subtree_exact,
    }
    if verdict := run.verdict:
        values |= {"nestguard.outcome": verdict.outcome.value, "nestguard.exit_code": verdict.code}
        if not verdict.ok:
            values["error.type"] = verdict.cause.value
    if run.kind is Kind.CLAUDE:
        values |= {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.provider.name": "anthropic",
            "gen_ai.agent.name": run.label,
        }
    if run.session_id:
        values["gen_ai.conversation.id"] = run.session_id
    if usage:
        used = Usage(*map(sum, zip(*usage.values(), strict=True)))
        cached = used.cache_read_tokens + used.cache_write_tokens
        values |= {
            "gen_ai.request.model": max(usage, key=lambda model: usage[model].cost),
            # Unlike Anthropic's API, the conventions count cached tokens as input.
            "gen_ai.usage.input_tokens": used.input_tokens + cached,
            "gen_ai.usage.output_tokens": used.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": used.cache_read_tokens,
            "gen_ai.usage.cache_creation.input_tokens": used.cache_write_tokens,
        }
    return values


def send(spans: Sequence[ReadableSpan]) -> bool:
    """The exporter reads the endpoint, headers and certificates from the standard variables."""
    exporter: SpanExporter = OTLPSpanExporter(timeout=REQUEST_SECONDS)
    try:
        batches = (spans[at : at + BATCH_SPANS] for at in range(0, len(spans), BATCH_SPANS))
        return all(exporter.export(batch) is SpanExportResult.SUCCESS for batch in batches)
    finally:
        exporter.shutdown()
