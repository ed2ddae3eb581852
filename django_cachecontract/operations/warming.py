"""Fills Redis ahead of the traffic, newest rows first, at a pace that the database can bear."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from cachebox import LRUCache
from django.db import router
from django.db.models import QuerySet

from .. import clock
from ..backends.connection_state import ConnectionState
from ..backends.redis.client import redis_client
from ..context import detached, next_sequence
from ..contracts.model_contract import ModelContract
from ..exceptions import InvalidKey
from ..freshness.database import Database
from ..freshness.listing import LISTING_DELAY
from ..planning.plans import Key, rows_of
from ..planning.tables import table_name
from ..reads.reader import reader_for
from ..reads.reloading import reload, report
from . import keyspace
from .arguments import ContractReference, find_contracts, find_tenant
from .databases import OperationFailed, on_each
from .sampling import can_reload

logger = logging.getLogger("django_cachecontract")

#: Keys per second, and per query.
RATE, BATCH = 1_000, 200
_PAGE_ROWS, _REMEMBERED_KEYS = 2_000, 100_000


def chosen(contract: ContractReference | None, tenant: object = None) -> list[ModelContract]:
    """The contract that is named, or else all that can be warmed for this tenant."""
    if redis_client() is None:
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
    """Load the keys that Redis lacks. Returns how many it has now. ``progress`` counts rows."""
    if not rate > 0 or (limit is not None and limit < 1):
        raise ValueError("The rate and the limit must be positive.")
    warmed = tried = 0
    failure, deadline = None, clock.now() + contract.ttl
    for tenant_id, keys in _batches(contract, tenant, int(max(1, min(BATCH, rate))), progress):
        began, keys = clock.now(), keys[: limit and limit - tried]
        if began >= deadline:
            message = "%s: warming stopped, since its first entries have expired. Raise the rate."
            logger.warning(message, contract.label)
            break
        if (missing := _missing(contract, tenant_id, keys)) is None:
            continue
        warmed, tried = warmed + len(keys), tried + len(keys)
        if missing:
            errors = reload(contract, tenant_id, missing).errors
            report(contract, errors)
            failure = errors[0] if errors else failure
            warmed -= len(_missing(contract, tenant_id, missing) or ())
            clock.sleep(max(0, began + len(missing) / rate - clock.now()))
        if tried == limit:
            break
    if failure and not warmed:
        raise failure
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

    def has_table(database: Database, state: ConnectionState) -> bool:
        names = state.connection.introspection.table_names(include_views=True)
        return table_name(contract.model._meta.db_table) in map(table_name, names)

    # A router may give each tenant a database.
    return [rows.using(alias) for alias, found in on_each(has_table).items() if found]


def _batches(
    contract: ModelContract, tenant: object, size: int, progress: Callable[[int], object]
) -> Iterator[tuple[object, list[Key]]]:
    """Keys with their tenant. Rows are read by the page, so no cursor or lock is held between."""
    whose = [contract.tenant_lookup] if contract.scoped else []
    parts = [part.field.attname for part in contract.key_fields]
    for rows in sources(contract, tenant):
        every = rows.order_by("-pk").values_list("pk", *whose, *parts)
        seen: LRUCache[tuple[Any, ...], bool] = LRUCache(_REMEMBERED_KEYS)
        page = list(every[:_PAGE_ROWS])
        while page:
            by_tenant: defaultdict[object, list[Key]] = defaultdict(list)
            for row in page:
                if not seen.insert(row[1:], True) and not (whose and row[1] is None):
                    with suppress(InvalidKey):  # Such as overlong text, which no read can ask for.
                        key = contract.identify((row[1 + len(whose) :],))[0]
                        by_tenant[row[1] if whose else None].append(key)
            for tenant_id, keys in by_tenant.items():
                for start in range(0, len(keys), size):
                    yield tenant_id, (batch := keys[start : start + size])
                    progress(len(batch))
            progress(len(page) - sum(map(len, by_tenant.values())))
            page = list(every.filter(pk__lt=page[-1][0])[:_PAGE_ROWS])


def _missing(contract: ModelContract, tenant_id: object, keys: list[Key]) -> list[Key] | None:
    """The keys that Redis lacks. None for a tenant that a switch keeps away from the cache."""
    for _ in range(3):
        with detached(tenant_id):
            scoped_cache, state = reader_for(contract).open()
        if scoped_cache.is_switched_off:
            return None
        database = scoped_cache.bound.database
        if scoped_cache.fills:
            database.prove(state, next_sequence(), contract.max_stale)
            wanted = {scoped_cache.redis_key(contract.identify((key,))[1]): key for key in keys}
            if (held := keyspace.valid_entries(scoped_cache.follower, list(wanted))) is not None:
                return [key for redis_key, key in wanted.items() if redis_key not in held]
        clock.sleep(LISTING_DELAY)  # A contract that was listed just now caches after this.
        database.refresh(state, 0)
    why = "Redis is out of reach" if scoped_cache.fills else scoped_cache.bypass
    raise OperationFailed(f"{contract.label} can't be warmed: {why}.")
