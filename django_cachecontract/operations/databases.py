"""The databases that an operation applies to."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from ..backends.connection_state import ConnectionState
from ..freshness.database import Database, aliases, open_database

Result = TypeVar("Result")


class OperationFailed(RuntimeError):
    """An operation couldn't be finished. Running it again is safe."""


def on_each(act: Callable[[Database, ConnectionState], Result]) -> dict[str, Result]:
    """Act once on each database that caches. One that fails doesn't cost the others their turn."""
    results: dict[str, Result] = {}
    errors: dict[str, Exception] = {}
    seen: set[str | None] = {None}  # A replica, or a database that isn't migrated, has no identity.
    for alias in aliases():
        try:
            database, state = open_database(alias)
            database.refresh(state, 0)
            if database.has_chores:
                database.do_chores(state)
            if database.identity not in seen:
                results[alias] = act(database, state)
                seen.add(database.identity)
        except Exception as error:
            errors[alias] = error
    if errors:
        failed = "; ".join(f"{alias!r}: {error}" for alias, error in errors.items())
        done = f" It succeeded on {', '.join(map(repr, results))}." if results else ""
        raise OperationFailed(f"Failed on the database {failed}{done}") from errors.popitem()[1]
    if not results:
        raise OperationFailed("No writable database has an outbox. Run `manage.py migrate`.")
    return results
