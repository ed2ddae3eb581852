"""Odd keys and amounts, erasing, and the servers that stand between us and the data."""

from decimal import Decimal, localcontext

import pytest
from django.core.management import call_command
from django.db import transaction

from django_cachecontract import tenant
from django_cachecontract.counters import controls
from django_cachecontract.models.counters import CounterStep
from tests.app.models.counted import Clip, Visitor
from tests.counters.tools import add, column, fold, total
from tests.harness import wait_until
from tests.harness.factories import ShopFactory
from tests.harness.topologies import Cluster, address, use_documented


def queued():
    return sorted(CounterStep.objects.values_list("problem", "amount"))


@pytest.mark.stacks("sqlite-embedded", "postgres-redis", "mariadb-redis")
def test_a_key_that_the_driver_refuses_blocks_nothing(clip):
    Visitor.objects.create(address="::1")
    for counter, real, absurd in [
        (Clip.cached.views, clip.pk, 2**63),
        (Visitor.cached.visits, "::1", "unknown"),
    ]:
        counter.add(absurd, 5)
        counter.add(real)
        assert counter.get_many([absurd, real]) == {real: 1}
    fold()
    assert (column(clip), Visitor.objects.get().visits) == (1, 1)
    assert queued() == [("gone", 5), ("gone", 5)]


@pytest.mark.stacks("postgres-redis")
def test_decimals_are_exact_whatever_the_context(clip):
    Clip.objects.update(tips=Decimal("1234.56"))
    with localcontext(prec=3):
        assert Clip.cached.tips.get(clip.pk) == Decimal("1234.56")
        Clip.cached.tips.add(clip.pk, "1111.11")
        fold()
    assert column(clip, "tips") == Decimal("2345.67")


@pytest.mark.parametrize("amount", ["1e9999999", "1e-9999999", "0.001", "sNaN"])
def test_a_wrong_decimal(amount):
    with pytest.raises(ValueError, match="at most 2 places"):
        Clip.cached.tips.add(1, amount)


@pytest.mark.stacks("sqlite-redis", "postgres-redis")
@pytest.mark.parametrize("whom", ["tenant", "row"])
def test_erasing_takes_the_adds_of_deleted_rows_and_no_others(clip, whom):
    doomed = Clip.objects.create(shop=clip.shop)
    Clip.cached.seats.add(doomed, 11)
    Clip.cached.seats.add(clip, 12)
    with tenant(ShopFactory()):
        Clip.cached.views.add(0, 13)
    fold()
    for each in (doomed, clip):
        add(each, "views")
        add(each, "plays")
    subject = ["--tenant", clip.shop_id] if whom == "tenant" else ["app.Clip", doomed.pk]
    doomed.delete()
    call_command("cachecontract", "erase", *map(str, subject), verbosity=0)
    fold()
    assert queued() == [("gone", 13), ("refused", 12)]
    assert (column(clip), column(clip, "plays")) == (1, 1)


def check_both_kinds(clip, other):
    for name in ("views", "plays"):
        add(clip, name)
        with transaction.atomic():
            add(clip, name)
        other.call(add, clip, name)
        assert total(clip, name) == 3
    assert queued() == [("", 1)] * 3  # The others are in Redis.
    assert {each.label: each.backlog for each in controls.status()}["app.Clip.plays"] == 1
    other.call(fold)
    fold()
    assert [column(clip), column(clip, "plays"), total(clip, "plays")] == [3, 3, 3]


@pytest.mark.stacks("postgres-pgbouncer")
def test_through_pgbouncer(clip, stack):
    check_both_kinds(clip, stack.process())


@pytest.mark.stacks("sqlite-redis")
def test_on_a_redis_cluster_whose_slot_moves(clip, stack):
    cluster = stack.enter_context(Cluster()).start()
    hosts = {f"node-{n + 1}.example.com:6379": address(cluster.nodes[n]) for n in range(2)}
    use_documented(stack, "Cluster", hosts)
    check_both_kinds(clip, stack.process())
    add(clip, "plays")
    [key] = cluster.holder_of("*cc-count:*open").ask("KEYS", "*cc-count:*open")
    steps = []
    cluster.move_slot(key, lambda: steps.append(add(clip, "plays")))

    def is_folded():  # The move may open the breaker for a moment.
        fold()
        return column(clip, "plays") >= 4 + len(steps)

    wait_until(is_folded, "every add", interval=0.1)
    add(clip, "plays")
    assert (queued(), total(clip, "plays")) == ([], 5 + len(steps))
