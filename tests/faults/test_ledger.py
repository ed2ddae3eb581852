"""The ledger and a process's record of it, against the plain list of what was delivered."""

import os
import random
from unittest import mock

import pytest

from django_cachecontract import tallies
from django_cachecontract.backends.memory import memory
from django_cachecontract.backends.redis import ledger as module
from django_cachecontract.backends.redis.client import RedisClient, Script
from django_cachecontract.backends.redis.connection import RedisConnection
from django_cachecontract.backends.redis.ledger import LOG_WORDS, WORD, Ledger, split_keys
from django_cachecontract.freshness import invalidations, ledger_follower
from django_cachecontract.freshness.database import open_database
from django_cachecontract.planning.dependency_keys import ERASE, EVERYTHING
from django_cachecontract.reads import codec
from tests.app.models.resilience import Spare
from tests.harness import loads
from tests.harness.crowds import configure, drain, events, follows_redis, read, rename, settle

pytestmark = pytest.mark.stacks("sqlite-redis")
KEYS = [b"key %4d" % n for n in range(40)]


@pytest.fixture
def small_ledger(stack, monkeypatch):
    """Its log is cut every 16 words, and its index is set aside at 25 fields."""
    source = module._SCRIPT.source.replace(str(LOG_WORDS).encode(), b"16")
    monkeypatch.setattr(module, "_SCRIPT", Script(source))
    monkeypatch.setattr(module, "LOG_WORDS", 16)
    monkeypatch.setattr(module, "FIRST_READ_BYTES", 8 * WORD)
    configure(stack, LEDGER_SIZE=25)
    return Ledger(RedisClient("default"), "test")


@pytest.mark.parametrize("lossy", [False, True])
def test_it_answers_rightly_or_not_at_all(stack, small_ledger, lossy):
    ledger, client, chance = small_ledger, stack.redis.client(), random.Random(1)
    history, positions, saved, answered = [], [], ([], {}), set()

    for _ in range(400):
        keys = chance.sample(KEYS, chance.choice([0, 1, 1, 2, 3, 3, 35]))
        head = ledger.deliver(b"", keys, []).position
        assert head not in positions
        history.append((head, keys))
        positions.append(head)
        fate = chance.random() if lossy else 1
        if fate < 0.1:
            client.delete(chance.choice(sorted(client.keys("cc:{*"))))
        elif fate < 0.2:
            saved = history[:], {key: client.dump(key) for key in client.keys("cc:{*")}
        elif fate < 0.25:
            client.flushall()
            history = saved[0][:]
            for key, dump in saved[1].items():
                client.restore(key, 0, dump)

        position, wanted = chance.choice(positions[-12:]), chance.sample(KEYS, 3)
        places = [i for i, (each, _) in enumerate(history) if each == position]
        later = history[places[0] + 1 :] if places else []
        since = {key for _, keys in later for key in keys} if places else None
        report = ledger.catch_up(position)
        client.set("entry", codec.seal(b"entry", position, wanted, b""), ex=60)
        blob = ledger.fetch(b"", [b"entry"], 1, 0, 0)[1][0].blob
        changed = ledger.recheck(position, report.position, wanted)

        if report.news is not None:
            assert set(split_keys(report.news)) & set(KEYS) == since
        if isinstance(blob, bytes):
            assert since.isdisjoint(wanted)
        if changed is not None:
            assert changed >= (set(wanted) if since is None else since & set(wanted))
        if not lossy:
            words = sum(len(keys) + 1 for _, keys in later)
            assert report.news is not None or words >= 16
            assert changed is not None
            if words < 20:
                assert changed == since & set(wanted)
                assert isinstance(blob, bytes) == (not changed)
        answered |= {("news", report.news is None), ("entry", isinstance(blob, bytes))}
    assert len(answered) == 4
    assert client.strlen("cc:{test}:3:log") <= 2 * 16 * WORD


def test_a_process_never_spares_a_key_that_was_or_may_have_been_invalidated(monkeypatch):
    monkeypatch.setattr(invalidations, "MAX_RECENT", 12)
    known, chance, spared = invalidations.Invalidations(), random.Random(1), 0
    history = [(known.sequence, set())]
    for _ in range(3000):
        keys, fate = set(chance.sample(KEYS, 2)), chance.random()
        if fate < 0.05:
            kept = {EVERYTHING, *chance.sample(KEYS, 30)}
            known.forget_all_but(kept)
            keys = set(KEYS) - kept
        else:
            known.add(keys | {EVERYTHING} if fate < 0.07 else keys)
            keys = set(KEYS) if fate < 0.07 else keys
        history.append((known.sequence, keys))
        age, wanted = chance.randrange(min(20, len(history))), chance.sample(KEYS, 2)
        (since, _), *later = history[-age - 1 :]
        untouched = all(keys.isdisjoint(wanted) for _, keys in later)
        if known.spared(wanted, since):
            assert untouched
            spared += 1
        else:
            assert not untouched or age > 1
    assert spared > 600


def flood(*keys, count=LOG_WORDS):
    """Deliver more than the log holds, as another process would."""
    ledger = open_database("default")[0].follower.ledger
    ledger.deliver(b"", [*keys, os.urandom(count * WORD)], [])


@pytest.mark.parametrize("how", ["sync", "async"])
def test_a_process_that_is_far_behind_keeps_what_it_used_last(stack, spare, how, monkeypatch):
    monkeypatch.setattr(ledger_follower, "MAX_RECHECKED", 40)
    *old, changed, recent = Spare.objects.bulk_create(
        Spare(shop=spare.shop, code=n) for n in range(60)
    )
    settle(), drain()
    assert {read(row) for row in [*old, changed, recent]} == {"old"}
    other = stack.process()
    other.call(rename, changed), other.call(rename, old[0])
    flood(count=3 * LOG_WORDS)
    before, received, exchange = events(), [], RedisConnection.exchange

    def measured(*args):
        received.append(len(repr(replies := exchange(*args))))
        return replies

    with mock.patch.object(RedisConnection, "exchange", measured), loads() as seen:
        assert read(recent, how=how) == read(old[1], how=how) == "old"
    assert not seen
    assert sum(received) < 4 * module.FIRST_READ_BYTES
    assert (events() - before)["process"] == (events() - before)["redis"] == 1
    assert read(changed) == read(old[0]) == "new"
    assert tallies.project.events["fell_behind"] == 1


def test_an_erasure_reaches_a_process_that_is_far_behind(stack, spare):
    settle(), read(spare)
    flood(ERASE)
    open_database("default")[0].follower.catch_up_with_ledger()
    assert not list(memory().entries())


def test_a_process_that_the_whole_ledger_has_passed_stays_on_it(stack, spare):
    configure(stack, LEDGER_SIZE=100)
    settle(), read(spare)
    stack.process().call(rename, spare)
    flood(), flood(), flood()
    open_database("default")[0].follower.catch_up_with_ledger()
    assert follows_redis()
    assert read(spare) == "new"
