"""Fills Redis ahead of the traffic, newest rows first, at a pace that the database can bear."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from cachebox import LRUCache
from django.db import router
from django.db.models import QuerySet

from .. import clock
from ..context import detached, next_ticket
from ..declarations.model_terms import ModelContract
from ..declarations.plans import Key, rows_of
from ..declarations.tables import table_name
from ..reads.binding import ON, SHADOW
from ..reads.reader import reader_for
from ..stores.catalog import LISTING_DELAY
from ..stores.database import Database
from ..stores.link import link
from ..stores.transactions import Transaction
from .arguments import ContractReference, find_contracts, find_tenant
from .databases import OperationFailed, on_each
from .sampling import can_reload

#: Keys per second, and per query.
RATE, BATCH = 1_000, 200
_PAGE_ROWS, _REMEMBERED_KEYS = 2_000, 100_000


def chosen(contract: ContractReference | None, tenant: object = None) -> list[ModelContract]:
    """The contract that is named, or else all that can be warmed for this tenant."""
    if link() is None:
        raise OperationFailed("Warming fills Redis, and CACHECONTRACT['CACHE'] isn't django-redis.")
    named = find_contracts(contract)
    find_tenant(tenant, named[0] if contract is not None else None)
    found = [c for c in named if isinstance(c, ModelContract) and can_reload(c)]
    if contract is not None and not found:
        raise ValueError(f"{named[0].label} can't be warmed: its keys aren't all in the database.")
    return [each for each in found if each.scoped or tenant is None]


def warm(
    contract: ModelContract,
    tenant: object = None,
    *,
    rate: float = RATE,
    limit: int | None = None,
    progress: Callable[[int], object] = lambda rows: None,
) -> int:
    """Load the keys that aren't cached. Returns how many are now. ``progress`` counts rows."""
    if rate <= 0 or (limit is not None and limit < 1):
        raise ValueError("The rate and the limit must be positive.")
    warmed, size = 0, max(1, min(BATCH, int(rate)))
    for rows in sources(contract, tenant):
        for tenant_id, keys in _keys(contract, rows, progress):
            for start in range(0, len(keys), size):
                batch = keys[start : start + size][: limit and limit - warmed]
                began = clock.now()
                if _fill(contract, tenant_id, batch):
                    warmed += len(batch)
                    if warmed == limit:
                        return warmed
                    clock.sleep(max(0, began + len(batch) / rate - clock.now()))
    return warmed


def sources(contract: ModelContract, tenant: object = None) -> list[QuerySet[Any]]:
    """The rows whose keys to warm, in each database that has some."""
    tenant_id = find_tenant(tenant, contract)
    with detached(tenant_id):
        rows = contract.all_rows() if tenant_id is None else rows_of(contract, tenant_id)
        if contract.declaration.condition is not None:
            rows = rows.filter(contract.declaration.condition)
        home = router.db_for_write(contract.model)
    if tenant_id is not None or not (router.routers and contract.scoped):
        return [rows.using(home)]

    def has_table(database: Database, transaction: Transaction) -> bool:
        names = transaction.connection.introspection.table_names(include_views=True)
        return table_name(contract.model._meta.db_table) in map(table_name, names)

    # A router may give each tenant a database.
    return [rows.using(alias) for alias, found in on_each(has_table).items() if found]


def _keys(
    contract: ModelContract, rows: QuerySet[Any], progress: Callable[[int], object]
) -> Iterator[tuple[object, list[Key]]]:
    """Keys by tenant, a page of rows at a time, so that no cursor or lock is held between."""
    whose = [contract.tenant_lookup] if contract.scoped else []
    parts = [part.field.attname for part in contract.key_fields]
    every = rows.order_by("-pk").values_list("pk", *whose, *parts)
    seen: LRUCache[tuple[Any, ...], bool] = LRUCache(_REMEMBERED_KEYS)
    page = list(every[:_PAGE_ROWS])
    while page:
        by_tenant: defaultdict[object, list[Key]] = defaultdict(list)
        for row in page:
            if not seen.insert(row[1:], True) and not (whose and row[1] is None):
                by_tenant[row[1] if whose else None].append(row[1 + len(whose) :])
        yield from by_tenant.items()
        progress(len(page))
        page = list(every.filter(pk__lt=page[-1][0])[:_PAGE_ROWS])


def _fill(contract: ModelContract, tenant_id: object, keys: list[Key]) -> bool:
    """False for a tenant that a switch keeps away from the cache."""
    reader = reader_for(contract)
    for _ in range(3):
        with detached(tenant_id):
            access, transaction = reader.access()
            if access.mode in ("disabled", "canary"):
                return False
            database = access.binding.database
            if access.mode in (ON, SHADOW):
                reader.refresh(keys, within=0)
                database.prove(transaction, next_ticket(), contract.max_stale)
                if database.follower.stamp.position:
                    return True
        clock.sleep(LISTING_DELAY)  # A contract that was listed just now caches after this.
        database.refresh(transaction, 0)
    why = "Redis is out of reach" if access.mode in (ON, SHADOW) else access.mode
    raise OperationFailed(f"{contract.label} can't be warmed: {why}.")
