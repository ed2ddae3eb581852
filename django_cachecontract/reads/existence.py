"""Answers "no such row" from a Bloom filter, for keys that are probed at random.

A filter is a picture of one tenant's keys, stamped like any entry. It is never updated. Instead,
its "no" becomes an entry with the filter's stamp, which holds only if no change since has touched
that key. So it can't deny a row, and steps aside for exactly the keys that it can't vouch for.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable
from dataclasses import dataclass

from cachebox import LRUCache
from django import db
from django.db.models import Q, QuerySet
from rbloom import Bloom

from .. import clock
from ..declarations.changes import canonical
from ..declarations.plans import QueryPlan
from ..internals.queries import Compiled
from .loading import may_hold_unseen_writes, moment_of_load
from .sources import run
from .wanted import Reading, Wanted

MAX_KEYS = 1_000_000
FALSE_POSITIVE_RATE = 0.002
#: A filter is built, or built again, only after this many keys that it could have answered.
MISSES_BEFORE_BUILDING = 20
#: For all of one contract's filters in a process.
MAX_BYTES = 16 * 2**20


@dataclass
class Filter:
    keys: Bloom | None = None
    tick: int = 0
    expires: float = clock.NEVER
    #: Absent keys that it couldn't vouch for. A false positive is no reason to build again.
    unanswered: int = 0
    #: Building again must not cost more than the misses that it saves.
    threshold: int = MISSES_BEFORE_BUILDING


def _size(_: Hashable, held: Filter) -> int:
    return 600 + (0 if held.keys is None else held.keys.size_in_bits // 8)


class Filters:
    """One contract's filters, by tenant."""

    def __init__(self) -> None:
        self.by_tenant: LRUCache[Hashable, Filter] = LRUCache(MAX_BYTES, getsizeof=_size)
        self.building = threading.Lock()


def _whose(reading: Reading) -> Hashable:
    return reading.access.shelf_name, reading.access.vary  # Row security may depend on either.


def deny_absent(reading: Reading, wanted: list[Wanted]) -> None:
    filters, plan = reading.binding.filters, reading.binding.plan
    found = filters.by_tenant.get(_whose(reading)) if filters else None
    if found is None or found.keys is None or not reading.prove():
        return
    for each in wanted:
        parameters = plan.parameters(reading.request.connection, reading.access.tenant, each.key)
        if tuple(map(canonical, parameters[1:])) in found.keys:
            continue
        entry = reading.new_entry(each, (), each.names, tick=found.tick, proof=clock.NEVER)
        entry.refresh_at = entry.expires = found.expires
        if reading.is_usable(entry):
            reading.events["filtered"] += 1
            reading.answer(each, entry, "process")
        else:
            found.unanswered += 1


def note_absent(reading: Reading, count: int) -> None:
    """Build a filter once enough loads have found nothing."""
    binding, plan = reading.binding, reading.binding.plan
    # Where two spellings are one key, or a join decides, the keys' own names prove nothing.
    if not isinstance(plan, QueryPlan) or not plan.keys_have_one_spelling:
        return
    if any(not link.only_selected for link in plan.dependencies.linked):
        return
    filters = binding.filters = binding.filters or Filters()
    found = filters.by_tenant.setdefault(_whose(reading), Filter())
    if found.keys is None:
        found.unanswered += count
    if found.unanswered < found.threshold or reading.transaction.pending:
        return
    if not may_hold_unseen_writes(reading) and filters.building.acquire(blocking=False):
        try:
            found.unanswered = 0
            filters.by_tenant[_whose(reading)] = _build(reading, plan)
        except db.Error:
            if reading.transaction.is_open:
                raise
        finally:
            filters.building.release()


def _build(reading: Reading, plan: QueryPlan) -> Filter:
    contract, connection = plan.contract, reading.request.connection
    stamp, started = moment_of_load(reading)
    # Neither the manager nor the condition: what they let through can change with no write.
    rows = QuerySet(contract.model).order_by()
    if contract.scoped:
        rows = rows.filter(Q((contract.tenant_lookup, reading.access.tenant)))
    columns = rows.values_list(*[part.field.attname for part in contract.key_fields])
    keys = run(connection, Compiled(columns[: MAX_KEYS + 1], connection).sql, ())
    reading.events["filter_builds"] += 1
    threshold = max(MISSES_BEFORE_BUILDING, len(keys) // 200)
    if stamp is None or len(keys) > MAX_KEYS:
        return Filter(threshold=threshold * 10)
    bloom = Bloom(max(len(keys), 1_000), FALSE_POSITIVE_RATE)
    bloom.update(tuple(map(canonical, key)) for key in keys)
    return Filter(bloom, stamp.tick, started + contract.ttl, threshold=threshold)
