"""Counts the keys that were read from the cache, and from the database."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from ..reads.events import Read, listening
from ..reads.outcomes import Outcome
from .targets import contract_of

HITS = (Outcome.MEMO, Outcome.PROCESS, Outcome.REDIS, Outcome.STALE)
MISSES = (Outcome.MISS, Outcome.BYPASS)


@contextmanager
def capture_reads(*contracts: object) -> Iterator[list[Read]]:
    """Collect every thread's reads of these contracts, or of all."""
    labels = {contract_of(target).label for target in contracts}
    reads: list[Read] = []

    def collect(read: Read) -> None:
        if not labels or any(each.label in labels for each in (read.contract, *read.others)):
            reads.append(read)

    with listening(collect):
        yield reads


def assert_hits(count: int, *contracts: object) -> AbstractContextManager[list[Read]]:
    """Fail unless exactly this many keys come from the cache in the block."""
    return _expect(int(count), "hits", HITS, contracts)


def assert_misses(count: int, *contracts: object) -> AbstractContextManager[list[Read]]:
    """Fail unless exactly this many keys come from the database in the block."""
    return _expect(int(count), "misses", MISSES, contracts)


def count_of(reads: list[Read], outcomes: tuple[str, ...]) -> int:
    return sum(read.outcomes.get(outcome, 0) for read in reads for outcome in outcomes)


@contextmanager
def _expect(
    expected: int, what: str, outcomes: tuple[str, ...], contracts: tuple[object, ...]
) -> Iterator[list[Read]]:
    __tracebackhide__ = True
    with capture_reads(*contracts) as reads:
        yield reads
    if (found := count_of(reads, outcomes)) != expected:
        lines = "".join(f"\n{n}. {describe(read)}" for n, read in enumerate(reads, 1))
        raise AssertionError(f"{found} cache {what}, {expected} expected. Reads:{lines or ' none'}")


def describe(read: Read) -> str:
    outcomes = ", ".join(f"{count} {outcome}" for outcome, count in read.outcomes.items())
    reasons = f" ({', '.join(read.reasons)})" if read.reasons else ""
    return f"{read.contract.label}: {outcomes}{reasons}"
