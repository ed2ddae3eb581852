"""Starts a block of cached queries. Django is patched at the first, if any model has them."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from django.core.signals import setting_changed
from django.http import HttpRequest

from ..backends import memory
from ..compat import copies, querysets
from ..compat.selects import intercept_selects
from ..context import Scope, current_scope, query_block
from ..contracts import registry
from ..freshness.planned import add_watch_source
from . import evaluation, guarding
from .blocks import Block, hold
from .watching import declared_watches

_watches_with_triggers = partial(declared_watches, outside_writers=True)
_installing, _is_installed = threading.Lock(), False


def ready() -> None:
    add_watch_source(declared_watches)
    add_watch_source(_watches_with_triggers, outside_writers=True)


def block_for(request: HttpRequest, scope: Scope) -> Block | None:
    if request.method in ("GET", "HEAD") and _install_if_declared():
        return Block(scope, request)
    return None


@contextmanager
def new_block() -> Iterator[None]:
    outer_scope = current_scope.get()
    scope = outer_scope or Scope()
    parent = scope.parent
    while parent:
        scope.has_locked, parent = scope.has_locked or parent.has_locked, parent.parent
    block = Block(scope) if _install_if_declared() else None
    scope_token, block_token = current_scope.set(scope), query_block.set(block)
    try:
        yield
    finally:
        if block:
            block.close()
        query_block.reset(block_token)
        current_scope.reset(scope_token)


def _install_if_declared() -> bool:
    global _is_installed
    is_declared = bool(registry.query_contracts())
    if is_declared and not _is_installed:
        with _installing:
            if not _is_installed:
                _install()
            _is_installed = True
    return is_declared


def _install() -> None:
    intercept_selects()
    querysets.intercept_evaluation(query_block, evaluation.evaluate)
    querysets.intercept_get(query_block, evaluation.get_one)
    querysets.intercept_foreign_keys(query_block, evaluation.get_one)
    querysets.follow_atomic_blocks(query_block)
    querysets.hold_while_preparing_writes(hold)
    copies.excuses.append(guarding.is_overwritten_by_own_block)
    memory.on_clear.append(evaluation.forget)  # What is remembered includes parameters.
    setting_changed.connect(_follow_settings)


def _follow_settings(*, setting: str, **kwargs: Any) -> None:
    if setting in ("USE_TZ", "TIME_ZONE"):
        evaluation.forget()
