"""Connects the app to Django's and Celery's signals."""

from __future__ import annotations

from typing import Any

from celery import signals as celery_signals
from django.apps import AppConfig
from django.db import connections
from django.db.backends.signals import connection_created
from django.db.models.signals import post_migrate

from . import clock, units
from .internals.connections import running_tests
from .reads.write_through import refill
from .signals import changes_committed
from .stores.catalog import LISTING_DELAY
from .stores.database import open_database
from .writes import hooks


def connect(app: AppConfig) -> None:
    connection_created.connect(hooks.install)
    for connection in connections.all(initialized_only=True):
        if connection.connection is not None:
            hooks.install(connection)
    post_migrate.connect(list_watches, sender=app)
    changes_committed.connect(refill)
    celery_signals.task_prerun.connect(units.start_task)
    celery_signals.task_postrun.connect(units.finish_task)


def list_watches(using: str, **kwargs: Any) -> None:
    """List this release's watches, so that it caches from its first request."""
    database, transaction = open_database(using)
    if transaction.is_open or not transaction.supported:
        return
    database.forget_schema()
    database.refresh(transaction)
    if database.catalog.needs_listing:
        database.catalog.list_own(transaction)
    if database.catalog.needs_listing and not running_tests():
        clock.sleep(LISTING_DELAY)
    database.refresh(transaction, 0)
