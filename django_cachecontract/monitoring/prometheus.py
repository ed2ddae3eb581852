"""Prometheus metrics. They come from the stored statistics, so any worker gives the same totals."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from django import db
from django.contrib.auth.decorators import login_not_required
from django.http import HttpRequest, HttpResponse
from django.views.decorators.cache import never_cache
from prometheus_client.exposition import choose_encoder
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector, CollectorRegistry

from ..tallies import OUTCOMES
from . import health, history, queues, storage
from .figures import DEFENCES, PROJECT, Figures
from .periods import ALL_TIME, QUARTER

#: A metric's name and help, with the count that it shows and that count's unit.
_CONTRACT_COUNTERS = (
    ("loads", "Queries made to fill the cache.", "loads", 1),
    ("load_seconds", "Time spent in those queries.", "load_micros", 1e-6),
    ("load_errors", "Loads that raised.", "load_errors", 1),
    ("store_failures", "Values that Redis didn't take.", "store_failed", 1),
    ("shadow_hits", "Reads that would have hit, in shadow mode.", "shadow_hits", 1),
    ("shadow_mismatches", "Of those, the ones that differed.", "shadow_mismatches", 1),
)
_PROJECT_COUNTERS = (
    ("redis_errors", "Calls to Redis that failed.", "redis_error"),
    ("breaker_openings", "Times that a process's breaker opened.", "breaker_opened"),
    ("delivery_failures", "Commits that were left for the drain to deliver.", "delivery_failed"),
)
_CONTRACT_GAUGES = (
    ("max_stale_seconds", "The contract's bound.", "max_stale"),
    ("worst_stale_seconds", "The oldest stale value served in 15 minutes.", "worst_stale"),
    ("hit_rate_target", "The contract's target.", "hit_rate_target"),
    ("audit_wrong_entries", "Wrong entries in the latest audit.", "wrong"),
)


class CacheContractCollector(Collector):
    def describe(self) -> list[Metric]:
        return []  # Otherwise registering would collect, and query the database at import time.

    def collect(self) -> Iterator[Metric]:
        report = health.report(QUARTER)
        yield from _gauges(report)
        # With the database down, leave the counters out: a zero would look like a restart.
        with suppress(db.Error):
            yield from _counters(report, history.by_contract(ALL_TIME))


@storage.non_atomic
@login_not_required
@never_cache
def metrics(request: HttpRequest) -> HttpResponse:
    """A view for Prometheus to scrape. It asks for no login, so mount it where only that can."""
    registry = CollectorRegistry()
    registry.register(CacheContractCollector())
    encode, content_type = choose_encoder(request.headers.get("Accept", ""))
    return HttpResponse(encode(registry), content_type=content_type)


def _counters(report: health.Report, totals: dict[str, Figures]) -> Iterator[Metric]:
    names = ["contract", "owner"]
    contracts = [([c.label, c.owner], totals.get(c.label, Figures())) for c in report.contracts]
    reads = CounterMetricFamily("cachecontract_reads", "Keys read.", labels=[*names, "outcome"])
    reasons = CounterMetricFamily(
        "cachecontract_non_hits", "Why reads didn't hit.", labels=[*names, "outcome", "reason"]
    )
    writes = CounterMetricFamily(
        "cachecontract_invalidations", "Writes to the contract's tables.", labels=names
    )
    events = CounterMetricFamily(
        "cachecontract_events", "What the defences did.", labels=[*names, "event"]
    )
    for labels, figures in contracts:
        for event in DEFENCES.keys() & figures.counts.keys():
            events.add_metric([*labels, event], figures[event])
        writes.add_metric(labels, sum(figures.under("write:").values()))
        for outcome in OUTCOMES:
            reads.add_metric([*labels, outcome], figures[outcome])
            for reason, count in figures.under(f"{outcome}:").items():
                reasons.add_metric([*labels, outcome, reason], count)
    yield from (reads, reasons, writes, events)
    for name, text, counted, unit in _CONTRACT_COUNTERS:
        family = CounterMetricFamily(f"cachecontract_{name}", text, labels=names)
        for labels, figures in contracts:
            family.add_metric(labels, figures[counted] * unit)
        yield family
    for name, text, counted in _PROJECT_COUNTERS:
        value = totals.get(PROJECT, Figures())[counted]
        yield CounterMetricFamily(f"cachecontract_{name}", text, value)


def _gauges(report: health.Report) -> Iterator[Metric]:
    yield _gauge("healthy", "1 unless an alert needs somebody.", [], {(): report.healthy})
    raised = Counter((a.kind, a.level, a.subject, a.owner) for a in report.alerts)
    yield _gauge("alert", "1 for each alert.", ["kind", "level", "subject", "owner"], raised)
    for name, text, attribute in _CONTRACT_GAUGES:
        values = {(c.label, c.owner): getattr(c, attribute) for c in report.contracts}
        yield _gauge(name, text, ["contract", "owner"], values)
    for name, text, attribute in (
        ("outbox_backlog", "Changes that no drain has dealt with.", "backlog"),
        ("watermark_age_seconds", "Time since the latest finished drain began.", "watermark_age"),
    ):
        by_alias = {(d.alias,): getattr(d, attribute) for d in report.databases if d.caches}
        yield _gauge(name, text, ["database"], by_alias)
    yield from (_gauge(*each) for each in queues.gauges(report.counters, report.subscribers))
    if report.redis:
        yield _gauge("redis_up", "1 if Redis answered.", [], {(): not report.redis.error})


def _gauge(
    name: str, text: str, names: list[str], values: Mapping[Any, float | None]
) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"cachecontract_{name}", text, labels=names)
    for labels, value in values.items():
        if value is not None:
            family.add_metric(labels, float(value))
    return family
