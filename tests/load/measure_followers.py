"""The table of followers in docs/redis.md. On Linux: pytest -s tests/load/measure_followers.py

Each follower has a connection of its own, and runs the package's own catch-up on it. It counts the
bytes that it is sent in place of applying them, so that one process can play a thousand.
"""

import os
import resource
import time
from types import SimpleNamespace

import pytest

from django_cachecontract.backends.redis.client import RedisClient
from django_cachecontract.backends.redis.ledger import WORD, Ledger, new_owner
from tests.load.measure_limits import cpu_seconds

SECONDS, WRITES = 4, 5_000
#: Followers, each one's checks a second, and dependency keys per write.
CASES = [
    (100, 10, 3),
    (100, 10, 10),
    (1_000, 5, 3),
    (1_000, 5, 10),
    (1_000, 10, 3),
    (1_000, 10, 10),
]


class SimulatedFollower:
    def __init__(self):
        self.ledger, self.heard = Ledger(RedisClient("default"), "measured"), 0
        self.position = self.ledger.catch_up().position

    def check(self):
        report = self.ledger.catch_up(self.position)
        self.position = report.position
        self.heard += len(report.news)  # It fails here if the follower has fallen off the log.


def drain(ledger):
    start = ledger.begin_drain(exclusive=False)
    page = {"cursor": 1, "complete": True, "rewound": False, "unnumbered": []}
    assert ledger.finish_drain(start, SimpleNamespace(**page, settled=start.outbox_ids), ())


@pytest.mark.stacks("sqlite-redis")
@pytest.mark.parametrize(("count", "checks", "keys"), CASES)
def test_followers_keep_up(stack, count, checks, keys):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    writer = Ledger(RedisClient("default"), "measured")
    drain(writer)
    for _ in range(60):  # A full ledger.
        writer.deliver(b"", [os.urandom(5_000 * WORD)], ())
    followers = [SimulatedFollower() for _ in range(count)]
    began, used, checked = time.monotonic(), cpu_seconds(stack.redis.process.pid), 0
    for written in range(1, SECONDS * WRITES + 1):
        writer.deliver(b"", [os.urandom(keys * WORD)], [new_owner()])
        while checked < written * count * checks // WRITES:
            followers[checked % count].check()
            checked += 1
        if written % WRITES == 0:
            drain(writer)
        if (early := began + written / WRITES - time.monotonic()) > 0.002:
            time.sleep(early)
    took, used = time.monotonic() - began, cpu_seconds(stack.redis.process.pid) - used
    for follower in followers:
        follower.check()
    assert {follower.heard for follower in followers} == {SECONDS * WRITES * (keys + 1) * WORD}
    print(
        f"\n{count} followers, {checks} checks a second, {keys} keys a write: "
        f"{used / SECONDS:.0%} of Redis's thread at {WRITES} writes a second "
        f"(the load ran at {SECONDS * WRITES / took:.0f})",
        end="",
    )
