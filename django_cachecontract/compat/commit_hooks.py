"""Django's private list of ``on_commit`` hooks, which it keeps right through savepoints."""

from __future__ import annotations

from itertools import takewhile
from typing import Any, TypeVar

from .connections import Connection

Hook = TypeVar("Hook")


class _SavepointsUpTo(int):
    """The savepoints that were made before a hook, by the number that ends their names.

    Django's own hooks list only those of ``atomic()``, and so outlive ``savepoint_rollback()``.
    """

    def __contains__(self, name: str) -> bool:
        number = name.rpartition("_x")[2]
        return number.isdigit() and int(number) <= self


def atomic_depth(connection: Connection) -> int:
    return len(connection.atomic_blocks)


def commits_with_its_block(connection: Connection) -> bool:
    """Whether the open transaction is an ``atomic()`` that commits when its block ends."""
    return connection.in_atomic_block and connection.commit_on_exit


def first_hooks(connection: Connection, kind: type[Hook]) -> list[Hook]:
    """Those that ``first_hook`` made, and that no rollback has dropped."""
    listed: list[Any] = connection.run_on_commit
    return [*takewhile(lambda hook: type(hook) is kind, (entry[1] for entry in listed))]


def first_hook(connection: Connection, kind: type[Hook]) -> Hook:
    """A hook that is dropped if the transaction rolls back to a savepoint that exists now.

    It runs before the application's hooks, because Django skips the rest when one raises.
    """
    listed: list[Any] = connection.run_on_commit
    savepoints = _SavepointsUpTo(connection.savepoint_state)
    if not (listed and type(listed[0][1]) is kind and listed[0][0] == savepoints):
        listed.insert(0, (savepoints, kind(), False))
    hook: Hook = listed[0][1]
    return hook
