"""Counts that can be added up, and the rates that follow from them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

import msgspec

Name = TypeVar("Name")

#: In a contract's place: the whole project.
PROJECT = ""
#: Only this many tenants and keys are kept, so storage doesn't grow with their number.
TOP = 10
TOP_SHAPES = 50
TIERS = ("memo", "process", "redis")
#: Reads that somebody sent to the database on purpose. They don't count against the hit rate.
EXCUSED = ("bypass:bypassed", "bypass:disabled", "bypass:canary", "bypass:shadow")
#: What the defences against stampedes and misses count, each with its title.
DEFENCES = {
    "coalesced": "Shared another thread's load",
    "lease_waits": "Waited for another process",
    "wait_timeouts": "Gave up waiting",
    "throttled": "Waited for a turn to load",
    "refreshed": "Refreshed in advance",
    "refresh_failed": "Failed refreshes",
    "written_through": "Written through",
    "filtered": "Answered by the existence filter",
    "filter_builds": "Existence filters built",
    "filter_failures": "Existence filters that failed",
    "negatives_capped": "Misses kept out of Redis",
    "undecodable": "Unreadable entries in Redis",
}


class Totals(NamedTuple):
    """The part of the figures that has columns of its own."""

    hits: int = 0
    miss: int = 0
    bypass: int = 0
    stale: int = 0
    excused: int = 0
    loaded_keys: int = 0
    load_micros: int = 0
    worst_stale: float = 0

    @property
    def reads(self) -> int:
        return self.hits + self.miss + self.bypass + self.stale

    @property
    def attempts(self) -> int:
        """The reads that the cache was allowed to answer."""
        # A flush can fall between a read's two counts, and so put them in different buckets.
        return self.reads - min(self.excused, self.bypass)

    @property
    def hit_rate(self) -> float | None:
        return self.hits / self.attempts if self.attempts else None

    @property
    def seconds_per_key(self) -> float | None:
        return self.load_micros / self.loaded_keys / 1e6 if self.loaded_keys else None


class Figures(msgspec.Struct, omit_defaults=True):
    #: Named as in ``tallies``.
    counts: dict[str, int] = {}
    #: The highest value seen: "stale" and "watermark" in seconds, "keys", "largest" in bytes.
    peaks: dict[str, float] = {}
    #: Reads by tenant, and by "digest tenant" for keys.
    tenants: dict[str, int] = {}
    keys: dict[str, int] = {}
    #: The counts of each shape of cached query, by its id.
    shapes: dict[str, dict[str, int]] = {}

    def __getitem__(self, name: str) -> int:
        return self.counts.get(name, 0)

    def add(self, other: Figures) -> None:
        add_counts(self.counts, other.counts)
        add_counts(self.tenants, other.tenants)
        add_counts(self.keys, other.keys)
        for shape, counts in other.shapes.items():
            add_counts(self.shapes.setdefault(shape, {}), counts)
        for name, value in other.peaks.items():
            self.note_peak(name, value)

    def note_peak(self, name: str, value: float) -> None:
        self.peaks[name] = max(value, self.peaks.get(name, 0))

    def trim(self) -> None:
        if len(self.tenants) > TOP:
            self.tenants = dict(ranked(self.tenants)[:TOP])
        if len(self.keys) > TOP:
            self.keys = dict(ranked(self.keys)[:TOP])
        if len(self.shapes) > TOP_SHAPES:
            busiest = sorted(self.shapes.items(), key=lambda item: -reads_of_shape(item[1]))
            self.shapes = dict(busiest[:TOP_SHAPES])

    def under(self, prefix: str) -> dict[str, int]:
        """The counts whose names start with ``prefix``, without it."""
        return {
            name.removeprefix(prefix): count
            for name, count in self.counts.items()
            if name.startswith(prefix)
        }

    def totals(self) -> Totals:
        count = self.counts.get
        return Totals(
            hits=sum([count(tier, 0) for tier in TIERS]),
            miss=count("miss", 0),
            bypass=count("bypass", 0),
            stale=count("stale", 0),
            excused=sum([count(reason, 0) for reason in EXCUSED]),
            loaded_keys=count("loaded_keys", 0),
            load_micros=count("load_micros", 0),
            worst_stale=self.peaks.get("stale", 0),
        )


def reads_of_shape(counts: Mapping[str, int]) -> int:
    return sum(count for name, count in counts.items() if not name.startswith("invalidated:"))


def add_counts(target: dict[str, int], more: Mapping[str, int]) -> None:
    for name, count in more.items():
        target[name] = target.get(name, 0) + count


def ranked(counts: Mapping[Name, int]) -> list[tuple[Name, int]]:
    return sorted(counts.items(), key=lambda item: -item[1])


def combined(parts: Iterable[Figures]) -> Figures:
    whole = Figures()
    for part in parts:
        whole.add(part)
    return whole


def encode(value: Figures | Mapping[str, Figures]) -> str:
    return msgspec.json.encode(value).decode()


decode = msgspec.json.Decoder(Figures).decode
decode_sample = msgspec.json.Decoder(dict[str, Figures]).decode
