"""Connects the app to Django's and Celery's signals."""

from __future__ import annotations

from typing import Any

from celery import signals as celery_signals
from django.apps import AppConfig
from django.db import connections
from django.db.models.signals import post_migrate

from . import clock, lifecycle
from .capture import delivery, hooks
from .compat.backends import receive_new_connections_first
from .freshness import sandbox
from .freshness.database import open_database
from .reads.write_through import refill


def connect(app: AppConfig) -> None:
    sandbox.install()
    receive_new_connections_first(hooks.install)
    for connection in connections.all(initialized_only=True):
        if connection.connection is not None:
            hooks.install(connection)
    post_migrate.connect(list_watches, sender=app)
    delivery.listeners[:] = [refill]
    celery_signals.task_prerun.connect(lifecycle.start_task)
    celery_signals.task_postrun.connect(lifecycle.finish_task)
    lifecycle.follow_django_tasks()


def list_watches(using: str, **kwargs: Any) -> None:
    """List this release's watches, so that it caches from its first request."""
    database, state = open_database(using)
    if state.is_open or not state.supported:
        return
    database.forget_schema()
    database.list_watches(state)
    if database.catalog.needs_listing and (delay := database.catalog.listing_delay()):
        clock.sleep(delay)
    database.refresh(state, 0)
