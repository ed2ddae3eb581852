"""An OpenTelemetry span for each read. No tenant or key becomes an attribute."""

from __future__ import annotations

from time import time_ns

from opentelemetry import trace

from ..reads.events import Read

_tracer = trace.get_tracer("django_cachecontract")


def record(read: Read) -> None:
    ended, contract = time_ns(), read.contract
    span = _tracer.start_span(
        f"cachecontract {contract.label}",
        start_time=ended - int(read.seconds * 1e9),
        attributes={
            "cachecontract.contract": contract.label,
            "cachecontract.owner": contract.owner,
            "cachecontract.age": max(0.0, read.age),
            "cachecontract.reasons": read.reasons,
            **{f"cachecontract.{outcome}": keys for outcome, keys in read.outcomes.items()},
        },
    )
    span.end(ended)
