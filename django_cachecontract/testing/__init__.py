"""Helpers for the tests of a project that uses contracts. Caching works in tests without them."""

from .assertions import assert_hits, assert_misses, capture_reads
from .counters import fold_counters
from .events import deliver_events
from .faults import failing_cache, failing_loader
from .lifecycle import check_contract
from .time import advance_clock

__all__ = [
    "advance_clock",
    "assert_hits",
    "assert_misses",
    "capture_reads",
    "check_contract",
    "deliver_events",
    "failing_cache",
    "failing_loader",
    "fold_counters",
]
