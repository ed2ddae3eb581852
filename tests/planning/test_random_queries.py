"""A warm reader against the plain ORM, for random queries after each of some random writes.

For a longer search, set CACHECONTRACT_SEED and CACHECONTRACT_EXAMPLES.
"""

import os
from collections import Counter

import pytest
from django.core.exceptions import FieldError
from django.db import DatabaseError
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from tests.planning import forum
from tests.planning.random_queries import Builder

SEED = int(os.environ.get("CACHECONTRACT_SEED", 1))
EXAMPLES = int(os.environ.get("CACHECONTRACT_EXAMPLES", 4))
READS, WRITES = 30, 15
briskly = settings(
    max_examples=EXAMPLES,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)


def some_reads(chance):
    """Reads that Django and this database accept."""
    builder, reads = Builder(chance), []
    while len(reads) < READS:
        try:
            (read := builder.read())()
        except (DatabaseError, FieldError, NotImplementedError, TypeError, ValueError):
            continue
        reads.append(read)
    return reads


@pytest.mark.stacks("sqlite-embedded", "postgres-redis", "mariadb-redis")
def test_a_warm_reader_gives_what_the_orm_does_after_every_write(stack):
    forum.start_caching(stack)
    counts = Counter()

    @seed(SEED)
    @briskly
    @given(st.randoms(use_true_random=True))
    def check(chance):
        forum.fill(chance)
        reads, last_write, before = some_reads(chance), "nothing", {}
        for _ in range(WRITES):
            for read in reads:
                expected, (found, was_hit) = read(), forum.from_cache(read)
                assert found == expected, f"{read} after {last_write}"
                counts["changed" if before.get(read, expected) != expected else "same"] += 1
                counts["hits"] += was_hit
                before[read] = expected
            last_write = forum.write(chance)

    check()

    # About one result in fifty changes with a write. Far fewer would mean that little was tested.
    assert counts["changed"] > counts["same"] / 250
    assert counts["hits"] > counts["same"] / 2
