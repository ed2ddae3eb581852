"""``stale_while_revalidate`` and ``stale_if_error``, and everything that ends them."""

from contextlib import contextmanager

import pytest
from django.db import DataError, OperationalError, connection, connections, transaction

from django_cachecontract import bypass, scope, tenant
from django_cachecontract.planning.dependency_keys import EVERYTHING, purge_key
from tests.app.models.resilience import Spare
from tests.harness import wait_until
from tests.harness.crowds import (
    advance,
    configure,
    crowd,
    events,
    in_thread,
    purge,
    read,
    rename,
    results,
    settle,
    waiters,
)

pytestmark = pytest.mark.stacks("postgres-redis", "postgres-embedded")


def purge_names(spare, contract):
    label = f"app.Spare.{contract}"
    return [
        purge_key(label, spare.shop_id, (spare.pk,)),
        purge_key(label, spare.shop_id),
        purge_key(None, spare.shop_id),
        purge_key(label),
        EVERYTHING,
    ]


@contextmanager
def revalidating(spare, loader):
    gate = loader.hold_next()
    pilot = in_thread(read, spare, "eager")
    gate.reached()
    yield gate
    results([pilot])


def read_that_waits(spare, gate, function=read):
    with waiters() as wait_for:
        waiter = in_thread(function, spare, "eager")
        wait_for(1)
    gate.open()
    return results([waiter])[0]


def test_whoever_loses_the_flight_gets_the_previous_value_at_once(spare, loader, how):
    read(spare, "eager")
    rename(spare)
    with revalidating(spare, loader) as gate:
        assert crowd(spare, 4, "eager", how) == ["old"] * 4
        gate.open()
    assert read(spare, "eager", how) == "new"
    assert (loader.count, events("eager")["stale:revalidating"]) == (2, 4)


@pytest.mark.stacks("postgres-redis")
def test_whoever_loses_the_lease_gets_the_previous_value_at_once(stack, spare, server_log, how):
    holder = stack.process()
    holder.call(settle)
    read(spare, "eager")
    rename(spare)
    server_log.restart()
    with server_log.loads_blocked():
        holder.start(read, spare, "eager")
        wait_until(lambda: server_log.loads)
        assert crowd(spare, 4, "eager", how) == ["old"] * 4
    assert holder.result() == read(spare, "eager", how) == "new"
    assert server_log.loads == 1


def test_revalidating_ends_at_max_stale(spare, loader):
    read(spare, "eager")
    rename(spare)
    advance(301)
    with revalidating(spare, loader) as gate:
        assert read_that_waits(spare, gate) == "new"


def test_revalidating_ends_at_a_purge(spare, loader):
    for name in purge_names(spare, "eager"):
        read(spare, "eager")
        rename(spare, name.hex())
        purge(name)
        with revalidating(spare, loader) as gate:
            assert read_that_waits(spare, gate) == name.hex()


def test_revalidating_never_hides_the_scopes_own_write(spare, loader):
    def write_and_read(spare, contract):
        with scope():
            rename(spare, "mine")
            return read(spare, contract)

    read(spare, "eager")
    rename(spare)
    with revalidating(spare, loader) as gate:
        assert read_that_waits(spare, gate, write_and_read) == "mine"


def test_a_failed_load_gives_the_previous_value_until_max_stale(spare, loader, how):
    read(spare), read(spare, "sturdy")
    rename(spare)
    loader.error = OperationalError()
    advance(200)
    assert read(spare, "sturdy", how) == "old"
    with pytest.raises(OperationalError):
        read(spare, "by_id", how)
    with pytest.raises(OperationalError), bypass():
        read(spare, "sturdy", how)
    advance(101)  # Serving it didn't make it any younger.
    with pytest.raises(OperationalError):
        read(spare, "sturdy", how)
    loader.error = None
    assert read(spare, "sturdy", how) == "new"
    assert [events("sturdy")[name] for name in ("stale:error", "load_errors")] == [1, 2]


def test_a_failed_load_never_hides_the_scopes_own_write(spare, loader, how):
    read(spare, "sturdy")
    loader.error = OperationalError()
    with scope():
        with transaction.atomic():
            rename(spare)
            with pytest.raises(OperationalError):
                read(spare, "sturdy", how)
        with pytest.raises(OperationalError):
            read(spare, "sturdy", how)
    assert read(spare, "sturdy", how) == "old"


def test_a_failed_load_never_hides_a_purge(spare, loader):
    for name in purge_names(spare, "sturdy"):
        loader.error = None
        read(spare, "sturdy")
        purge(name)
        loader.error = OperationalError()
        with pytest.raises(OperationalError):
            read(spare, "sturdy")


@pytest.mark.parametrize("through_redis", [False, True])
def test_a_failed_load_never_hides_an_inner_purge(stack, spare, loader, through_redis):
    def label():
        with tenant(spare.shop):
            return Spare.cached.label.get(0)

    for name in purge_names(spare, "by_id")[:2] + purge_names(spare, "by_id")[3:4]:
        loader.error = None
        before = label()
        if through_redis:
            stack.forget()
            label()
        rename(spare, name.hex())
        loader.error = OperationalError()
        assert label() == before
        purge(name)
        with pytest.raises(OperationalError):
            label()


def test_an_error_that_aborts_the_transaction_is_raised(spare):
    def fail_loads(execute, sql, params, many, context):
        return execute(
            *(("SELECT 1 / 0", ()) if "app_spare" in sql else (sql, params)), many, context
        )

    read(spare, "sturdy")
    rename(spare)
    with connection.execute_wrapper(fail_loads):
        assert read(spare, "sturdy") == "old"
        with pytest.raises(DataError), transaction.atomic():
            read(spare, "sturdy")


def test_a_deleted_row_is_an_answer_and_not_a_failure(spare):
    read(spare, "sturdy")
    Spare.objects.all().delete()
    with pytest.raises(Spare.DoesNotExist):
        read(spare, "sturdy")


def test_a_reader_with_no_permit_takes_a_stale_value(stack, spare, loader):
    configure(stack, MAX_CONCURRENT_LOADS=1)
    other = Spare.objects.create(shop=spare.shop, code="other")
    read(spare, "eager")
    rename(spare)
    with revalidating(other, loader) as gate:
        assert read(spare, "eager") == "old"
        gate.open()
    assert (events("eager")["stale:busy"], read(spare, "eager")) == (1, "new")


@contextmanager
def database_stopped(stack):
    stack.databases.server.stop()
    try:
        yield
    finally:
        stack.databases.server.start()
        connections.close_all()


@pytest.mark.parametrize("redis_too", [False, True])
def test_with_the_database_really_down(stack, spare, redis_too):
    own, purged = (Spare.objects.create(shop=spare.shop, code=code) for code in "ab")
    for row in (spare, own, purged):
        read(row, "sturdy"), read(row)
    purge(purge_names(purged, "sturdy")[0])
    rename(spare)
    with scope():
        rename(own)
        with database_stopped(stack):
            if redis_too and stack.redis:
                stack.redis.kill()
            # On the connection that was cut, on none, and in threads that never had one.
            assert read(spare, "sturdy") == "old"
            connection.close()
            advance(2)
            assert read(spare, "sturdy") == read(spare, "sturdy", "async") == "old"
            assert crowd(spare, 2, "sturdy") == ["old"] * 2
            for row, contract in [(spare, "by_id"), (own, "sturdy"), (purged, "sturdy")]:
                with pytest.raises(OperationalError):
                    read(row, contract)
            advance(300)
            with pytest.raises(OperationalError):
                read(spare, "sturdy")
    assert read(spare, "sturdy") == "new"


@pytest.mark.stacks("postgres-embedded")
def test_a_value_is_no_younger_than_the_cached_values_that_it_was_computed_from(
    stack, spare, loader
):
    with tenant(spare.shop):
        with scope():
            Spare.cached.by_id.get(spare.pk)
            stack.process().call(rename, spare)
            advance(100)
            assert Spare.cached.label.get(0) == ["old"]
        advance(201)
        loader.error = OperationalError()
        with pytest.raises(OperationalError):
            Spare.cached.label.get(0)
