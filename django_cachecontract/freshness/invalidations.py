"""The invalidations that this process has heard of, for judging the entries in its memory."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from ..context import next_sequence
from ..planning.dependency_keys import EVERYTHING

MAX_REMEMBERED = 100_000


class Invalidations:
    """Readers take no lock, so ``tick`` moves only after the names that it covers are in place."""

    def __init__(self) -> None:
        self.sequence = self._floor = next_sequence()
        self._latest: dict[bytes, int] = {}

    def add(self, names: Collection[bytes]) -> None:
        """One caller at a time."""
        sequence = next_sequence()
        if EVERYTHING in names:
            self._floor, self._latest = sequence, {}
        else:
            self._latest.update(dict.fromkeys(names, sequence))
        if len(self._latest) > MAX_REMEMBERED:
            # Forget the older half. Entries that weren't checked since then can't be trusted.
            self._floor = floor = sorted(self._latest.values())[-MAX_REMEMBERED // 2]
            self._latest = {name: at for name, at in self._latest.items() if at > floor}
        self.sequence = sequence

    def spared(self, names: Iterable[bytes], since: int) -> bool:
        """Whether none of the names was invalidated after tick ``since``."""
        latest = self._latest.get
        for name in names:
            if latest(name, 0) > since:
                return False
        return since >= self._floor
