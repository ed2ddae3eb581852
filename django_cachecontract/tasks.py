from celery import shared_task

from .operations import draining


@shared_task(ignore_result=True)
def drain_outbox(time_limit: float = 30) -> int:
    """Deliver what writers left, publish the watermark, and prune. Run it every second."""
    return draining.drain(time_limit)
