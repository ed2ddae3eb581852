"""What one connection is in the middle of: its snapshot, and its uncommitted changes."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from ..compat.connections import Connection, mute_query_log, restore_query_log
from ..planning.changes import Change
from ..planning.watches import Watches
from .databases import DIALECTS
from .databases.base import Dialect
from .databases.sqlite_lag import SQLiteLag

#: The names that open transactions have changed, by transaction. A hit that involves none of them
#: needn't look at its own connection, which async code couldn't do without a thread hop.
uncommitted: dict[int, set[bytes]] = {}
#: Vendors on which this process has seen a connection switch schema.
schema_switching: set[str] = set()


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


class Pending(NamedTuple):
    #: The outbox row. None if no known contract cares, so that there is none; 0 if in doubt.
    outbox_id: int | None
    change: Change
    dependency_keys: set[bytes]


class ConnectionState:
    """One for each connection, whether or not a transaction is open."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.supported = connection.vendor in DIALECTS
        self.dialect = DIALECTS.get(connection.vendor, Dialect())
        #: Above zero while our own statements run.
        self.internal = 0
        #: Opened by a raw BEGIN, which Django doesn't know about.
        self.by_hand = False
        self.custom_isolation = False
        #: Set by raw SQL. In these, a write and its outbox row can't be made one.
        self.session_states: set[str] = set()
        #: Stands for the search path and the role that were set. None where that is unknown.
        self.namespace: dict[str, str | None] = {}
        self.local_namespace = False
        #: Under a TestCase: its atomic block, and the caching state that ends with that block.
        self.sandbox: tuple[object, Any] | None = None
        self.began: Beginning | None = None
        self.pending: list[Pending] = []
        self.dependency_keys: set[bytes] = set()
        self.table_wide: set[Change] = set()
        self.rows_recorded: Counter[str] = Counter()
        self.savepoints: list[tuple[str, int]] = []
        self._disowned: set[int] = set()
        self._lag = SQLiteLag(connection) if connection.vendor == "sqlite" else None
        self._watches: Watches | None = None
        self._isolation: str | None = None
        self._log: Any = None
        weakref.finalize(self, uncommitted.pop, id(self), None)

    @classmethod
    def of(cls, connection: Connection) -> ConnectionState:
        try:
            return connection.cachecontract_transaction  # type: ignore[attr-defined,no-any-return]
        except AttributeError:
            connection.cachecontract_transaction = created = cls(connection)  # type: ignore[attr-defined]
            return created

    @property
    def is_open(self) -> bool:
        connection = self.connection
        if connection.connection is None:
            return not connection.settings_dict["AUTOCOMMIT"]
        return self.by_hand or not connection.autocommit

    @property
    def has_failed(self) -> bool:
        """Whether COMMIT would roll back."""
        return self.connection.connection is None or self.dialect.has_failed(self.connection)

    @property
    def is_behind(self) -> bool:
        """Whether the connection reads a state of unknown age, whatever ``sight()`` says."""
        return self._lag is not None and self._lag.is_behind(self.query)

    @property
    def outbox_ids(self) -> set[int]:
        """The outbox rows that may be visible to this connection alone."""
        return self._disowned.union(item.outbox_id for item in self.pending if item.outbox_id)

    @property
    def schema(self) -> str | None:
        """Equal for two connections only if table names mean the same on both."""
        if hasattr(self.connection, "schema_name"):  # django-tenants
            schema_switching.add(self.connection.vendor)
            return str(self.connection.schema_name)
        if self.local_namespace or None in self.namespace.values():
            return None
        return f"{self.namespace.get('path', '')}{self.namespace.get('role', '')}"

    def untracked(self) -> ConnectionState:
        """For a ``with`` block of bookkeeping, which isn't captured as a write or logged."""
        return self

    def __enter__(self) -> ConnectionState:
        if not self.internal:
            self._log = mute_query_log(self.connection)
        self.internal += 1
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.internal -= 1
        if not self.internal:
            restore_query_log(self.connection, self._log)

    def query(self, sql: str, params: Sequence[Any] | None = ()) -> list[Any]:
        with self, self.connection.cursor() as cursor:
            cursor.execute(sql, params)
            return list(cursor.fetchall()) if cursor.description else []

    def execute(self, sql: str, params: Sequence[Any] | None = ()) -> None:
        with self, self.connection.cursor() as cursor:
            cursor.execute(sql, params)

    def isolation(self) -> str:
        level = self._isolation or self.dialect.isolation(
            self.connection, self.query, customised=self.custom_isolation
        )
        if self.began:  # Until then it can still be changed.
            self._isolation = level
        return level

    def sight(self) -> Sight:
        if not self.is_open or self.isolation() == "read committed":
            return Sight.LATEST
        return Sight.OLD if self.began else Sight.FIRST

    def add(self, outbox_id: int | None, change: Change, watches: Watches) -> None:
        self.use_watches(watches)
        self._index(Pending(outbox_id, change, change.affected_keys(watches)))

    def use_watches(self, watches: Watches) -> None:
        """Name the pending changes afresh if there are watches that they weren't named for."""
        if watches is not self._watches:
            self._watches = watches
            self.replace([Pending(m, c, c.affected_keys(watches)) for m, c, _ in self.pending])

    def replace(self, pending: list[Pending]) -> None:
        self.pending, self.dependency_keys = [], set()
        self.table_wide.clear()
        self.rows_recorded.clear()
        for item in pending:
            self._index(item)
        if not self.dependency_keys:
            uncommitted.pop(id(self), None)

    def _index(self, item: Pending) -> None:
        self.pending.append(item)
        if item.change.columns:
            self.rows_recorded[item.change.table] += len(item.change.rows)
        else:
            self.table_wide.add(item.change)
        if item.dependency_keys:
            self.dependency_keys |= item.dependency_keys
            uncommitted[id(self)] = self.dependency_keys

    def disown(self) -> None:
        """Stop vouching for the outbox rows, which may not exist, but still deliver."""
        self._disowned = self.outbox_ids
        self.pending = [item._replace(outbox_id=item.outbox_id and 0) for item in self.pending]

    def end(self) -> None:
        if self.pending:
            self.replace([])
        self.savepoints.clear()
        self._disowned.clear()
        self.by_hand = self.local_namespace = False
        self.began = self._isolation = None
