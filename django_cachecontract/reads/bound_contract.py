"""A contract on one database: its keys' prefix, its switches, and whether it can cache there."""

from __future__ import annotations

import logging
import threading
import zlib
from functools import lru_cache
from typing import TYPE_CHECKING

from django.db import DEFAULT_DB_ALIAS, connections, router

from .. import clock, tallies
from ..backends.connection_state import ConnectionState
from ..conf import config
from ..contracts.contract import Contract
from ..freshness.database import Database
from ..models import Switch
from ..planning.dependency_keys import EVERYTHING, canonical, purge_key
from ..planning.plans import Plan
from ..planning.tables import tables as known_tables
from . import codec
from .computed import ComputedSource
from .sources import Source

if TYPE_CHECKING:
    from .existence import Filters

logger = logging.getLogger("django_cachecontract")

ON, SHADOW = Switch.Mode.ON.value, Switch.Mode.SHADOW.value
_ADVICE: dict[str | None, str] = {
    "row security": "It reads a table with row-level security. If its tenant and vary cover all "
    "that the policies depend on, set approved_by.",
    "view": "It reads a database view. Name the models behind the view in depends.",
}


class Workload:
    """What a contract's loads share within a process."""

    def __init__(self) -> None:
        self.permits = threading.Semaphore(config().MAX_CONCURRENT_LOADS)
        self.load_seconds = 0.0
        #: Misses stored in Redis since a time, to cap what random keys can add.
        self.negatives = (clock.NEVER, 0)


class BoundContract:
    """Holds until the database's catalog changes."""

    def __init__(
        self,
        source: Source,
        workload: Workload,
        database: Database,
        state: ConnectionState,
        previous: BoundContract | None,
    ) -> None:
        self.source, self.workload, self.database = source, workload, database
        self.catalog = catalog = database.catalog
        self.revision, self.follower = catalog.revision, database.follower
        self.plan: Plan = source.plan
        self.contract = contract = self.plan.contract
        self.counts = tallies.of(contract.label)
        self.schema = state.schema
        self.filters: Filters | None = None
        self._schemas: tuple[list[str], bool] | None = None
        self._has_blind_view = False
        if previous and previous.follower is self.follower:
            self._schemas, self.filters = previous._schemas, previous.filters
            self._has_blind_view = previous._has_blind_view
        if self._schemas is None and database.identity:
            tables = {watch.table for watch in self.plan.watches}
            self._schemas = state.dialect.describe(state.query, tables)
            self._has_blind_view = not contract.depends and _has_view(state, tables)
        schemas, row_security = self._schemas or ([], False)
        home = (catalog.prefix or "").removesuffix(".")
        #: Whether the data is a tenant's by the schema that it is in.
        self.per_schema = bool(self.schema) and (not schemas or any(s != home for s in schemas))
        # What is computed may draw on any contract, and so on any of the schema's tables.
        if self.schema is None or (self.schema and isinstance(source, ComputedSource)):
            self.per_schema = True
        #: Whether it may be one tenant's, by its schema or by the database that a router chose.
        self.is_partitioned = self.per_schema or _is_one_of_several(contract, database.alias)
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
        self.tenant_keys = lru_cache(maxsize=1_024)(self._tenant_keys)

        #: Why nothing can be cached, if so.
        self.obstacle: str | None = None
        if database.identity is None:
            self.obstacle = "no outbox"
        elif self.schema is None:
            self.obstacle = "unknown schema"
        elif row_security and not contract.approved_by:
            self.obstacle = "row security"
        elif self._has_blind_view:
            self.obstacle = "view"
        elif not (database.is_sandbox or self.plan.watches <= catalog.active):
            self.obstacle = "not listed yet"
        if self.obstacle in _ADVICE and not (previous and previous.obstacle == self.obstacle):
            logger.warning("%s isn't cached. %s", contract.label, _ADVICE[self.obstacle])

    @property
    def is_outdated(self) -> bool:
        return self.revision != self.catalog.revision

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

    def _tenant_keys(self, tenant: object, parameter: object) -> tuple[list[bytes], list[bytes]]:
        label = self.contract.label
        purges = [
            EVERYTHING,
            purge_key(label),
            purge_key(None, tenant),
            purge_key(label, tenant),
        ]
        watched = []
        for pinned in self.plan.dependencies.pinned:
            watched.append(pinned.watch.key())
            if pinned.parameters[:1] == (0,):
                watched.append(pinned.watch.key([canonical(parameter)]))
        return purges, watched


def _is_one_of_several(contract: Contract, alias: str) -> bool:
    """Whether a router might send the same read to another database, other than a replica."""
    if alias != DEFAULT_DB_ALIAS:
        return True  # The others may not have been added to the settings yet.
    model = contract.routed_by
    if not (model and router.routers):
        return False
    return any(
        other != alias
        and not given.get("TEST", {}).get("MIRROR")
        and router.allow_migrate_model(other, model)
        for other, given in connections.settings.items()
    )


def _has_view(state: ConnectionState, names: set[str]) -> bool:
    known = known_tables()
    if all(known[name].managed for name in names & known.keys()):
        return False
    with state.untracked(), state.connection.cursor() as cursor:
        listed = state.connection.introspection.get_table_list(cursor)
    return any(each.type == "v" and each.name.lower() in names for each in listed)
