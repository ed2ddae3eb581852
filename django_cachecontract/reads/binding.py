"""A contract on one database, and a scope's way into it for one tenant."""

from __future__ import annotations

import logging
import threading
import zlib
from collections.abc import Hashable
from functools import lru_cache
from math import inf
from typing import TYPE_CHECKING

from django.db import DEFAULT_DB_ALIAS

from .. import clock
from ..conf import config
from ..context import Scope
from ..declarations.changes import EVERYTHING, canonical, purge_name
from ..declarations.plans import Key, Plan
from ..internals.connections import Connection
from ..models import Switch
from ..stores import counters
from ..stores.database import Database
from ..stores.memory import NO_SHELF, Entry, memory
from ..stores.transactions import Transaction, uncommitted
from . import codec
from .computed import ComputedSource
from .sources import Source

if TYPE_CHECKING:
    from .existence import Filters

logger = logging.getLogger("django_cachecontract")

ON, SHADOW = Switch.Mode.ON.value, Switch.Mode.SHADOW.value


class Workload:
    """What a contract's loads share within a process."""

    def __init__(self) -> None:
        self.permits = threading.Semaphore(config().MAX_CONCURRENT_LOADS)
        self.load_seconds = 0.0
        #: Misses stored in Redis since a time, to cap what random keys can add.
        self.negatives = (clock.NEVER, 0)


class Binding:
    """Holds until the database's catalog changes."""

    def __init__(
        self,
        source: Source,
        workload: Workload,
        database: Database,
        transaction: Transaction,
        previous: Binding | None,
    ) -> None:
        self.source, self.workload, self.database = source, workload, database
        self.catalog = catalog = database.catalog
        self.edition, self.follower = catalog.edition, database.follower
        self.plan: Plan = source.plan
        self.contract = contract = self.plan.contract
        self.counts = counters.of(contract.label)
        self.schema = transaction.schema
        self.filters: Filters | None = None
        self._schemas: tuple[list[str], bool] | None = None
        if previous and previous.follower is self.follower:
            self._schemas, self.filters = previous._schemas, previous.filters
        if self._schemas is None and database.identity:
            tables = {watch.table for watch in self.plan.watches}
            self._schemas = transaction.dialect.describe(transaction.query, tables)
        schemas, row_security = self._schemas or ([], False)
        home = (catalog.prefix or "").removesuffix(".")
        #: Whether the data is a tenant's by the schema that it is in.
        self.per_schema = bool(self.schema) and (not schemas or any(s != home for s in schemas))
        # What is computed may draw on any contract, and so on any of the schema's tables.
        if self.schema is None or (self.schema and isinstance(source, ComputedSource)):
            self.per_schema = True
        #: Whether it may be one tenant's, by its schema or by the database that a router chose.
        self.is_partitioned = self.per_schema or database.alias != DEFAULT_DB_ALIAS
        where = schemas or self.schema
        shape = ascii(
            (
                database.identity,
                contract.label,
                self.plan.shape,
                where,
                self.per_schema and self.schema,
            )
        )
        self.prefix = codec.digest(shape.encode())
        #: The process tier is judged by this alias's follower, so aliases don't share it.
        self.local_prefix = self.prefix + database.alias.encode()
        self.tenant_names = lru_cache(maxsize=1_024)(self._tenant_names)

        #: Why nothing can be cached, if so.
        self.obstacle: str | None = None
        if database.identity is None:
            self.obstacle = "no outbox"
        elif self.schema is None:
            self.obstacle = "unknown schema"
        elif row_security and not contract.approved_by:
            self.obstacle = "row security"
            if previous is None:
                logger.warning(
                    "%s reads a table with row-level security, so it isn't cached. If its tenant "
                    "and vary cover all that the policies depend on, set approved_by.",
                    contract.label,
                )
        elif not (database.is_sandbox or self.plan.watches <= catalog.active):
            self.obstacle = "not listed yet"

    @property
    def is_outdated(self) -> bool:
        return self.edition != self.catalog.edition

    def mode_for(self, tenant: object) -> str:
        """ON, SHADOW, or the reason for reading the database."""
        mode = ON
        for label in (Switch.ALL, self.contract.label):
            chosen, percent = self.catalog.switches.get(label, (ON, 100))
            if chosen not in (ON, SHADOW):
                return "disabled"
            if percent < 100:
                who = tenant if self.contract.scoped else self.schema
                if zlib.crc32(f"{self.contract.label}:{who}".encode()) % 100 >= percent:
                    return "canary"
            mode = SHADOW if SHADOW in (mode, chosen) else ON
        return self.obstacle or mode

    def _tenant_names(self, tenant: object, parameter: object) -> tuple[list[bytes], list[bytes]]:
        label = self.contract.label
        purges = [
            EVERYTHING,
            purge_name(label),
            purge_name(None, tenant),
            purge_name(label, tenant),
        ]
        watched = []
        for pinned in self.plan.dependencies.pinned:
            watched.append(pinned.watch.name())
            if pinned.parameters[:1] == (0,):
                watched.append(pinned.watch.name([canonical(parameter)]))
        return purges, watched


class Access:
    """Everything that a hit needs, gathered once per scope, contract and tenant."""

    __slots__ = (
        "binding", "counts", "follower", "invalidations", "max_stale", "memo", "mode", "now",
        "oldest", "outcomes", "prefix", "proof", "scope", "seconds", "shelf", "shelf_name",
        "tenant", "vary",
    )  # fmt: skip

    def __init__(
        self, scope: Scope, binding: Binding, tenant: object, vary: tuple[str, ...]
    ) -> None:
        self.scope, self.tenant, self.vary = scope, tenant, vary
        self.memo: dict[Hashable, Entry] = {}
        #: The earliest time at which any value that this scope was given was known to be current.
        self.oldest = inf
        self.now = self.proof = clock.NEVER
        #: Outcomes other than memory hits, with their reasons: ``("miss", "cold")``.
        self.outcomes: set[tuple[str, str]] | None = None
        #: Time spent in reads that needed more than memory.
        self.seconds = 0.0
        self.bind(binding)

    def bind(self, binding: Binding) -> None:
        self.binding = binding
        self.follower = follower = binding.follower
        self.invalidations = follower.invalidations
        self.counts = binding.counts
        self.max_stale = binding.contract.max_stale
        plain = not (binding.obstacle or binding.catalog.switches)
        self.mode = ON if plain else binding.mode_for(self.tenant)
        self.prefix = (binding.local_prefix, self.vary) if self.vary else binding.local_prefix
        self.shelf_name = (binding.schema if binding.per_schema else None, canonical(self.tenant))
        self.shelf = memory().shelves.get(self.shelf_name, NO_SHELF)

    def is_ready(self, first: Hashable, may_block: bool) -> bool:
        """Whether memory can be trusted just now, without a look at the connection."""
        follower, binding = self.follower, self.binding
        if follower.synced < self.scope.ticket:
            # With nothing in memory, the fetch from Redis will do this check on its way.
            if not (may_block and self.mode is ON and (self.prefix, first) in self.shelf.entries):
                return False
            follower.catch_up_with_ledger()
            # An ageing watermark is renewed at a scope's start, before anyone has to wait for it.
            if follower.synced < self.scope.ticket or not follower.is_within(self.max_stale / 2):
                return False
        proof, self.now = follower.proof, clock.now()
        if self.now - proof >= self.max_stale or self.mode is not ON:
            return False
        if proof != self.proof:
            self.proof, self.oldest = proof, min(proof, self.oldest)
        return binding.edition == binding.catalog.edition

    def hit(self, key_id: Hashable) -> Entry | None:
        """The entry, if it can be served as it is. For use straight after ``is_ready()``."""
        proof, remembered = self.proof, self.memo.get(key_id)
        entry = remembered or self.shelf.entries.get((self.prefix, key_id))
        if entry is None or self.now >= entry.refresh_at:
            return None
        if entry.tick != self.invalidations.tick and not self.holds(entry):
            return None
        if uncommitted:
            for names in list(uncommitted.values()):
                if not names.isdisjoint(entry.names):
                    return None
        if proof > entry.proof:
            entry.proof = proof
        if remembered:
            self.counts.memo += 1
        else:
            self.counts.process += 1
            entry.hits += 1
            self.remember(key_id, entry)
        return entry

    def holds(self, entry: Entry) -> bool:
        """Whether no invalidation that this process has heard of touches the entry."""
        tick = self.invalidations.tick
        if not self.invalidations.spared(entry.names, entry.tick):
            return False
        entry.tick = tick
        return True

    def remember(self, key_id: Hashable, entry: Entry) -> None:
        scope = self.scope
        scope.memo_room -= entry.size
        if scope.memo_room > 0:
            self.memo[key_id] = entry
        else:
            self.memo.pop(key_id, None)

    def shelved(self, key_id: Hashable) -> Entry | None:
        self.shelf = memory().shelves.get(self.shelf_name, NO_SHELF)
        return self.shelf.entries.get((self.prefix, key_id))

    def shelve(self, key_id: Hashable, entry: Entry) -> None:
        self.shelf = memory().put(self.shelf_name, (self.prefix, key_id), entry)

    def names_for(self, connection: Connection, key: Key, key_id: Key) -> list[bytes]:
        """What an entry depends on that its key alone shows."""
        binding = self.binding
        parameters = binding.plan.parameters(connection, self.tenant, key)
        purges, watched = binding.tenant_names(self.tenant, parameters[0])
        names = [*purges, purge_name(binding.contract.label, self.tenant, key_id), *watched]
        for pinned in binding.plan.dependencies.pinned:
            if len(pinned.parameters) > 1 and pinned.parameters[0] != 0:
                names += pinned.names(parameters)[1:]
            elif any(pinned.parameters):
                names.append(pinned.exact_name(parameters))
        return names

    def origin(self, key: Key) -> tuple[object, Key] | None:
        return (self.tenant, key) if self.binding.contract.may_store_keys else None

    def redis_key(self, key_id: Key) -> bytes:
        binding = self.binding
        assert binding.follower.ledger
        digest = codec.digest(binding.prefix + ascii((self.shelf_name, self.vary, key_id)).encode())
        return b"%s%s:%s" % (
            binding.follower.ledger.entry_prefix,
            binding.contract.label.encode(),
            digest.hex().encode(),
        )
