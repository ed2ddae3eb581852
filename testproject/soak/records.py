"""What workers write down, and the verdict on it."""

import struct
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

MAX_STALE = 1.0
TENANTS, NUMBERS = range(1, 5), range(100)
#: The primary keys of the rows that are counted in.
TALLIES = range(1, 8_001)
#: The version that writers set in transactions that they then roll back.
UNCOMMITTED = -1


class Read(NamedTuple):
    began: float
    tenant: int
    number: int
    found_tenant: int
    found_number: int
    version: int
    #: The version that the reader's own scope wrote, or 0.
    written: int
    was_hit: bool


LAYOUT = struct.Struct("<d4h2i?")


def count_reads(directory):
    return sum(path.stat().st_size // LAYOUT.size for path in directory.glob("*.reads"))


def all_reads(directory):
    for path in directory.glob("*.reads"):
        data = path.read_bytes()
        yield from map(Read._make, LAYOUT.iter_unpack(data[: len(data) - len(data) % LAYOUT.size]))


@dataclass
class Verdict:
    reads: int = 0
    hits: int = 0
    replaced: int = 0
    worst_staleness: float = 0.0
    broken: Counter = field(default_factory=Counter)


def judge(reads, commits):
    """``commits`` gives the database's own commit time for each (tenant, number, version)."""
    verdict = Verdict()
    for read in reads:
        replaced = commits.get((read.tenant, read.number, read.version + 1), read.began)
        staleness = read.began - replaced
        verdict.reads += 1
        verdict.hits += read.was_hit
        verdict.replaced += staleness > 0
        verdict.worst_staleness = max(verdict.worst_staleness, staleness)
        verdict.broken["foreign"] += read[1:3] != (read.found_tenant, read.found_number)
        verdict.broken["uncommitted"] += read.version == UNCOMMITTED
        verdict.broken["missed an own write"] += 0 <= read.version < read.written
        verdict.broken["past the bound"] += staleness > MAX_STALE
    return verdict
