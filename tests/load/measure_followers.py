"""The table of followers in docs/redis.md. On Linux: pytest -s tests/load/measure_followers.py

Each follower has a connection of its own, and sends the package's own commands on it. It counts the
words that it is sent in place of applying them, so that one process can play a thousand.
"""

import os
import resource
import socket
import time
from itertools import cycle, islice
from types import SimpleNamespace

import hiredis
import pytest

from django_cachecontract.backends.redis.client import RedisClient
from django_cachecontract.backends.redis.ledger import _SCRIPT, WORD, Ledger, new_holder, report_of
from django_cachecontract.conf import config
from tests.load.measure_limits import cpu_seconds

SECONDS, WRITES = 3, 5_000
#: Requests are sent in this many rounds a second.
ROUNDS = 250
#: Followers, each one's checks a second, and dependency keys per write.
CASES = [(100, 10, 5), (1_000, 10, 3), (1_000, 10, 5), (1_000, 10, 15)]


class Peer:
    """Sends without waiting, so that many peers' requests are in flight together."""

    def __init__(self, server, ledger):
        self.ledger, self.position, self.heard = ledger, ledger.catch_up().position, 0
        self.socket = socket.create_connection((server.host, server.port))
        self.reader = hiredis.Reader()

    def send(self, commands):
        self.socket.sendall(b"".join(map(hiredis.pack_command, commands)))

    def reply(self):
        while (reply := self.reader.gets()) is False:
            self.reader.feed(self.socket.recv(2**17))
        assert not isinstance(reply, Exception), reply
        return reply

    def start_check(self):
        self.send(self.ledger.check_commands(self.position))

    def finish_check(self):
        report = report_of(self.position, [self.reply() for _ in range(3)])
        news = report.news or self.ledger._news(self.position, report.position, b"")
        assert news or report.position == self.position, "It fell off the log."
        self.position, self.heard = report.position, self.heard + len(news or b"")

    def start_write(self, keys):
        ledger = self.ledger
        args = (
            b"deliver",
            os.urandom(keys * WORD),
            new_holder(),
            config().LEDGER_SIZE,
            new_holder(),
        )
        self.send([(b"EVALSHA", _SCRIPT.sha, len(ledger._keys), *ledger._keys, *args)])


def drain(ledger):
    start = ledger.begin_drain(exclusive=False)
    page = {"cursor": 1, "complete": True, "rewound": False, "unnumbered": []}
    assert ledger.finish_drain(start, SimpleNamespace(**page, settled=start.outbox_ids), ())


@pytest.mark.stacks("sqlite-redis")
@pytest.mark.parametrize(("count", "checks", "keys"), CASES)
def test_followers_keep_up(stack, count, checks, keys):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    ledger, pid = Ledger(RedisClient("default"), "measured"), stack.redis.process.pid
    drain(ledger)
    for _ in range(60):  # A full ledger.
        ledger.deliver(b"", [os.urandom(5_000 * WORD)], ())
    followers = [Peer(stack.redis, ledger) for _ in range(count)]
    writers = [Peer(stack.redis, ledger) for _ in range(WRITES // ROUNDS)]
    for peer in followers + writers:
        stack.callback(peer.socket.close)
    turns, began, used = cycle(followers), time.monotonic(), cpu_seconds(pid)
    for done in range(1, SECONDS * ROUNDS + 1):
        checking = list(islice(turns, count * checks // ROUNDS))
        for writer in writers:
            writer.start_write(keys)
        for follower in checking:
            follower.start_check()
        for writer in writers:
            writer.reply()
        for follower in checking:
            follower.finish_check()
        if done % ROUNDS == 0:
            drain(ledger)
        time.sleep(max(0, began + done / ROUNDS - time.monotonic()))
    took, used = time.monotonic() - began, cpu_seconds(pid) - used
    for follower in followers:
        follower.start_check()
        follower.finish_check()
    assert {follower.heard for follower in followers} == {SECONDS * WRITES * (keys + 1) * WORD}
    print(
        f"\n{count} followers, {checks} checks a second, {keys} keys a write: "
        f"{used / SECONDS:.0%} of Redis's thread at {WRITES} writes a second "
        f"(the load ran at {SECONDS * WRITES / took:.0f})",
        end="",
    )
