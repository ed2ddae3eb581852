"""Celery tasks. ``docs/celery.md`` has their schedule. Each is safe to lose, and to repeat."""

from celery import shared_task

from .counters.folding import When
from .events import publishing
from .http import purging
from .monitoring import health
from .operations import audit as auditing
from .operations import draining, refreshing, warming


@shared_task(ignore_result=True)
def drain_outbox(time_limit: float = 30) -> int:
    """Deliver what writers left, publish the watermark, prune, and fold counters."""
    try:
        return draining.drain(time_limit)
    finally:
        # Briefly, so that the next drain isn't kept waiting. What is left stays due.
        draining.fold(When.WORKER, min(time_limit, 1))


@shared_task(ignore_result=True)
def publish_events(time_limit: float = publishing.TURN, subscriber: str | None = None) -> int:
    """Give each subscriber, or one, a turn of ``time_limit`` seconds. Returns how many events."""
    return publishing.publish(time_limit, subscriber)


@shared_task(ignore_result=True)
def purge_edge(time_limit: float = 10) -> int:
    """Purge the CDN's copies of pages whose data has changed. Returns how many tags."""
    return purging.run(time_limit)


@shared_task(ignore_result=True)
def refresh_ahead(time_limit: float = 10) -> int:
    """Reload hot entries that have changed or will soon expire. Returns how many."""
    return refreshing.refresh(time_limit)


@shared_task(ignore_result=True)
def check_health() -> bool:
    """Raise and clear alerts. Returns whether the cache is healthy."""
    return health.check().healthy


@shared_task(ignore_result=True)
def audit(contract: str | None = None, sample: int = auditing.SAMPLE) -> int:
    """Compare live entries with the database, and repair them. Returns how many were wrong."""
    return sum(result.wrong for result in auditing.run(contract, sample=sample).values())


@shared_task(ignore_result=True)
def warm(
    contract: str | None = None,
    tenant: object = None,
    rate: float = warming.RATE,
    limit: int | None = None,
) -> int:
    """Fill Redis for one contract or all. Returns how many keys."""
    chosen = warming.chosen(contract, tenant)
    return sum(warming.warm(each, tenant, rate=rate, limit=limit) for each in chosen)
