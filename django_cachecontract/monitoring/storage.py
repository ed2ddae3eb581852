"""Access to the monitoring tables that stays out of the application's way."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from django.db import OperationalError, connections, router
from django.db.models import F, Model, QuerySet
from django.db.transaction import atomic, non_atomic_requests

from .. import clock
from ..backends.connection_state import ConnectionState
from ..contracts import registry
from ..models.audits import Audit
from ..models.statistics import Monitor

Row = TypeVar("Row", bound=Model)
View = TypeVar("View", bound=Callable[..., Any])


class Busy(OperationalError):
    """Another process holds the monitor's lock."""


def alias() -> str:
    return router.db_for_write(Monitor)


def rows(model: type[Row]) -> QuerySet[Row]:
    return QuerySet(model, using=alias())


def connection_state() -> ConnectionState:
    return ConnectionState.of(connections[alias()])


@contextmanager
def bookkeeping() -> Iterator[ConnectionState]:
    """Keeps statements out of the query log and of ``assertNumQueries``."""
    state = connection_state()
    with state.untracked():
        yield state


def latest_audits() -> dict[str, Audit]:
    """By label."""
    with bookkeeping():
        audits = rows(Audit).order_by("contract")
        return {audit.contract: audit for audit in audits if audit.contract in registry.contracts()}


def in_transaction() -> bool:
    return any(ConnectionState.of(each).is_open for each in connections.all(initialized_only=True))


@contextmanager
def writing(patience: float) -> Iterator[None]:
    """SQLite has one writer at a time. Wait for its lock for only this many seconds."""
    with bookkeeping() as state:
        if state.connection.vendor != "sqlite":
            yield
            return
        [(usual,)] = state.query("PRAGMA busy_timeout")
        state.execute(f"PRAGMA busy_timeout = {int(patience * 1000)}")
        try:
            yield
        finally:
            state.execute(f"PRAGMA busy_timeout = {int(usual)}")


@contextmanager
def locked(patience: float) -> Iterator[Monitor]:
    """A transaction that holds the monitor's row. Raises a database error if that takes longer."""
    monitors, deadline = rows(Monitor), clock.now() + patience
    with writing(patience):
        if not monitors.exists():
            monitors.bulk_create([Monitor()], ignore_conflicts=True)
        with atomic(using=monitors.db):
            if connections[monitors.db].vendor == "sqlite":
                monitors.update(id=F("id"))
            while not (monitor := monitors.select_for_update(skip_locked=True).first()):
                if clock.now() > deadline:
                    raise Busy("Another process is updating the cache statistics.")
                clock.sleep(0.02)
            yield monitor


def non_atomic(view: View) -> View:
    """Exempt a view from ``ATOMIC_REQUESTS``, since nothing is flushed inside a transaction."""
    for name in connections:
        view = non_atomic_requests(name)(view)
    return view
