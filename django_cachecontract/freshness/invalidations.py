"""The invalidations that this process has heard of, for judging the entries in its memory."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from itertools import repeat

from ..context import next_sequence
from ..planning.dependency_keys import EVERYTHING

#: When this many keys have been heard, they replace the earlier lot, which is forgotten.
MAX_RECENT = 50_000


class Invalidations:
    """The sequence number of each dependency key's latest invalidation.

    Readers take no lock, so ``sequence`` moves only after the keys that it covers are in place.
    Those who change it must take turns.
    """

    def __init__(self) -> None:
        self.sequence = sequence = next_sequence()
        #: All that was heard after a sequence number, that number, what is known from before it,
        #: and the number up to which any other key may have been invalidated.
        self._known: tuple[dict[bytes, int], int, dict[bytes, int], int]
        self._known = ({}, sequence, {}, sequence)

    def add(self, keys: Collection[bytes]) -> None:
        if EVERYTHING in keys:
            return self.forget_all_but(())
        sequence = next_sequence()
        recent, start, _, _ = self._known
        recent.update(zip(keys, repeat(sequence)))
        if len(recent) > MAX_RECENT:
            self._known = ({}, sequence, recent, start)
        self.sequence = sequence
        return None

    def forget_all_but(self, keys: Iterable[bytes]) -> None:
        """Count every other key as invalidated now."""
        sequence = next_sequence()
        recent, _, earlier, floor = self._known
        kept = {key: recent.get(key) or earlier.get(key, floor) for key in keys}
        self._known = ({}, sequence, kept, sequence)
        self.sequence = sequence

    def spared(self, keys: Iterable[bytes], since: int) -> bool:
        """Whether none of the keys was invalidated after the sequence number ``since``."""
        recent, start, earlier, floor = self._known
        if since < start:
            keys = (EVERYTHING, *keys)
            for key in keys:
                if earlier.get(key, floor) > since:
                    return False
        for key in keys:  # noqa: SIM110 (a generator would double the time)
            if key in recent and recent[key] > since:
                return False
        return True
