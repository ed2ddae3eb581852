"""Answers "no such row" from a Bloom filter, for keys that are probed at random.

A filter is a picture of one tenant's keys at one sequence, and is never updated. Instead, its "no"
becomes an entry with the filter's sequence, which is valid only if no change since has touched that
key. So it can't deny a row, and steps aside for exactly the keys that it can't vouch for.
"""

from __future__ import annotations

import logging
from array import array
from collections.abc import Hashable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from cachebox import LRUCache
from django import db
from django.db.models import Q, QuerySet
from django.db.transaction import atomic

from .. import clock
from ..compat.connections import must_roll_back
from ..compat.queries import Compiled
from ..freshness.follower import Follower
from ..planning.dependency_keys import canonical
from ..planning.plans import QueryPlan
from .batch import BatchRead, Miss
from .entries import new_entry
from .outcomes import Outcome
from .rows import RowSource

logger = logging.getLogger("django_cachecontract")

MAX_KEYS = 1_000_000
#: A filter is built only after this many keys that it could have answered...
MISSES_BEFORE_BUILDING = 20
#: ...and built again only once the misses have cost about as much as reading its keys did.
KEYS_PER_MISS = 200
#: The wait, in misses, after a build that failed or found too many keys.
MISSES_BEFORE_RETRYING = 50_000
#: For this many seconds, one thread's build keeps the others from starting theirs.
BUILD_SECONDS = 30
#: For all of one contract's filters in a process.
MAX_BYTES, MAX_TENANTS = 16 * 2**20, 10_000


class Bloom:
    """Each digest sets five bits of one word. About one absent digest in 500 seems present."""

    def __init__(self, digests: array[int]) -> None:
        self.words = words = array("Q", [0]) * max(len(digests) // 3, 256)
        for digest in digests:
            words[(digest >> 30) % len(words)] |= _bits(digest)

    def __contains__(self, digest: int) -> bool:
        bits = _bits(digest)
        return self.words[(digest >> 30) % len(self.words)] & bits == bits


def _bits(n: int) -> int:
    return (
        1 << (n & 63)
        | 1 << (n >> 6 & 63)
        | 1 << (n >> 12 & 63)
        | 1 << (n >> 18 & 63)
        | 1 << (n >> 24 & 63)
    )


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
    return 600 + 8 * len(held.digests.words)


class Filters:
    """One contract's filters, by tenant."""

    def __init__(self) -> None:
        self.built: LRUCache[Hashable, Filter] = LRUCache(MAX_BYTES, getsizeof=_size)
        #: Outlasts an evicted filter, or large tenants would take turns to scan their tables.
        self.demands: LRUCache[Hashable, Demand] = LRUCache(MAX_TENANTS)
        #: When a thread began a build that is still running, as far as is known.
        self.building_since = clock.NEVER

    def demand(self, whose: Hashable) -> Demand:
        return self.demands.setdefault(whose, Demand(0, MISSES_BEFORE_BUILDING))


#: By follower, since a filter's sequence means nothing to another, and then by contract.
_filters: WeakKeyDictionary[Follower, dict[bytes, Filters]] = WeakKeyDictionary()


def _filters_of(batch: BatchRead) -> Filters:
    known, prefix = _filters.setdefault(batch.follower, {}), batch.bound.local_prefix
    return known.get(prefix) or known.setdefault(prefix, Filters())


def _whose(batch: BatchRead) -> Hashable:
    return batch.cache.partition_name, batch.cache.vary  # Row security may depend on either.


def _digest(stored_key: Iterable[object]) -> int:
    return hash(tuple(map(canonical, stored_key)))


def deny_absent(batch: BatchRead, misses: list[Miss]) -> list[Miss]:
    """Answer the keys that the filter knows to have no row. Returns the rest."""
    filters, context = _filters_of(batch), batch.context
    found = filters.built.get(_whose(batch))
    if found is None or not batch.prove():
        return misses
    plan = batch.bound.plan
    assert isinstance(plan, QueryPlan)
    for miss in misses:
        parameters = plan.parameters(context.connection, context.tenant, miss.key)
        if _digest(parameters[1:]) in found.digests:
            continue
        depends_on = batch.dependency_keys_of(miss.key, miss.id)
        entry = new_entry(batch.cache, (miss.key, miss.id), (), depends_on, found.sequence)
        entry.refresh_at = entry.expires = found.expires
        if batch.serve(miss.id, entry, Outcome.PROCESS):
            batch.events["filtered"] += 1
        else:
            filters.demand(_whose(batch)).unanswered += 1
    return [miss for miss in misses if miss.id not in batch.answers]


def note_absent(batch: BatchRead) -> None:
    """Build a filter once enough loads have found nothing."""
    count = sum(a.outcome is Outcome.MISS and a.entry.absent for a in batch.answers.values())
    plan, whose = batch.bound.plan, _whose(batch)
    # Where two spellings are one key, or a join decides, a key's dependency keys prove nothing.
    if not (count and isinstance(plan, QueryPlan) and plan.keys_have_one_spelling):
        return
    if plan.joins_can_hide_rows or not isinstance(batch.bound.source, RowSource):
        return
    filters = _filters_of(batch)
    demand = filters.demand(whose)
    if whose not in filters.built:
        demand.unanswered += count
    if demand.unanswered < demand.threshold or not _sees_only_commits(batch):
        return
    # Not a lock, which an interrupt could leave held. Two builds at once would only waste time.
    if clock.now() - filters.building_since < BUILD_SECONDS:
        return
    try:
        filters.building_since = clock.now()
        demand.unanswered, demand.threshold = 0, MISSES_BEFORE_RETRYING
        filters.built.pop(whose, None)
        if built := _build(batch, plan):
            filters.built[whose], count = built
            demand.unanswered = 0
            demand.threshold = max(MISSES_BEFORE_BUILDING, count // KEYS_PER_MISS)
    finally:
        filters.building_since = clock.NEVER


def _sees_only_commits(batch: BatchRead) -> bool:
    """Whether the keys that this connection reads are fit for other readers."""
    state = batch.state
    tables = {watch.table for watch in batch.bound.plan.watches}
    if state.by_hand:  # Django would commit it, in place of making a savepoint.
        return False
    if any(pending.change.table in tables for pending in state.pending):
        return False
    return not batch.may_hold_unseen_writes()


def _build(batch: BatchRead, plan: QueryPlan) -> tuple[Filter, int] | None:
    """The filter, and how many keys it holds."""
    contract, connection = plan.contract, batch.context.connection
    stamp, started = batch.bound.database.moment_of_load(batch.state)
    try:
        # The read already has its answer, and must not lose it to a statement timeout.
        with atomic(connection.alias) if batch.state.is_open else nullcontext():
            digests = _read_keys(batch, plan)
    except db.Error as error:
        if must_roll_back(connection):
            raise
        batch.events["filter_failures"] += 1
        logger.warning("%s has no existence filter: %s.", contract.label, type(error).__name__)
        return None
    batch.events["filter_builds"] += 1
    if stamp is None or len(digests) > MAX_KEYS:
        return None
    return Filter(Bloom(digests), stamp.sequence, started + contract.ttl), len(digests)


def _read_keys(batch: BatchRead, plan: QueryPlan) -> array[int]:
    """As digests, since a million rows as Python objects would dwarf ``PROCESS_MEMORY``."""
    contract, connection = plan.contract, batch.context.connection
    # Neither the manager nor the condition: what they let through can change with no write.
    rows: QuerySet[Any] = QuerySet(contract.model).order_by()
    if contract.scoped:
        rows = rows.filter(Q((contract.tenant_lookup, batch.cache.tenant)))
    columns = rows.values_list(*[part.field.attname for part in contract.key_fields])
    sql, digests = Compiled(columns[: MAX_KEYS + 1], connection).sql, array("q")
    with connection.cursor() as cursor:
        cursor.execute(sql.text, sql.bind(()))
        while keys := cursor.fetchmany(10_000):
            digests.extend(map(_digest, keys))
    return digests
