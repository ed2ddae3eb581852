"""What one connection is in the middle of. This is the only owner of that state.

The transaction moves between the values of ``Control`` like this::

    DJANGO --follow_driver()--> SQL     a raw BEGIN or XA START
    DJANGO --begin_own()------> OURS    a write in autocommit that needs several statements
    any    --committed()------> DJANGO  its changes move to ``undelivered``
    any    --rolled_back()----> DJANGO  its changes are dropped

A signal handler can raise between any two lines. So a transaction is replaced in one assignment,
and each step may be repeated.
"""

from __future__ import annotations

import weakref
from _thread import RLock
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from ..compat.connections import Connection, filter_query_log, is_held
from ..planning.changes import Change
from ..planning.watches import Watches
from .databases import DIALECTS
from .databases.base import Dialect
from .databases.sqlite_lag import SQLiteLag
from .search_path import SearchPath
from .transaction import NO_CHANGES, Beginning, Control, Pending, PendingChanges, Sight, Transaction

#: The dependency keys that open transactions have changed, by connection. A hit that involves none
#: of them needn't look at its own connection, which async code couldn't do without a thread hop.
uncommitted: dict[int, set[bytes]] = {}


class ConnectionState:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.supported = connection.vendor in DIALECTS
        self.dialect = DIALECTS.get(connection.vendor, Dialect())
        self.search_path = SearchPath.of(connection)
        #: Changes that have committed, and still need delivering or an outbox row.
        self.undelivered: list[Pending] = []
        self._transaction = Transaction()
        #: What raw SQL has done to the session, by the dialect's names for it.
        self._session_states: frozenset[str] = frozenset()
        self._has_custom_isolation = False
        self._lag = SQLiteLag(connection) if connection.vendor == "sqlite" else None
        # A lock serves as a counter that no signal handler can leave raised: its __exit__ is C.
        self._untracked = RLock()
        #: Says whether this is inside ``untracked()``.
        self.is_untracked = is_held(self._untracked)
        filter_query_log(connection, self.is_untracked)
        weakref.finalize(self, uncommitted.pop, id(self), None)

    @classmethod
    def of(cls, connection: Connection) -> ConnectionState:
        try:
            return connection.cachecontract_state  # type: ignore[attr-defined,no-any-return]
        except AttributeError:
            connection.cachecontract_state = created = cls(connection)  # type: ignore[attr-defined]
            return created

    # Our own statements.

    def untracked(self) -> AbstractContextManager[object]:
        """For a ``with`` block of bookkeeping, which isn't captured as a write or logged."""
        return self._untracked

    def query(self, sql: str, params: Sequence[Any] | None = ()) -> list[Any]:
        with self._untracked, self.connection.cursor() as cursor:
            cursor.execute(sql, params)
            # psycopg takes a while to describe a result.
            has_rows = sql.startswith("SELECT") or cursor.description
            return list(cursor.fetchall()) if has_rows else []

    def execute(self, sql: str, params: Sequence[Any] | None = ()) -> None:
        with self._untracked, self.connection.cursor() as cursor:
            cursor.execute(sql, params)

    # What others may ask.

    @property
    def is_open(self) -> bool:
        """Whether the next write will wait for a later statement to commit or release it."""
        connection = self.connection
        if connection.connection is None:
            return not connection.settings_dict["AUTOCOMMIT"]
        return not connection.autocommit or self.by_hand

    @property
    def by_hand(self) -> bool:
        """Whether it is open in a way that Django doesn't know about."""
        return self._transaction.control is not Control.DJANGO or bool(self._session_states)

    @property
    def control(self) -> Control:
        return self._transaction.control

    @property
    def has_locked_tables(self) -> bool:
        """Under MySQL's LOCK TABLES, where no other table can be used, not even the outbox."""
        return "LOCK TABLES" in self._session_states

    @property
    def has_failed(self) -> bool:
        """Whether COMMIT would roll back."""
        return self.connection.connection is None or self.dialect.has_failed(self.connection)

    @property
    def is_behind(self) -> bool:
        """Whether the connection reads a state of unknown age, whatever ``sight()`` says."""
        return self._lag is not None and self._lag.is_behind(self.query)

    @property
    def schema(self) -> str | None:
        """Equal for two connections only if table names mean the same on both."""
        return self.search_path.current()

    @property
    def began(self) -> Beginning | None:
        return self._transaction.began

    @property
    def changes(self) -> PendingChanges:
        return self._transaction.changes

    @property
    def pending(self) -> list[Pending]:
        return self._transaction.changes.items

    @property
    def dependency_keys(self) -> set[bytes]:
        """Those that the transaction has changed."""
        return self._transaction.changes.dependency_keys

    @property
    def outbox_ids(self) -> frozenset[int]:
        """The outbox rows that may be visible to this connection alone."""
        return self._transaction.doubted.union(i.outbox_id for i in self.pending if i.outbox_id)

    def isolation(self) -> str:
        transaction = self._transaction
        level = transaction.isolation or self.dialect.isolation(
            self.connection, self.query, customised=self._has_custom_isolation
        )
        if transaction.began:  # Until then it can still be changed.
            transaction.isolation = level
        return level

    def sight(self) -> Sight:
        if not self.is_open or self.isolation() == "read committed":
            return Sight.LATEST
        return Sight.OLD if self.began else Sight.FIRST

    # The session.

    def reconnected(self) -> None:
        self.rolled_back()
        self.search_path.reconnected()
        self._session_states, self._has_custom_isolation = frozenset(), False

    def isolation_was_set(self) -> None:
        self._has_custom_isolation = True

    def session_changed(self, name: str, *, entered: bool) -> bool:
        """Returns whether that is news."""
        states = self._session_states
        self._session_states = states | {name} if entered else states - {name}
        return self._session_states != states

    # How a transaction starts and ends.

    def started(self, beginning: Beginning) -> None:
        self._transaction.began = beginning

    def follow_driver(self, *, default: bool) -> None:
        """After raw SQL that may have begun or ended a transaction. Not every driver can tell."""
        is_open = self.connection.connection and self.dialect.in_transaction(self.connection)
        is_open = default if is_open is None else is_open
        self._transaction.control = Control.SQL if is_open else Control.DJANGO

    def begin_own(self, *, send: bool = True) -> None:
        """Open a transaction unless there is one. Without ``send``, the next statement does."""
        if not self.is_open:
            self._transaction.control = Control.OURS  # First, so that an interruption undoes it.
            if send:
                self.execute(self.dialect.begin)

    def commit_own(self, *, send: bool = True) -> None:
        if self._transaction.control is Control.OURS:
            if send:
                self.execute("COMMIT")
            self._transaction.control = Control.DJANGO

    def abandon_own(self) -> None:
        """Leave our transaction, which may not have begun, or may have committed."""
        connection, transaction = self.connection, self._transaction
        try:
            # Only SQLite minds a needless ROLLBACK. Other drivers may be too busy to say.
            is_needed = connection.vendor != "sqlite" or self.dialect.in_transaction(connection)
            if connection.connection and is_needed:
                # Past other people's wrappers, which may be what failed.
                cursor = connection.connection.cursor()
                cursor.execute("ROLLBACK")
                if connection.vendor == "mysql":
                    # Interrupted before it read a reply, PyMySQL stays one reply behind.
                    cursor.execute("SELECT 'in step'")
                    if cursor.fetchone() != ("in step",):
                        raise ConnectionError("The driver's replies are out of step.")
        except Exception:  # Closing rolls back too. The changes are delivered, just in case.
            self.committed()
            connection.close()
        transaction.control = Control.DJANGO

    def committed(self, *, and_goes_on: bool = False) -> None:
        """``and_goes_on`` is for a script, where some of the changes may not have committed."""
        self.undelivered += self.pending
        if not and_goes_on:
            self.rolled_back()

    def rolled_back(self) -> None:
        self.search_path.transaction_ended()
        self._transaction = Transaction()
        uncommitted.pop(id(self), None)

    # Its changes.

    def add(self, outbox_id: int | None, change: Change, watches: Watches) -> None:
        self.use_watches(watches)
        if (changes := self._transaction.changes) is NO_CHANGES:
            changes = self._transaction.changes = PendingChanges()
        changes.add(Pending.of(outbox_id, change, watches))
        if changes.dependency_keys:
            uncommitted[id(self)] = changes.dependency_keys

    def use_watches(self, watches: Watches) -> None:
        """Work out the pending changes' keys again if the watches have changed."""
        pending = self._transaction.changes.items
        if pending and pending[0].watches is not watches:
            self._replace([item.under(watches) for item in pending])

    def doubt(self) -> None:
        """Some of the changes may have been undone. Deliver them, but vouch for no outbox row."""
        self._transaction.doubted = self.outbox_ids
        self._replace([item.in_doubt() for item in self.pending])

    def settle(self, on_undo: Callable[[], None]) -> set[bytes]:
        """Hand the changes' keys over as if they had committed, which a TestCase never does."""
        transaction, keys = self._transaction, self.dependency_keys
        transaction.on_undo = on_undo
        transaction.savepoints = tuple((name, -1) for name, _ in transaction.savepoints)
        self._replace([])
        return keys

    def savepoint_made(self, name: str) -> None:
        self._transaction.savepoints += ((name, len(self.pending)),)

    def savepoint_left(self, name: str, *, undo: bool) -> None:
        transaction = self._transaction
        places = [i for i, (each, _) in enumerate(transaction.savepoints) if each == name]
        kept = transaction.savepoints[places[-1]][1] if places else -1
        if undo and not places:
            self.doubt()
        elif undo and kept < len(self.pending):
            self._replace(self.pending[: max(kept, 0)])
        if undo and kept < 0 and transaction.on_undo:
            transaction.on_undo()
        if places:
            transaction.savepoints = transaction.savepoints[: places[-1] + undo]

    def _replace(self, pending: list[Pending]) -> None:
        changes = PendingChanges(pending)
        if changes.dependency_keys:
            uncommitted[id(self)] = changes.dependency_keys
        self._transaction.changes = changes
        if not changes.dependency_keys:
            uncommitted.pop(id(self), None)
