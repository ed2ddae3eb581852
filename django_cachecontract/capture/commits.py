"""Sees each transaction end, however it does, and has what committed delivered.

An exception from a signal handler must not leave an ``atomic()`` block half ended. So each hook's
whole body is inside one ``try``, whose handler runs the steps again. They are safe to repeat.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from django import db

from ..backends.connection_state import ConnectionState
from ..backends.transaction import Control
from ..compat.connections import in_atomic, is_closed
from ..compat.interrupts import is_interruption
from ..freshness.database import Database, databases, forget_schema
from . import delivery

logger = logging.getLogger("django_cachecontract")


class Commits:
    def __init__(self, state: ConnectionState) -> None:
        self.state = state
        self.connection = state.connection
        #: Whether the open transaction has changed a table's definition.
        self.changed_schema = False

    def before_commit(self) -> None:
        state = self.state
        if state.pending and not state.has_locked_tables:
            if state.has_failed:
                state.rolled_back()
            else:
                delivery.before_commit(state, Database.of(state))

    def ended(self, *, committed: bool, can_query: bool = True) -> None:
        """The connection has nothing uncommitted now."""
        state = self.state
        if committed or state.has_locked_tables:  # Under that lock, each write may have committed.
            if not committed:
                state.doubt()
            state.committed()
        else:
            state.rolled_back()
        if self.changed_schema:  # Other threads may have looked before it was committed or undone.
            forget_schema(self.state)
            self.changed_schema = False
        if state.undelivered:
            database = Database.of(state)
            can_query &= not state.has_locked_tables
            delivery.after_commit(state, database, can_query=can_query)
            if can_query:
                self._end_own_queries()
                self._do_chores(database)

    def _end_own_queries(self) -> None:
        """If autocommit is still off, whatever we ran after the commit opened a transaction."""
        state = self.state
        if not (state.is_open and self.connection.connection):
            return
        if state.began or state.dialect.in_transaction(self.connection):
            with suppress(db.Error), self.connection.wrap_database_errors:
                self.connection.connection.commit()
            state.rolled_back()

    def _do_chores(self, database: Database | None) -> None:
        try:
            if database and database.has_chores:
                database.do_chores(self.state)
        except Exception as error:
            if is_interruption(error):
                raise
            logger.exception("Upkeep failed.")

    def commit(self, commit: Callable[[], None]) -> None:
        try:
            self._commit(commit)
        except db.Error:
            raise
        except BaseException:
            # An atomic() block would neither commit nor roll back, and so would never end.
            self.state.doubt()
            try:
                self._commit(commit)
                self._end_own_queries()
            except db.Error:
                self.connection.close()
            raise

    def _commit(self, commit: Callable[[], None]) -> None:
        state = self.state
        if in_atomic(self.connection):
            # Django raises for a commit() inside atomic(), and the transaction stays open.
            return commit()
        self.before_commit()
        try:
            commit()
        except db.Error as error:
            state.doubt()
            # It may have committed all the same, or, on SQLite, may still be open.
            if state.pending and not isinstance(error, db.IntegrityError):
                state.committed(and_goes_on=True)
                delivery.after_commit(state, Database.of(state), can_query=False)
            raise
        return self.ended(committed=True)

    def rollback(self, rollback: Callable[[], None]) -> None:
        try:
            self._rollback(rollback)
        except db.Error:
            raise
        except BaseException:
            with suppress(db.Error):
                self._rollback(rollback)
                self._end_own_queries()
            raise

    def _rollback(self, rollback: Callable[[], None]) -> None:
        try:
            rollback()
        except db.Error:
            # Inside atomic(), Django raises without rolling back, so the transaction stays open.
            if not in_atomic(self.connection):
                self.state.rolled_back()
            raise
        self.ended(committed=False)

    def close(self, close: Callable[[], None]) -> None:
        state = self.state
        try:
            if state.has_locked_tables and self.connection.connection:
                # Closing would do both of these, but leave us no way to record the writes.
                with suppress(db.Error):
                    state.execute("ROLLBACK")
                    state.execute("UNLOCK TABLES")
                    state.session_changed("LOCK TABLES", entered=False)
                    state.doubt()
                    self.ended(committed=True)
        finally:
            close()
            if is_closed(self.connection):
                state.rolled_back()
                if self.changed_schema:
                    forget_schema(self.state)
                    self.changed_schema = False

    def set_autocommit(
        self, change: Callable[..., None], autocommit: bool, *args: Any, **kwargs: Any
    ) -> None:
        try:
            if not autocommit:
                return self._turn_autocommit_off(partial(change, autocommit, *args, **kwargs))
            change(autocommit, *args, **kwargs)
            return self._autocommit_is_on()
        except BaseException as error:
            # Django's flag changes last. An atomic() block that left it off would never end.
            if autocommit and not isinstance(error, db.Error):
                if not self.connection.autocommit:
                    change(autocommit, *args, **kwargs)
                self._autocommit_is_on()
            raise

    def _turn_autocommit_off(self, change: Callable[[], None]) -> None:
        was_open = self.state.is_open
        try:
            return change()
        except BaseException:
            # On SQLite this sends BEGIN through our hook, and no atomic() block would end that.
            if self.state.is_open and self.connection.autocommit and not was_open:
                self.state.abandon_own()
            raise

    def _autocommit_is_on(self) -> None:
        state = self.state
        if state.is_untracked() or in_atomic(self.connection):
            return
        state.session_changed("SET autocommit = 0", entered=False)
        if state.control is Control.SQL:
            state.follow_driver(default=False)
        if not state.is_open:  # Some drivers commit here.
            self.ended(committed=True)
            self._do_chores(databases.get(self.connection.alias))
