"""What operators and scheduled tasks ask for."""

from __future__ import annotations

from django.db import connections, router

from ..models import Outbox
from ..stores.database import open_database


def aliases() -> list[str]:
    """The databases that may have an outbox."""
    return [
        alias
        for alias in connections
        if router.allow_migrate_model(alias, Outbox)
        and not connections[alias].settings_dict["TEST"]["MIRROR"]
    ]


def drain(time_limit: float = float("inf")) -> int:
    """Drain each database's outbox. One that fails doesn't keep the others from their turn."""
    delivered, errors = 0, []
    for alias in aliases():
        try:
            database, transaction = open_database(alias)
            if not transaction.is_open:
                delivered += database.drain(transaction, time_limit)
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return delivered
