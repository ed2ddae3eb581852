"""Loads keys that nobody has asked for: for write-through, refresh-ahead and warm-up."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextvars import copy_context
from typing import NamedTuple

from django import db

from .. import tallies
from ..compat.interrupts import is_interruption
from ..context import detached
from ..contracts.contract import Contract
from ..planning.plans import Key
from .reader import reader_for
from .source import computing

logger = logging.getLogger("django_cachecontract")


class Reloaded(NamedTuple):
    #: How many keys were read from the database and stored.
    loaded: int
    errors: list[Exception]


def reload(contract: Contract, tenant: object, keys: Sequence[Key], within: float = 0) -> Reloaded:
    """Load the keys that the cache lacks, or that expire ``within`` seconds.

    One key's failure doesn't cost the others their turn. The database's failure is raised.
    """
    try:
        # In a copy of the context, so that not even an interrupt can leave this tenant active.
        return Reloaded(copy_context().run(_refresh, contract, tenant, keys, within), [])
    except Exception as error:
        if isinstance(error, db.OperationalError | db.InterfaceError) or is_interruption(error):
            raise
        if len(keys) == 1:
            return Reloaded(0, [error])
    tries = [reload(contract, tenant, [key], within) for key in keys]
    return Reloaded(sum(t.loaded for t in tries), [error for t in tries for error in t.errors])


def _refresh(contract: Contract, tenant: object, keys: Sequence[Key], within: float) -> int:
    computing.set(None)
    with detached(tenant):
        return reader_for(contract).refresh(keys, within)


def report(contract: Contract, errors: Sequence[Exception]) -> None:
    if errors:
        tallies.of(contract.label).events["refresh_failed"] += len(errors)
        # Their messages may hold keys.
        kinds = ", ".join(sorted({type(error).__name__ for error in errors}))
        logger.warning("%s: %d key(s) weren't loaded: %s.", contract.label, len(errors), kinds)
