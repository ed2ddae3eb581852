"""Answers "no such row" from a Bloom filter, for keys that are probed at random.

A filter is a picture of one tenant's keys, stamped like any entry. It is never updated. Instead,
its "no" becomes an entry with the filter's stamp, which holds only if no change since has touched
that key. So it can't deny a row, and steps aside for exactly the keys that it can't vouch for.
"""

from __future__ import annotations

import logging
import threading
from array import array
from collections.abc import Hashable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from cachebox import LRUCache
from django import db
from django.db.models import Q, QuerySet
from django.db.transaction import atomic
from rbloom import Bloom

from .. import clock
from ..compat.queries import Compiled
from ..planning.dependency_keys import canonical
from ..planning.plans import QueryPlan
from .batch import BatchRead, KeyLookup
from .loading import may_hold_unseen_writes, moment_of_load

logger = logging.getLogger("django_cachecontract")

MAX_KEYS = 1_000_000
FALSE_POSITIVE_RATE = 0.002
#: A filter is built only after this many keys that it could have answered...
MISSES_BEFORE_BUILDING = 20
#: ...and built again only once the misses have cost about as much as reading its keys did.
KEYS_PER_MISS = 200
#: The wait, in misses, after a build that failed or found too many keys.
MISSES_BEFORE_RETRYING = 50_000
#: For all of one contract's filters in a process.
MAX_BYTES, MAX_TENANTS = 16 * 2**20, 10_000


class Filter(NamedTuple):
    digests: Bloom
    sequence: int
    expires: float


@dataclass(slots=True)
class Demand:
    #: Absent keys that no filter vouched for. A false positive is no reason to build again.
    unanswered: int
    threshold: int


def _size(_: Hashable, held: Filter) -> int:
    return 600 + held.digests.size_in_bits // 8


class Filters:
    """One contract's filters, by tenant."""

    def __init__(self) -> None:
        self.built: LRUCache[Hashable, Filter] = LRUCache(MAX_BYTES, getsizeof=_size)
        #: Outlasts an evicted filter, or large tenants would take turns to scan their tables.
        self.demands: LRUCache[Hashable, Demand] = LRUCache(MAX_TENANTS)
        self.building = threading.Lock()

    def demand(self, whose: Hashable) -> Demand:
        return self.demands.setdefault(whose, Demand(0, MISSES_BEFORE_BUILDING))


def _whose(batch: BatchRead) -> Hashable:
    return (
        batch.scoped_cache.partition_name,
        batch.scoped_cache.vary,
    )  # Row security may depend on either.


def _digest(stored_key: Iterable[object]) -> int:
    return hash(tuple(map(canonical, stored_key)))


def deny_absent(batch: BatchRead, wanted: list[KeyLookup]) -> None:
    filters, plan = batch.bound.filters, batch.bound.plan
    found = filters.built.get(_whose(batch)) if filters else None
    if filters is None or found is None or not batch.prove():
        return
    for each in wanted:
        parameters = plan.parameters(batch.request.connection, batch.scoped_cache.tenant, each.key)
        if _digest(parameters[1:]) in found.digests:
            continue
        entry = batch.new_entry(
            each,
            (),
            batch.dependency_keys_of(each),
            sequence=found.sequence,
            fresh_as_of=clock.NEVER,
        )
        entry.refresh_at = entry.expires = found.expires
        if batch.is_usable(entry):
            batch.events["filtered"] += 1
            batch.answer(each, entry, "process")
        else:
            filters.demand(_whose(batch)).unanswered += 1


def note_absent(batch: BatchRead, count: int) -> None:
    """Build a filter once enough loads have found nothing."""
    bound, plan, whose = batch.bound, batch.bound.plan, _whose(batch)
    # Where two spellings are one key, or a join decides, the keys' own names prove nothing.
    if not isinstance(plan, QueryPlan) or not plan.keys_have_one_spelling:
        return
    if any(not link.only_selected for link in plan.dependencies.linked):
        return
    filters = bound.filters = bound.filters or Filters()
    demand = filters.demand(whose)
    if whose not in filters.built:
        demand.unanswered += count
    if demand.unanswered < demand.threshold or not _sees_only_commits(batch):
        return
    if filters.building.acquire(blocking=False):
        try:
            demand.unanswered, demand.threshold = 0, MISSES_BEFORE_RETRYING
            filters.built.pop(whose, None)
            if built := _build(batch, plan):
                filters.built[whose], count = built
                demand.unanswered = 0
                demand.threshold = max(MISSES_BEFORE_BUILDING, count // KEYS_PER_MISS)
        finally:
            filters.building.release()


def _sees_only_commits(batch: BatchRead) -> bool:
    """Whether the keys that this connection reads are fit for other readers."""
    state = batch.state
    tables = {watch.table for watch in batch.bound.plan.watches}
    if state.by_hand:  # Django would commit it, in place of making a savepoint.
        return False
    if any(pending.change.table in tables for pending in state.pending):
        return False
    return not may_hold_unseen_writes(batch)


def _build(batch: BatchRead, plan: QueryPlan) -> tuple[Filter, int] | None:
    """The filter, and how many keys it holds."""
    contract, connection = plan.contract, batch.request.connection
    stamp, started = moment_of_load(batch)
    try:
        # The read already has its answer, and must not lose it to a statement timeout.
        with atomic(connection.alias) if batch.state.is_open else nullcontext():
            digests = _read_keys(batch, plan)
    except db.Error as error:
        if connection.needs_rollback:
            raise
        batch.events["filter_failures"] += 1
        logger.warning("%s has no existence filter: %s.", contract.label, type(error).__name__)
        return None
    batch.events["filter_builds"] += 1
    if stamp is None or len(digests) > MAX_KEYS:
        return None
    bloom = Bloom(max(len(digests), 1_000), FALSE_POSITIVE_RATE)
    bloom.update(digests)
    return Filter(bloom, stamp.sequence, started + contract.ttl), len(digests)


def _read_keys(batch: BatchRead, plan: QueryPlan) -> array[int]:
    """As digests, since a million rows as Python objects would dwarf ``PROCESS_MEMORY``."""
    contract, connection = plan.contract, batch.request.connection
    # Neither the manager nor the condition: what they let through can change with no write.
    rows: QuerySet[Any] = QuerySet(contract.model).order_by()
    if contract.scoped:
        rows = rows.filter(Q((contract.tenant_lookup, batch.scoped_cache.tenant)))
    columns = rows.values_list(*[part.field.attname for part in contract.key_fields])
    sql, digests = Compiled(columns[: MAX_KEYS + 1], connection).sql, array("q")
    with connection.cursor() as cursor:
        cursor.execute(sql.text, sql.bind(()))
        while keys := cursor.fetchmany(10_000):
            digests.extend(map(_digest, keys))
    return digests
