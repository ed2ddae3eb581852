"""The history of what operators did, from the admin and from commands."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from django import db

from ..contracts.contract import Contract
from ..models import Switch
from ..models.actions import Action
from ..monitoring import periods, storage
from .databases import OperationFailed

logger = logging.getLogger("django_cachecontract")

KEPT = 1_000
_PATIENCE = 1.0


@contextmanager
def recorded(text: str, contract: Contract | None, who: str) -> Iterator[None]:
    """Add what the block does to the history. ``text`` must hold no key and no row's name."""
    try:
        yield
    except OperationFailed:  # Part of it may have happened.
        _record(f"{text} (not finished)", contract, who)
        raise
    _record(text, contract, who)


def _record(text: str, contract: Contract | None, who: str) -> None:
    rows, label = storage.rows(Action), contract.label if contract else Switch.ALL
    try:
        with storage.writing(_PATIENCE):
            added = rows.create(time=periods.now(), who=who[:200], contract=label, text=text)
            rows.filter(pk__lte=added.pk - KEPT).delete()
    except db.Error as error:  # The action itself stands, and the operator must learn its result.
        logger.warning("The history lacks this action by %s (%s): %s", who, error, text)


def latest(contract: Contract | None, limit: int) -> list[Action]:
    """Newest first. A contract's include what was done to every contract."""
    rows = storage.rows(Action).order_by("-pk")
    if contract:
        rows = rows.filter(contract__in=[contract.label, Switch.ALL])
    with storage.bookkeeping():
        return list(rows[:limit])
