"""Everything that this process keeps for one database alias."""

from __future__ import annotations

import logging
import threading
from collections.abc import Collection
from contextlib import suppress
from typing import ClassVar

from django import db
from django.db import connections, router

from .. import clock
from ..backends.connection_state import ConnectionState
from ..backends.databases.facts import TableFacts
from ..backends.redis.breaker import RedisUnavailable
from ..backends.redis.client import redis_client
from ..backends.redis.ledger import Ledger
from ..backends.transaction import Sight, Stamp
from ..compat.commit_hooks import commits_with_its_block
from ..conf import on_reset
from ..context import next_sequence
from ..contracts.contract import Contract
from ..contracts.keys import AnyField
from ..models import Outbox
from ..outbox import upkeep
from ..planning.dependency_keys import SWITCHES
from ..planning.plans import Plan
from ..planning.tables import has_one_spelling, table_name
from ..planning.watches import Watch
from .catalog import Catalog
from .chores import Chores
from .follower import Follower
from .ledger_follower import LedgerFollower
from .listing import LISTING_DELAY, MAX_AGE
from .planned import Plans

logger = logging.getLogger("django_cachecontract")

databases: dict[str, Database] = {}


class Deployment:
    """How the package behaves outside tests. ``sandbox.install()`` puts a subclass in its place."""

    def keeps_statistics(self) -> bool:
        return True

    def listing_delay(self) -> float:
        return LISTING_DELAY

    def database_for(self, state: ConnectionState) -> Database:
        alias = state.connection.alias
        database = databases.get(alias) or databases.setdefault(alias, Database(state))
        database.plans.follow_registry(state)
        return database


class Database:
    """Ties an alias's parts together, and replaces the follower when the database is another."""

    deployment: ClassVar[Deployment] = Deployment()

    def __init__(self, state: ConnectionState) -> None:
        self.alias = state.connection.alias
        self.address = address_of(state)
        self.catalog = Catalog(self.deployment.listing_delay, self._announce_schema_change)
        self.follower = Follower(self.catalog)
        self.plans = Plans(self.watch)
        self.chores = Chores(self.catalog)
        self.identity: str | None = None
        self._adopting = threading.Lock()

    @classmethod
    def of(cls, state: ConnectionState) -> Database:
        return cls.deployment.database_for(state)

    def plan(self, contract: Contract, state: ConnectionState) -> Plan:
        return self.plans.get(contract, state)

    def watch(self, watches: Collection[Watch]) -> None:
        """Have writers report on these from now on. They are listed with the next chores."""
        self.catalog.add_own(watches)

    def is_watching(self, watches: Collection[Watch], since: float = float("inf")) -> bool:
        """Whether every process's writes report on these, so that entries may depend on them.

        A load from an older snapshot needs them to have done so ``since`` that was taken.
        """
        return self.catalog.active.issuperset(watches) and self.catalog.active_since <= since

    def table(self, state: ConnectionState, name: str) -> TableFacts | None:
        """What the database says of a table, or None if it has none of that name."""
        return self.catalog.tables.get_one(state, name)

    def tables(self, state: ConnectionState, names: Collection[str]) -> dict[str, TableFacts]:
        return self.catalog.tables.get(state, names)

    def has_one_spelling(self, state: ConnectionState, field: AnyField) -> bool:
        """Whether both the model and the database say that equal values are spelled alike."""
        if not has_one_spelling(field, state.connection):
            return False
        table = self.table(state, table_name(field.model._meta.db_table))
        column = table.columns.get(str(field.column).lower()) if table else None
        return not (column and column.merges_spellings)

    def refresh(self, state: ConnectionState, max_age: float = MAX_AGE) -> None:
        """Bring the catalog up to date, and start afresh if it describes another database."""
        self.catalog.refresh(state, max_age)
        self._adopt_identity()
        if not self.catalog.is_readable:
            self.plans.complete(state)

    def _adopt_identity(self) -> None:
        if self.identity == self.catalog.identity:
            return
        with self._adopting:
            identity, previous, redis = self.catalog.identity, self.follower, redis_client()
            if identity == self.identity:
                return
            if redis and identity:
                self.follower = LedgerFollower(self.catalog, Ledger(redis, identity))
            else:
                self.follower = Follower(self.catalog)
            self.identity = identity
            self.catalog.revision += 1
        # Processes that only hit would follow the old ledger until its watermark aged.
        _expire_other_catalogs(previous)

    def _announce_schema_change(self) -> None:
        _expire_other_catalogs(self.follower)

    def refresh_for_load(self, state: ConnectionState) -> None:
        """What is loaded must be stored under the identity of the database that it came from."""
        state.connection.ensure_connection()
        if self.catalog.reconnected or not self.catalog.is_current():
            self.refresh(state)

    def moment_of_load(self, state: ConnectionState) -> tuple[Stamp | None, float]:
        """A stamp and a time, such that the next statement sees every commit before them."""
        stamp, now, began = self.follower.stamp, clock.now(), state.began
        if began is None or (began.stamp != stamp and state.sight() is Sight.LATEST):
            return stamp, now
        return began.stamp, began.time

    def may_have_written(self, state: ConnectionState) -> bool:
        """Whether the connection's reads may show uncommitted writes, even a trigger's."""
        written = state.is_open and state.dialect.has_written(state.query)
        return bool(state.pending) if written is None else written

    def will_run_commit_hooks(self, state: ConnectionState) -> bool:
        return commits_with_its_block(state.connection)

    def catch_up_now(self, state: ConnectionState) -> bool:
        """Hear of every change that has committed so far, delivered or not."""
        self.follower.leave()
        return self.prove(state, next_sequence(), MAX_AGE)

    def settle(self, state: ConnectionState) -> None:
        """Called after each write inside a transaction. Only a sandbox has anything to do."""

    def forget_schema(self) -> None:
        self.catalog.forget_tables()

    def prove(self, state: ConnectionState, sequence: int, max_stale: float) -> bool:
        """Whether entries that no known change has touched may be served to this scope."""
        follower = self.follower
        if state.is_behind:
            return False
        if follower.synced > sequence and follower.is_within(max_stale / 2):
            return True
        try:
            if not follower.sync(state, sequence, max_stale):
                return False
            if state.dialect.has_row_security and not follower.ledger:
                # It may be turned on at any time, and without Redis no drainer would tell us.
                self.catalog.refresh(state, max(MAX_AGE, max_stale / 2))
            return follower is self.follower and self.identity == self.catalog.identity
        except db.Error:
            logger.debug("The outbox can't be read.", exc_info=True)
            return follower.synced > sequence and follower.is_within(max_stale)
        finally:
            self._adopt_identity()
            if self.has_chores:
                self.do_chores(state)

    @property
    def has_chores(self) -> bool:
        return self.chores.are_due(self.follower)

    def do_chores(self, state: ConnectionState) -> None:
        self.chores.run(state, self.follower)
        self._adopt_identity()

    def tidy(self, state: ConnectionState) -> upkeep.Tidied:
        return self.chores.tidy(state, self.follower)

    def list_watches(self, state: ConnectionState) -> None:
        """List all of this release's watches, outside a transaction."""
        self.plans.complete(state)
        self.refresh(state)
        if self.catalog.needs_listing:
            self.catalog.list_own(state)
            self._adopt_identity()

    def drain(self, state: ConnectionState, time_limit: float = float("inf")) -> int:
        """Do all the upkeep, and deliver what writers didn't. Returns the changes delivered."""
        self.list_watches(state)
        if self.identity is None or state.is_behind:
            return 0
        self.tables(state, self.catalog.watches)  # To notice changes on behalf of the others.
        delivered = self.chores.drain(state, self.follower, time_limit)
        self._adopt_identity()
        return delivered

    def retire(self) -> None:
        """Make whatever still points here look again. Takes no lock: this runs after a fork."""
        # Without a position it leaves Redis alone, whose sockets may be the parent's.
        self.follower.stamp = Stamp(self.follower.stamp.sequence, None)
        self.catalog.revision += 1


def _expire_other_catalogs(follower: Follower) -> None:
    """Processes that only hit never ask the database, so they hear of its changes through Redis."""
    if follower.ledger:
        with suppress(RedisUnavailable):
            follower.ledger.deliver(b"", [SWITCHES], ())


def address_of(state: ConnectionState) -> tuple[object, ...]:
    given = state.connection.settings_dict
    return tuple(str(given.get(name)) for name in ("ENGINE", "HOST", "PORT", "NAME"))


def aliases() -> list[str]:
    """The databases that may have an outbox."""
    return [
        alias
        for alias in connections
        if router.allow_migrate_model(alias, Outbox)
        and not connections[alias].settings_dict["TEST"]["MIRROR"]
    ]


def open_database(alias: str) -> tuple[Database, ConnectionState]:
    state = ConnectionState.of(connections[alias])
    return Database.of(state), state


def forget_schema(state: ConnectionState) -> None:
    """The connection may have changed some tables' definitions."""
    if database := databases.get(state.connection.alias):
        database.forget_schema()


def forget(alias: str) -> None:
    with suppress(KeyError):
        databases.pop(alias).retire()


@on_reset
def _forget_all() -> None:
    for alias in list(databases):
        forget(alias)
