"""Loads keys that nobody has asked for, for warm-up and refresh-ahead."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from math import inf

from django import db

from .. import tallies
from ..context import detached
from ..contracts.contract import Contract
from ..planning.plans import Key
from ..reads.reader import reader_for

logger = logging.getLogger("django_cachecontract")

#: As ``within``: this process's own copy is no reason to leave Redis without one.
EVEN_IF_IN_MEMORY = inf


def reload(
    contract: Contract, tenant: object, keys: Sequence[Key], within: float
) -> dict[Key, Exception]:
    """Load those that are missing or expire ``within`` seconds. Returns the keys that failed.

    One key's failure doesn't cost the others their turn. The database's failure is raised.
    """
    try:
        with detached(tenant):
            reader_for(contract).refresh(keys, within)
    except (db.OperationalError, db.InterfaceError):
        raise
    except Exception as error:
        if len(keys) == 1:
            return {keys[0]: error}
        tries = (reload(contract, tenant, [key], within) for key in keys)
        return {key: error for failed in tries for key, error in failed.items()}
    return {}


def report(contract: Contract, errors: Sequence[Exception]) -> None:
    if errors:
        tallies.of(contract.label).events["refresh_failed"] += len(errors)
        # Their messages may hold keys.
        kinds = ", ".join(sorted({type(error).__name__ for error in errors}))
        logger.warning("%s: %d key(s) weren't loaded: %s.", contract.label, len(errors), kinds)
