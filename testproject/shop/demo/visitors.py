"""Keeps visitors coming while the demo serves, so that the dashboard has something to show."""

import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from django.db import connections

from django_cachecontract import tasks
from django_cachecontract.operations import audit
from testproject.shop.demo.traffic import Traffic
from testproject.shop.models import Shop

logger = logging.getLogger(__name__)

PAGES_A_SECOND = 8
#: The number of visitors rises and falls over this many seconds.
TIDE = 300
AUDIT_INTERVAL = 60


@contextmanager
def visitors() -> Iterator[None]:
    stop = threading.Event()
    thread = threading.Thread(target=_keep_visiting, args=[stop], daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _keep_visiting(stop: threading.Event) -> None:
    traffic, next_audit = None, 0.0
    while not stop.wait(1):
        now = time.monotonic()
        try:
            traffic = traffic or Traffic(list(Shop.objects.all()), seed=None)
            _visit(traffic, crowd=1 + 0.6 * math.sin(now / TIDE * math.tau))
            tasks.publish_events()  # This and the audit are what Celery beat would do.
            if now >= next_audit:
                next_audit = now + AUDIT_INTERVAL
                audit.run()
        except Exception as error:
            # Most likely somebody removed a product in the admin, so look at the shops afresh.
            logger.warning("The demo's visitors are pausing: %s", error)
            traffic = None
            stop.wait(10)
    connections.close_all()


def _visit(traffic: Traffic, crowd: float) -> None:
    for url in traffic.choose_pages(round(PAGES_A_SECOND * crowd)):
        traffic.view(url)
    if traffic.rng.random() < 0.3 * crowd:
        traffic.write()
    if traffic.rng.random() < 0.01:
        traffic.take_delivery()
