"""Finishes the deliveries that writers left, in every database."""

from __future__ import annotations

from ..stores.database import aliases, open_database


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
