"""The manual's sizing formula, against what Redis reports."""

import os

import pytest

from django_cachecontract import tallies, tenant
from django_cachecontract.conf import config
from django_cachecontract.freshness.database import open_database
from tests.harness.topologies import documented
from tests.load.shapes import SHAPES

pytestmark = pytest.mark.stacks("postgres-redis")


def predicted(**figures):
    figures = {"entries": 0, "stored_bytes": 0, "LEDGER_SIZE": 0} | figures
    return eval(documented("Sizing").partition("=")[2], figures)


@pytest.mark.parametrize("shape", SHAPES)
def test_entries(stack, spare, shape):
    reader, keys = SHAPES[shape](spare.shop)
    label, client = reader.contract.label, stack.redis.client()
    before = tallies.of(label).as_counter()
    with tenant(spare.shop):
        reader.get_many(keys)
    stored = tallies.of(label).as_counter() - before
    usages = sorted(map(client.memory_usage, client.keys(f"*:{label}:*")))[-len(keys) :]
    expected = predicted(entries=len(keys), stored_bytes=stored["stored_bytes"] / stored["stored"])
    expected -= predicted()
    assert sum(usages) <= expected <= 1.6 * sum(usages)


def test_the_ledger(stack, spare):
    ledger, client = open_database("default")[0].follower.ledger, stack.redis.client()
    size, usages = config().LEDGER_SIZE, []
    for _ in range(2 * size // 5000 + 1):
        ledger.deliver(b"", [os.urandom(8) for _ in range(5000)], [])
        usages.append(sum(map(client.memory_usage, client.keys("cc:{*"))))
    assert max(usages) <= predicted(LEDGER_SIZE=size) <= 1.6 * max(usages)
