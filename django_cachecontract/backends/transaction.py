"""What is known of one transaction: who opened it, its snapshot, and its uncommitted changes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from msgspec.structs import replace

from ..planning.changes import Change
from ..planning.watches import Watches


class Stamp(NamedTuple):
    """A moment in the order of invalidations. What is loaded after it includes all before it."""

    sequence: int
    position: bytes | None


@dataclass
class Beginning:
    """The moment just before a transaction's first statement, which may fix its snapshot."""

    time: float
    sequence: int
    stamp: Stamp | None


class Sight(Enum):
    """How recent the commits are that the connection's next statement will see."""

    LATEST = "every commit so far"
    FIRST = "every commit so far, and then no later ones"
    OLD = "commits from before the transaction's first statement"


class Control(Enum):
    """Who says where the transaction ends."""

    DJANGO = "Django: there is a transaction while its autocommit is off"
    SQL = "the application, which sent BEGIN as SQL"
    OURS = "we do, to commit one statement together with its outbox row"


class Pending(NamedTuple):
    """A change that hasn't been delivered."""

    #: Its outbox row. None if it has none yet, and 0 if a rollback may have removed it.
    outbox_id: int | None
    change: Change
    dependency_keys: set[bytes]
    #: What the keys were worked out for.
    watches: Watches

    @classmethod
    def of(cls, outbox_id: int | None, change: Change, watches: Watches) -> Pending:
        return cls(outbox_id, change, change.affected_keys(watches), watches)

    def under(self, watches: Watches) -> Pending:
        return self if watches is self.watches else self.of(self.outbox_id, self.change, watches)

    def in_doubt(self) -> Pending:
        return self._replace(outbox_id=self.outbox_id and 0)


class PendingChanges:
    """A transaction's changes in order, with the indexes that reads and later writes need."""

    __slots__ = ("dependency_keys", "items", "rows_listed", "widened")

    def __init__(self, items: list[Pending] | None = None) -> None:
        self.items: list[Pending] = []
        self.dependency_keys: set[bytes] = set()
        self.rows_listed: dict[str, int] = {}
        #: The changes that stand for a whole table, or for one whole tenant.
        self.widened: set[Change] = set()
        for item in items or ():
            self.add(item)

    def add(self, item: Pending) -> None:
        self.dependency_keys |= item.dependency_keys
        self.items.append(item)
        change = item.change
        self.rows_listed[change.table] = self.rows_listed.get(change.table, 0) + len(change.rows)
        if item.outbox_id == 0 or change.names:
            return
        if not change.columns:
            self.widened.add(change)
        elif change.verb == "BULK":
            self.widened.update(replace(change, rows=(row,)) for row in change.rows)

    def news_in(self, change: Change) -> Change | None:
        """The part of a change that no earlier one stands for."""
        if change.verb != "BULK" or not change.columns:
            return None if not change.columns and change in self.widened else change
        rows = [row for row in change.rows if replace(change, rows=(row,)) not in self.widened]
        return replace(change, rows=tuple(rows)) if rows else None


#: Shared by the transactions that have none, so nothing is ever added to it.
NO_CHANGES = PendingChanges()


class Transaction:
    """Only ``ConnectionState`` changes this. In autocommit, each write gets one of its own."""

    # These defaults keep it cheap to make.
    control = Control.DJANGO
    changes = NO_CHANGES
    began: Beginning | None = None
    isolation: str | None = None
    #: Outbox rows that were written, but that a rollback may have removed.
    doubted: frozenset[int] = frozenset()
    #: Each savepoint's name, and how many changes came before it.
    savepoints: tuple[tuple[str, int], ...] = ()
    #: Told when a rollback undoes changes that were passed on early. See ``settle()``.
    on_undo: Callable[[], None] | None = None
