"""What happens around a unit of work, a request or a task, outside its transactions."""

from __future__ import annotations

import logging
from contextvars import Token
from importlib import import_module
from typing import Any

import django
from django.apps import apps
from django.db import connections

from . import clock
from .backends.connection_state import ConnectionState
from .compat.interrupts import is_interruption
from .context import Scope, current_scope, current_tenant, query_block
from .contracts import registry
from .freshness.database import Database, databases
from .signals import idle

logger = logging.getLogger("django_cachecontract")

IDLE_INTERVAL = 1.0
_last_idle = clock.NEVER


def needs_early_check() -> bool:
    """Whether reads have been unable to catch up from inside the views' transactions."""
    return any(map(_needs_early_check, list(databases.values())))


def _needs_early_check(database: Database) -> bool:
    follower = database.follower
    return follower.has_been_blocked and not (
        follower.stamp.position and follower.is_within(_tightest_bound() / 2)
    )


def _tightest_bound() -> float:
    return min((contract.max_stale for contract in registry.contracts().values()), default=1)


def check_early(scope: Scope) -> None:
    for database in filter(_needs_early_check, list(databases.values())):
        state = ConnectionState.of(connections[database.alias])
        if not state.is_open:
            database.prove(state, scope.sequence, _tightest_bound())


def has_chores() -> bool:
    if not databases:
        return False
    return clock.now() - _last_idle > IDLE_INTERVAL or any(
        database.has_chores for database in list(databases.values())
    )


def do_chores() -> None:
    global _last_idle
    try:
        for database in list(databases.values()):
            if database.has_chores:
                database.do_chores(ConnectionState.of(connections[database.alias]))
    except Exception as error:  # The unit's own work is done, and must not fail for this.
        if is_interruption(error):
            raise
        logger.exception("Upkeep failed.")
    if clock.now() - _last_idle > IDLE_INTERVAL:
        _last_idle = clock.now()
        idle.send_robust(None)


_task_tokens: dict[str, list[list[Token[Any]]]] = {}


def start_task(task_id: str, **kwargs: object) -> None:
    # An eager task runs inside its caller, whose writes it must see. Like any other, it gets no
    # tenant and no cached queries, so that it behaves in tests as it will on a worker.
    scope = Scope(current_scope.get())
    tokens: list[Token[Any]] = [
        current_scope.set(scope),
        current_tenant.set(None),
        query_block.set(None),
    ]
    _task_tokens.setdefault(task_id, []).append(tokens)
    if needs_early_check():
        check_early(scope)


def finish_task(task_id: str, **kwargs: object) -> None:
    if stack := _task_tokens.get(task_id):
        tokens = stack.pop()
        if not stack:
            del _task_tokens[task_id]
        for token in tokens:
            token.var.reset(token)
    if has_chores():
        do_chores()


def follow_django_tasks() -> None:
    """Give each task of ``django.tasks``, or of its backport, a scope as Celery's have."""
    packages = ["django.tasks"] if django.VERSION >= (6, 0) else []
    packages += ["django_tasks"] if apps.is_installed("django_tasks") else []
    for package in packages:
        signals = import_module(f"{package}.signals")
        signals.task_started.connect(_start_django_task)
        signals.task_finished.connect(_finish_django_task)


def _start_django_task(task_result: Any, **kwargs: object) -> None:
    start_task(task_result.id)


def _finish_django_task(task_result: Any, **kwargs: object) -> None:
    finish_task(task_result.id)
