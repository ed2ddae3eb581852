"""Refresh-ahead: reloads hot entries before they expire, and after they change.

Each process lists the Redis keys of its hot entries, and a task reloads those that need it. Where
the task can't, as without Redis, the process reloads them itself between requests.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from functools import cache

from django import db

from .. import clock, tallies
from ..backends.connection_state import ConnectionState
from ..backends.memory import Entry
from ..backends.redis.breaker import RedisUnavailable
from ..backends.redis.client import redis_client
from ..backends.redis.ledger import Ledger
from ..conf import on_reset
from ..context import next_sequence
from ..contracts import registry
from ..contracts.contract import Contract
from ..freshness.database import Database
from ..freshness.listing import MAX_AGE
from ..reads.reloading import Reloaded, reload, report
from ..reads.scoped_cache import ScopedCache
from . import keyspace, sampling
from .databases import on_each
from .sampling import Specimen

#: An entry is hot for ``HOT_SECONDS`` after one process had ``HOT_HITS`` between two looks.
HOT_HITS, HOT_SECONDS, LOOK_SECONDS = 3, 60, 5.0
#: In one look, and in a contract's list.
MAX_HOT = 1_000
#: Entries are reloaded this many seconds before they expire, or at half their ``ttl``.
LEAD = 15.0
#: The most that a process spends on reloading for itself, at each look.
OWN_SECONDS = 0.05
#: Keys per query.
BATCH = 100


def contracts() -> dict[str, Contract]:
    every = registry.contracts().items()
    return {label: c for label, c in every if c.refresh_ahead and sampling.can_reload(c)}


def _lead(contract: Contract) -> float:
    return min(LEAD, contract.ttl / 2)


def _list_key(ledger: Ledger, contract: Contract) -> bytes:
    return ledger.slot_prefix + b"hot:" + contract.label.encode()


class _Look:
    def __init__(self) -> None:
        self.due = clock.NEVER
        #: By entry: when it expires, which tells it from its replacement, and its hits.
        self.hits: dict[Hashable, tuple[float, int]] = {}


_last_look = cache(_Look)
on_reset(_last_look.cache_clear)


def note_hot_entries(**kwargs: object) -> None:
    """A receiver for ``idle``."""
    look = _last_look()
    if clock.now() < look.due:
        return
    look.due = clock.now() + LOOK_SECONDS
    listed: defaultdict[tuple[Ledger, Contract], list[bytes]] = defaultdict(list)
    own = []
    for scoped_cache, state, specimens in _by_tenant(_hot_specimens(look)):
        if state.is_open:
            continue
        contract, ledger = scoped_cache.bound.contract, scoped_cache.follower.ledger
        if ledger and scoped_cache.follower.stamp.position and contract.may_store_keys:
            listed[ledger, contract] += [scoped_cache.redis_key(each.key_id) for each in specimens]
        else:
            own += [each for each in specimens if _needs_reloading(each, scoped_cache)]
    with suppress(RedisUnavailable):
        for (ledger, contract), keys in listed.items():
            _list(ledger, contract, keys)
    _reload(own, clock.now() + OWN_SECONDS)


def _by_tenant(
    specimens: Iterable[Specimen],
) -> Iterator[tuple[ScopedCache, ConnectionState, list[Specimen]]]:
    """Each contract's and tenant's, without those that this process doesn't cache."""
    groups: defaultdict[tuple[Contract, object], list[Specimen]] = defaultdict(list)
    for specimen in specimens:
        groups[specimen.contract, specimen.tenant].append(specimen)
    for group in groups.values():
        scoped_cache, state = group[0].open()
        ours = [each for each in group if each.belongs_to(scoped_cache)]
        if ours and scoped_cache.fills:
            yield scoped_cache, state, ours


def _needs_reloading(specimen: Specimen, scoped_cache: ScopedCache) -> bool:
    entry = specimen.found
    assert isinstance(entry, Entry)
    is_ending = clock.now() + _lead(specimen.contract) >= entry.refresh_at
    return is_ending or not specimen.is_served(scoped_cache)


def _hot_specimens(look: _Look) -> list[Specimen]:
    """Those of this process, hottest first."""
    if not (wanted := contracts()):
        return []
    before, look.hits, hot = look.hits, {}, []
    for tenant, entry in sampling.in_memory(wanted):
        if entry.hits >= HOT_HITS and not entry.absent:
            look.hits[id(entry)] = (entry.expires, entry.hits)
            expires, earlier = before.get(id(entry), (0, 0))
            if (recent := entry.hits - earlier * (expires == entry.expires)) >= HOT_HITS:
                hot.append((recent, tenant, entry))
    hot.sort(key=lambda each: each[0], reverse=True)
    return [sampling.from_entry(tenant, entry) for _, tenant, entry in hot[:MAX_HOT]]


def _redis_time(ledger: Ledger) -> int:
    return ledger.catch_up().now // 1_000_000


def _list(ledger: Ledger, contract: Contract, keys: list[bytes]) -> None:
    name, until = _list_key(ledger, contract), _redis_time(ledger) + HOT_SECONDS
    commands = [
        ("ZADD", name, *[part for key in keys for part in (until, key)]),
        ("EXPIRE", name, HOT_SECONDS),
        ("ZREMRANGEBYRANK", name, 0, -MAX_HOT - 1),
    ]
    # A full Redis refuses this, which costs a miss and is no reason to open the breaker.
    ledger.redis.pipeline(commands, strict=False)


def refresh(time_limit: float = float("inf")) -> int:
    """Reload the listed entries that have changed or will soon expire. Returns how many."""
    deadline = clock.now() + time_limit

    def refresh_database(database: Database, state: ConnectionState) -> int:
        count = 0
        database.prove(state, next_sequence(), MAX_AGE)
        with suppress(RedisUnavailable):
            for contract in contracts().values():
                count += _reload(_due(database, contract), deadline)
        return count

    return sum(on_each(refresh_database).values()) if redis_client() and contracts() else 0


def _due(database: Database, contract: Contract) -> list[Specimen]:
    ledger = database.follower.ledger
    if ledger is None:
        return []
    command = ("ZRANGE", _list_key(ledger, contract), _redis_time(ledger), "+inf", "BYSCORE")
    [hot] = ledger.redis.pipeline([command], strict=False)
    hot = [key for key in hot if key.startswith(ledger.entry_prefix)] if type(hot) is list else []
    fine = keyspace.valid_entries(database.follower, hot, _lead(contract))
    # An invalidated entry stays until it expires, and still knows its key.
    keys = [] if fine is None else [key for key in hot if key not in fine]
    blobs = ledger.redis.pipeline([("GET", key) for key in keys], strict=False)
    found = (sampling.from_blob(contract, *pair) for pair in zip(keys, blobs, strict=True))
    return [specimen for specimen in found if specimen]


def _reload(specimens: Iterable[Specimen], deadline: float) -> int:
    count = 0
    for _, _, group in _by_tenant(specimens):
        contract, errors = group[0].contract, []
        # A loader makes a query for each key, and the deadline is looked at between queries.
        size = 1 if getattr(contract, "loader", None) else BATCH
        for start in range(0, len(group), size):
            if clock.now() > deadline:
                break
            loaded, failed = _reload_batch(group[start : start + size])
            tallies.of(contract.label).events["refreshed"] += loaded
            count += loaded
            errors += failed
        report(contract, errors)
        if clock.now() > deadline:
            break
    return count


def _reload_batch(batch: list[Specimen]) -> Reloaded:
    contract, tenant, keys = batch[0].contract, batch[0].tenant, [each.key for each in batch]
    try:
        return reload(contract, tenant, keys, _lead(contract))
    except db.Error as error:
        return Reloaded(0, [error] * len(keys))
