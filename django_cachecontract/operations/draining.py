"""Finishes the deliveries that writers left, in every database."""

from __future__ import annotations

from ..freshness.database import aliases, open_database


def drain(time_limit: float = float("inf")) -> int:
    """Drain each database's outbox. One that fails doesn't keep the others from their turn."""
    delivered, errors = 0, []
    for alias in aliases():
        try:
            database, state = open_database(alias)
            if not state.is_open:
                delivered += database.drain(state, time_limit)
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return delivered
