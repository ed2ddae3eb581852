"""One read's dealings with Redis: the entries that it fetches, its leases, and what it stores.

A fetch leases each key that Redis lacks, in the same round trip. So whoever makes a ``RedisTier``
must call ``release()`` in the end, and may call it any number of times.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from .. import clock
from ..backends.memory import Entry
from ..backends.redis.ledger import Found, new_holder
from ..compat.interrupts import is_interruption
from ..conf import on_reset
from ..context import next_sequence
from ..planning.plans import Key
from . import codec, entries
from .bound_contract import BoundContract
from .scoped_cache import KeyAndId, ScopedCache

#: Each process adds at most this many empty results to Redis, per contract and ``negative_ttl``.
MAX_SHARED_NEGATIVES = 10_000
#: Drawn once in each process, since a system call for each read would show.
_first_holder = lru_cache(new_holder)
on_reset(_first_holder.cache_clear)


class RedisTier:
    #: Identifies this read as a lease's holder.
    holder = 0
    #: The keys in Redis that it may hold leases on.
    leased: Sequence[bytes] = ()
    #: When the latest fetch began, and the sequence at which its entries were valid. If that is 0,
    #: nothing in the replies can be trusted, but their leases must still be released.
    fetched_at, sequence = clock.NEVER, 0
    _bound: BoundContract | None = None
    _replies: Sequence[Found] = ()
    #: Loaded entries that are yet to be sent: key, bytes and milliseconds to live.
    _unsent: list[tuple[bytes, bytes, int]] | None = None

    def __init__(self) -> None:
        #: The keys of the latest fetch, by id.
        self._keys: dict[Key, bytes] = {}

    def fetch_one(self, cache: ScopedCache, key: KeyAndId) -> Entry | None:
        """The entry, if it can be served as a hit in memory is: with no database connection.

        Going round the batch and its connection takes a quarter off such a read.
        """
        key_id = key[1]
        replies = self.fetch(cache, [key_id])
        if not (replies and self.sequence and cache.get_ready(key_id, False)):
            return None
        entry = self.entry_in(cache, key, replies[0])
        if entry is None or not cache.is_valid(entry, cache.now):
            return None
        entry.fresh_as_of = cache.fresh_as_of
        cache.keep_in_memory(key_id, entry)
        return entry

    def fetch(self, cache: ScopedCache, ids: Sequence[Key], min_ttl: float = 0) -> Sequence[Found]:
        """A reply for each key, or none at all if this process isn't following Redis.

        If ``fetch_one()`` has already leased the key, its reply is used, and Redis isn't asked.
        """
        bound, earlier = cache.bound, self._bound
        known = self._keys if bound is earlier else {}
        ids = ids if cache.follower.stamp.position else ()
        keys = [known.get(key_id) or cache.redis_key(key_id) for key_id in ids]
        if earlier and self.leased:
            # Giving the lease up and asking again would look to others like a load that failed.
            if keys == self.leased and bound.follower is earlier.follower and not min_ttl:
                self._bound = bound
                return self._replies
            self.release()
        self._bound, self._keys = bound, dict(zip(ids, keys, strict=True))
        if not keys:
            return ()
        self.fetched_at = clock.now()
        self.holder = holder = _first_holder() + next_sequence()
        # Assume that we get every lease, so that an interrupt before the reply releases them.
        self.leased = keys
        fetched = cache.follower.fetch(keys, holder, bound.workload.lease, min_ttl)
        self.sequence, self._replies = fetched or (0, ())
        self.leased = [keys[at] for at, found in enumerate(self._replies) if found.holder == holder]
        return self._replies

    def entry_in(self, cache: ScopedCache, key: KeyAndId, found: Found) -> Entry | None:
        """None if the reply holds no entry that this process can read."""
        if not (found.blob and (unsealed := codec.unseal(self._keys[key[1]], found.blob))):
            return None
        depends_on, raw, load_seconds, _ = unsealed
        try:
            entry = entries.new_entry(cache, key, raw, depends_on, self.sequence)
        except Exception as error:  # A loader's result may need another release's classes.
            if is_interruption(error):
                raise
            return None
        lifetime = min(found.milliseconds_left / 1000, entries.ttl_of(cache, entry))
        entries.set_expiry(entry, self.fetched_at + lifetime, load_seconds)
        return entry

    def store(self, bound: BoundContract, entry: Entry, body: bytes, position: bytes) -> None:
        """Have the next ``release()`` send an entry that was loaded after a fetch of its key."""
        key, left = self._keys.get(entry.id), int((entry.expires - clock.now()) * 1000)
        if key and bound is self._bound and left > 0 and _has_room(bound, entry):
            self._unsent = self._unsent or []
            self._unsent.append((key, codec.seal(key, position, entry.dependency_keys, body), left))

    def release(self) -> None:
        """Send what was loaded, and give up the leases."""
        if (self.leased or self._unsent) and (bound := self._bound) and bound.follower.ledger:
            failed = bound.counts.note_failed_stores
            bound.follower.ledger.store(self._unsent or (), self.leased, self.holder, failed)
            self.leased, self._unsent = (), None


def _has_room(bound: BoundContract, entry: Entry) -> bool:
    """Caps what made-up keys can add. An empty list is as easily made up as a missing row."""
    if entry.raw != ():
        return True
    now, (since, count) = clock.now(), bound.workload.negatives
    if now - since > bound.terms.negative_ttl:
        since, count = now, 0
    bound.workload.negatives = (since, count + 1)
    if count >= MAX_SHARED_NEGATIVES:
        bound.counts.events["negatives_capped"] += 1
    return count < MAX_SHARED_NEGATIVES
