"""Everything that this process keeps for one database alias."""

from __future__ import annotations

import logging
import threading
from contextlib import suppress

from django import db
from django.db import connections, router

from .. import clock
from ..conf import on_reset
from ..context import next_ticket
from ..declarations import registry
from ..declarations.changes import EVERYTHING, SWITCHES
from ..declarations.plans import Plan, plan_for
from ..declarations.terms import Contract
from ..internals.connections import in_own_atomic, test_case_block
from ..models import Outbox
from . import drain, outbox, upkeep
from .breaker import RedisUnavailable
from .catalog import MAX_AGE, Catalog
from .follower import Follower
from .ledger import Ledger
from .ledger_follower import LedgerFollower
from .link import link
from .transactions import Stamp, Transaction

logger = logging.getLogger("django_cachecontract")

#: Unnumbered rows are read again by every follower, so number them when there are this many...
TIDY_ROWS = 24
#: ...or when there are any, and this many seconds have passed.
TIDY_SECONDS = 5.0

databases: dict[str, Database] = {}


class Database:
    is_sandbox = False

    def __init__(self, transaction: Transaction) -> None:
        self.alias = transaction.connection.alias
        self.address = address_of(transaction)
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
    def of(transaction: Transaction) -> Database:
        connection = transaction.connection
        if block := test_case_block(connection):
            database: Database = Sandbox.inside(block, transaction)
        else:
            database = databases.get(connection.alias) or databases.setdefault(
                connection.alias, Database(transaction)
            )
        if database._revision != registry.revision:
            database._plan_contracts(transaction)
        return database

    def plan(self, contract: Contract, transaction: Transaction) -> Plan:
        if contract not in self._plans:
            with transaction:
                plan = plan_for(contract, transaction.connection)
            self.catalog.add_own(plan.watches)
            self._plans[contract] = plan
        return self._plans[contract]

    def _plan_contracts(self, transaction: Transaction) -> None:
        revision = registry.revision
        for contract in registry.contracts().values():
            try:
                self.plan(contract, transaction)
            except Exception:
                # Reading it raises this. No write should: its watches get listed if it is read.
                logger.debug("%s can't be planned yet.", contract.label, exc_info=True)
        self._revision = revision

    def refresh(self, transaction: Transaction, max_age: float = MAX_AGE) -> None:
        """Bring the catalog up to date, and start afresh if it describes another database."""
        self.catalog.refresh(transaction, max_age)
        self._adopt_identity()

    def _adopt_identity(self) -> None:
        if self.identity == self.catalog.identity:
            return
        with self._adopting:
            identity, previous, redis = self.catalog.identity, self.follower, link()
            if identity == self.identity:
                return
            if redis and identity:
                self.follower = LedgerFollower(self.catalog, Ledger(redis, identity))
            else:
                self.follower = Follower(self.catalog)
            self.identity = identity
            self.catalog.edition += 1
        if previous.ledger:
            # Processes that only hit would follow the old ledger until its watermark aged.
            with suppress(RedisUnavailable):
                previous.ledger.deliver(b"", [SWITCHES], ())

    def refresh_for_load(self, transaction: Transaction) -> None:
        """What is loaded must be stored under the identity of the database that it came from."""
        transaction.connection.ensure_connection()
        if self.catalog.reconnected or not self.catalog.is_current():
            self.refresh(transaction)

    def catch_up_now(self, transaction: Transaction) -> bool:
        """Hear of every change that has committed so far, delivered or not."""
        self.follower.leave()
        return self.prove(transaction, next_ticket(), MAX_AGE)

    def forget_schema(self) -> None:
        self.columns = {}
        self.catalog.forget_tables()

    def prove(self, transaction: Transaction, ticket: int, max_stale: float) -> bool:
        """Whether entries that no known change has touched may be served to this scope."""
        follower = self.follower
        if transaction.is_behind:
            return False
        if follower.synced > ticket and follower.is_within(max_stale / 2):
            return True
        try:
            if not follower.sync(transaction, ticket, max_stale):
                return False
            return follower is self.follower and self.identity == self.catalog.identity
        except db.Error:
            logger.debug("The outbox can't be read.", exc_info=True)
            return follower.synced > ticket and follower.is_within(max_stale)
        finally:
            self._adopt_identity()
            if self.has_chores:
                self.do_chores(transaction)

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
        many = outbox.BATCH_ROWS if ledger and not ledger.link.breaker.is_open else TIDY_ROWS
        return waiting >= many or clock.now() - self._tidied > TIDY_SECONDS

    def do_chores(self, transaction: Transaction) -> None:
        """What Celery or ``migrate`` would do, where they haven't. Needs its own transactions."""
        if transaction.is_open or transaction.internal or self.catalog.prefix is None:
            return
        try:
            if self.catalog.needs_listing:
                self._listed = clock.now()
                self.catalog.list_own(transaction)
                self.refresh(transaction, 0.2)
            if self._tidying_is_due and self.tidy(transaction).has_more:
                self.follower.unnumbered = outbox.BATCH_ROWS
        except db.Error:
            logger.debug("Tidying the outbox failed.", exc_info=True)

    def tidy(self, transaction: Transaction) -> upkeep.Tidied:
        self._tidied, self.follower.unnumbered = clock.now(), 0
        prefix = self.catalog.prefix
        return upkeep.Tidied() if prefix is None else upkeep.tidy(transaction, prefix)

    def drain(self, transaction: Transaction, time_limit: float = float("inf")) -> int:
        """Number, deliver and prune until the outbox is done. Returns the changes delivered."""
        self.refresh(transaction)
        if self.catalog.needs_listing:
            self.catalog.list_own(transaction)
            self._adopt_identity()
        if self.identity is None or transaction.is_behind:
            return 0
        deadline, delivered, ledger = clock.now() + time_limit, 0, self.follower.ledger
        while True:
            more = self.tidy(transaction).has_more
            if ledger:
                try:
                    step = drain.step(transaction, self.catalog, ledger, exclusive=False)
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
        self.follower.stamp = Stamp(self.follower.stamp.tick, None)  # Its sockets are the parent's.
        self.catalog.edition += 1


class _SandboxFollower(Follower):
    def sync(self, transaction: Transaction, ticket: int, max_stale: float) -> bool:
        self.proof, self.synced = clock.now(), next_ticket()
        return True


class Sandbox(Database):
    """Caching for one ``TestCase`` block, which never commits and which nobody else can see.

    It lives in process memory alone, and counts the end of each outermost ``atomic()`` as a commit.
    """

    is_sandbox = True

    def __init__(self, transaction: Transaction) -> None:
        super().__init__(transaction)
        self.identity = f"test {next_ticket()}"
        self.follower = _SandboxFollower(self.catalog)
        real = databases.setdefault(self.alias, Database(transaction))
        self._plans, self.columns = real._plans, real.columns
        self._triggered: set[int] = set()

    @classmethod
    def inside(cls, block: object, transaction: Transaction) -> Sandbox:
        if not transaction.sandbox or transaction.sandbox[0] is not block:
            if transaction.sandbox:
                transaction.sandbox[1].retire()
            transaction.sandbox = (block, cls(transaction))
            _sandboxed.add(transaction)
        sandbox: Sandbox = transaction.sandbox[1]
        sandbox.settle(transaction)
        return sandbox

    def plan(self, contract: Contract, transaction: Transaction) -> Plan:
        plan = super().plan(contract, transaction)
        self.catalog.add_own(plan.watches)
        databases[self.alias].catalog.add_own(plan.watches)
        return plan

    def settle(self, transaction: Transaction) -> None:
        if transaction.pending and not in_own_atomic(transaction.connection):
            self.follower.hear(transaction.names)
            transaction.replace([])
            transaction.savepoints = [(name, -1) for name, _ in transaction.savepoints]

    def undo_settled(self) -> None:
        self.follower.hear({EVERYTHING})

    def _hear_triggers(self, transaction: Transaction, prefix: str) -> None:
        rows, heard = outbox.written_by_triggers(transaction, prefix), self._triggered
        new = (outbox.decode(mark, payload) for mark, payload in rows.items() if mark not in heard)
        self._triggered = set(rows)
        self.follower.hear(outbox.names_of(new, self.catalog.watches))
        if heard - self._triggered:
            self.undo_settled()

    def _adopt_identity(self) -> None:
        pass

    def prove(self, transaction: Transaction, ticket: int, max_stale: float) -> bool:
        if self.catalog.prefix is not None and any(c.outside_writers for c in self._plans):
            with suppress(db.Error):
                self._hear_triggers(transaction, self.catalog.prefix)
        return self.follower.sync(transaction, ticket, max_stale)


_sandboxed: set[Transaction] = set()


def address_of(transaction: Transaction) -> tuple[object, ...]:
    given = transaction.connection.settings_dict
    return tuple(str(given.get(name)) for name in ("ENGINE", "HOST", "PORT", "NAME"))


def aliases() -> list[str]:
    """The databases that may have an outbox."""
    return [
        alias
        for alias in connections
        if router.allow_migrate_model(alias, Outbox)
        and not connections[alias].settings_dict["TEST"]["MIRROR"]
    ]


def open_database(alias: str) -> tuple[Database, Transaction]:
    transaction = Transaction.of(connections[alias])
    return Database.of(transaction), transaction


def forget(alias: str) -> None:
    with suppress(KeyError):
        databases.pop(alias).retire()


@on_reset
def _forget_all() -> None:
    for alias in list(databases):
        forget(alias)
    while _sandboxed:
        transaction = _sandboxed.pop()
        if transaction.sandbox:
            transaction.sandbox[1].retire()
            transaction.sandbox = None
