"""Everything that this process keeps for one database alias."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from django import db
from django.db import connections, router

from .. import clock
from ..backends.connection_state import ConnectionState, Stamp
from ..backends.databases.facts import TableFacts
from ..backends.redis.breaker import RedisUnavailable
from ..backends.redis.client import redis_client
from ..backends.redis.ledger import Ledger
from ..compat.connections import Connection, in_own_atomic, test_case_block
from ..conf import on_reset
from ..context import next_sequence
from ..contracts import registry
from ..contracts.contract import Contract
from ..contracts.keys import AnyField
from ..models import Outbox
from ..outbox import log, upkeep
from ..planning.dependency_keys import EVERYTHING, SWITCHES
from ..planning.plans import Plan, plan_for
from ..planning.tables import has_one_spelling, table_name
from ..planning.watches import Watch
from . import drain
from .catalog import MAX_AGE, Catalog
from .follower import Follower
from .ledger_follower import LedgerFollower

logger = logging.getLogger("django_cachecontract")

#: Unnumbered rows are read again by every follower, so number them when there are this many...
TIDY_ROWS = 24
#: ...or when there are any, and this many seconds have passed.
TIDY_SECONDS = 5.0

databases: dict[str, Database] = {}

WatchSource = Callable[[Connection], Iterable[Watch]]
#: For each, whether its tables need triggers for outside writers.
watch_sources: dict[WatchSource, bool] = {}


def add_watch_source(source: WatchSource, *, outside_writers: bool = False) -> None:
    """Have each database watch what ``source`` gives for it. Call again when that has changed."""
    watch_sources[source] = outside_writers
    for database in list(databases.values()):
        database._revision = -1


class Database:
    is_sandbox = False

    def __init__(self, state: ConnectionState) -> None:
        self.alias = state.connection.alias
        self.address = address_of(state)
        self.catalog = Catalog()
        self.follower = Follower(self.catalog)
        #: The columns that each table has at the moment, by lower-case name.
        self.columns: dict[str, dict[str, str]] = {}
        self.identity: str | None = None
        self._plans: dict[Contract, Plan] = {}
        self._revision = -1
        self._tidied = self._listed = clock.NEVER
        self._adopting = threading.Lock()

    @staticmethod
    def of(state: ConnectionState) -> Database:
        connection = state.connection
        if block := test_case_block(connection):
            database: Database = Sandbox.inside(block, state)
        else:
            database = databases.get(connection.alias) or databases.setdefault(
                connection.alias, Database(state)
            )
        if database._revision != registry.revision:
            database._plan_contracts(state)
        return database

    def plan(self, contract: Contract, state: ConnectionState) -> Plan:
        if contract not in self._plans:
            with state.untracked():
                plan = plan_for(contract, state.connection)
            self.catalog.add_own(plan.watches)
            self._plans[contract] = plan
        return self._plans[contract]

    def _plan_contracts(self, state: ConnectionState) -> None:
        revision = registry.revision
        for contract in registry.contracts().values():
            try:
                self.plan(contract, state)
            except Exception:
                # Reading it raises this. No write should: its watches get listed if it is read.
                logger.debug("%s can't be planned yet.", contract.label, exc_info=True)
        with state.untracked():
            self.watch([watch for source in watch_sources for watch in source(state.connection)])
        self._revision = revision

    def watch(self, watches: Collection[Watch]) -> None:
        """Have writers report on these from now on. They are listed with the next chores."""
        self.catalog.add_own(watches)

    def is_watching(self, watches: Collection[Watch]) -> bool:
        """Whether every process's writes report on these, so that entries may depend on them."""
        return self.is_sandbox or self.catalog.active.issuperset(watches)

    def table(self, state: ConnectionState, name: str) -> TableFacts | None:
        """What the database says of a table, or None if it has none of that name."""
        return self.catalog.tables.get(state, [name]).get(name)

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
        if previous.ledger:
            # Processes that only hit would follow the old ledger until its watermark aged.
            with suppress(RedisUnavailable):
                previous.ledger.deliver(b"", [SWITCHES], ())

    def refresh_for_load(self, state: ConnectionState) -> None:
        """What is loaded must be stored under the identity of the database that it came from."""
        state.connection.ensure_connection()
        if self.catalog.reconnected or not self.catalog.is_current():
            self.refresh(state)

    def catch_up_now(self, state: ConnectionState) -> bool:
        """Hear of every change that has committed so far, delivered or not."""
        self.follower.leave()
        return self.prove(state, next_sequence(), MAX_AGE)

    def settle(self, state: ConnectionState) -> None:
        """Called after each write inside a transaction. Only a sandbox has anything to do."""

    def forget_schema(self) -> None:
        self.columns = {}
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
        return self._tidying_is_due or (self.catalog.needs_listing and self._listing_is_due)

    @property
    def _listing_is_due(self) -> bool:
        return not self.catalog.own <= self.catalog.listed or clock.now() - self._listed > 0.2

    @property
    def _tidying_is_due(self) -> bool:
        waiting = self.follower.unnumbered
        if not waiting:
            return False
        # With Redis, a drainer usually does this, and nobody else rereads unnumbered rows.
        ledger = self.follower.ledger
        many = log.BATCH_ROWS if ledger and not ledger.redis.breaker.is_open else TIDY_ROWS
        return waiting >= many or clock.now() - self._tidied > TIDY_SECONDS

    def do_chores(self, state: ConnectionState) -> None:
        """What Celery or ``migrate`` would do, where they haven't. Needs its own transactions."""
        if state.is_open or state.internal or self.catalog.prefix is None:
            return
        try:
            if self.catalog.needs_listing:
                self._listed = clock.now()
                self.catalog.list_own(state)
                self.refresh(state, 0.2)
            if self._tidying_is_due and self.tidy(state).has_more:
                self.follower.unnumbered = log.BATCH_ROWS
        except db.Error:
            logger.debug("Tidying the outbox failed.", exc_info=True)

    def tidy(self, state: ConnectionState) -> upkeep.Tidied:
        self._tidied, self.follower.unnumbered = clock.now(), 0
        prefix = self.catalog.prefix
        return upkeep.Tidied() if prefix is None else upkeep.tidy(state, prefix)

    def drain(self, state: ConnectionState, time_limit: float = float("inf")) -> int:
        """Number, deliver and prune until the outbox is done. Returns the changes delivered."""
        self.refresh(state)
        if self.catalog.needs_listing:
            self.catalog.list_own(state)
            self._adopt_identity()
        if self.identity is None or state.is_behind:
            return 0
        deadline, delivered, ledger = clock.now() + time_limit, 0, self.follower.ledger
        while True:
            more = self.tidy(state).has_more
            if ledger:
                try:
                    step = drain.step(state, self.catalog, ledger, exclusive=False)
                except RedisUnavailable:
                    ledger = None  # Followers read the outbox meanwhile, so keep it in order.
                else:
                    delivered += step.delivered if step else 0
                    more = more or bool(step and step.moved and not step.finished)
            if not more or clock.now() > deadline:
                self._adopt_identity()
                return delivered

    def retire(self) -> None:
        """Make whatever still points here look again. Takes no lock: this runs after a fork."""
        self.follower.stamp = Stamp(
            self.follower.stamp.sequence, None
        )  # Its sockets are the parent's.
        self.catalog.revision += 1


class _SandboxFollower(Follower):
    def sync(self, state: ConnectionState, sequence: int, max_stale: float) -> bool:
        self.fresh_as_of, self.synced = clock.now(), next_sequence()
        return True


class Sandbox(Database):
    """Caching for one ``TestCase`` block, which never commits and which nobody else can see.

    It lives in process memory alone, and counts the end of each outermost ``atomic()`` as a commit.
    """

    is_sandbox = True

    def __init__(self, state: ConnectionState) -> None:
        super().__init__(state)
        self.identity = f"test {next_sequence()}"
        self.follower = _SandboxFollower(self.catalog)
        real = databases.setdefault(self.alias, Database(state))
        self._plans, self.columns = real._plans, real.columns
        self._triggered: set[int] = set()

    @classmethod
    def inside(cls, block: object, state: ConnectionState) -> Sandbox:
        if not state.sandbox or state.sandbox[0] is not block:
            if state.sandbox:
                state.sandbox[1].retire()
            state.sandbox = (block, cls(state))
            _sandboxed.add(state)
        sandbox: Sandbox = state.sandbox[1]
        sandbox.settle(state)
        return sandbox

    def plan(self, contract: Contract, state: ConnectionState) -> Plan:
        plan = super().plan(contract, state)
        self.catalog.add_own(plan.watches)
        databases[self.alias].catalog.add_own(plan.watches)
        return plan

    def settle(self, state: ConnectionState) -> None:
        if state.pending and not in_own_atomic(state.connection):
            self.follower.hear(state.dependency_keys)
            state.replace([])
            state.savepoints = [(name, -1) for name, _ in state.savepoints]

    def undo_settled(self) -> None:
        self.follower.hear({EVERYTHING})

    def _hear_triggers(self, state: ConnectionState, prefix: str) -> None:
        rows, heard = log.written_by_triggers(state, prefix), self._triggered
        new = (
            log.decode(outbox_id, payload)
            for outbox_id, payload in rows.items()
            if outbox_id not in heard
        )
        self._triggered = set(rows)
        self.follower.hear(log.dependency_keys_of(new, self.catalog.watches))
        if heard - self._triggered:
            self.undo_settled()

    def _adopt_identity(self) -> None:
        pass

    def prove(self, state: ConnectionState, sequence: int, max_stale: float) -> bool:
        if self.catalog.prefix is not None and any(c.outside_writers for c in self._plans):
            with suppress(db.Error):
                self._hear_triggers(state, self.catalog.prefix)
        return self.follower.sync(state, sequence, max_stale)


_sandboxed: set[ConnectionState] = set()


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
    for database in (databases.get(state.connection.alias), state.sandbox and state.sandbox[1]):
        if database:
            database.forget_schema()


def forget(alias: str) -> None:
    with suppress(KeyError):
        databases.pop(alias).retire()


@on_reset
def _forget_all() -> None:
    for alias in list(databases):
        forget(alias)
    while _sandboxed:
        state = _sandboxed.pop()
        if state.sandbox:
            state.sandbox[1].retire()
            state.sandbox = None
