"""Warm-up and refresh-ahead."""

from unittest import mock

import pytest
from asgiref.sync import async_to_sync
from django.core.management import CommandError
from django.db import OperationalError, connection
from django.test import override_settings

from django_cachecontract import clock, tasks, tenant
from django_cachecontract.context import active_tenant
from django_cachecontract.operations import refreshing, warming
from testproject.shop.models import Shop
from tests.app.models.catalog import Pair
from tests.app.models.operations import Essay
from tests.app.models.resilience import Spare
from tests.harness import loads, wait_until
from tests.harness.factories import ShopFactory
from tests.load.shapes import spares
from tests.operations.helpers import (
    between_requests,
    command,
    events,
    is_cached,
    read,
    redis_bytes,
    warm,
)

with_redis = pytest.mark.stacks("sqlite-redis", "postgres-redis", "mariadb-redis")
on_postgres = pytest.mark.stacks("postgres-redis")
ROW, HOT, HOT_VALUE = "app.Essay.by_id", "app.Essay.hot", "app.Spare.hot"


def essays(count, shop=None):
    shop = shop or ShopFactory()
    Essay.objects.bulk_create(Essay(shop=shop, topic=f"topic {n % 3}") for n in range(count))
    return [(shop.pk, pk) for pk in Essay.objects.filter(shop=shop).values_list("pk", flat=True)]


def cached(label, keys):
    return [is_cached(label, *key) for key in keys]


@pytest.fixture
def pauses(monkeypatch):
    """Sleeping moves the clock, and takes no time."""
    slept, now = [], clock.now
    monkeypatch.setattr(clock, "sleep", slept.append)
    monkeypatch.setattr(clock, "now", lambda: now() + sum(slept))
    return slept


def failing_on(topic, error):
    def fail(execute, sql, params, *args):
        if topic in (params or ()):
            raise error
        return execute(sql, params, *args)

    return connection.execute_wrapper(fail)


@with_redis
def test_warming_serves_a_process_that_starts_later(stack):
    keys = essays(7) + essays(5)
    shop = keys[0][0]
    for number in (1, 2, 3):
        Pair.objects.create(shop_id=shop, number=number)
    with mock.patch.object(warming, "_PAGE_ROWS", 2):
        out = command("warm")
    for line in [f"{ROW}: 12 keys", "app.Essay.length: 6 keys", "app.Pair.by_id: 3 keys"]:
        assert line in out
    assert "translated" not in out

    reader = stack.process()
    assert all(reader.call(cached, ROW, keys))
    assert reader.call(read, "app.Essay.length", shop, "topic 0") == (3, True)
    assert reader.call(is_cached, "app.Pair.by_id", shop, shop, 1)
    assert reader.call(is_cached, "shop.Shop.directory", None)


@on_postgres
def test_warming_one_tenant_takes_batches_at_the_given_rate(stack):
    mine, theirs = essays(250), essays(2)
    with loads() as seen, mock.patch.object(clock, "sleep") as sleep:
        with mock.patch.object(clock, "now", return_value=clock.now()):
            command("warm", ROW, "--tenant", mine[0][0], "--rate", 100)
    assert [call.args[0] for call in sleep.call_args_list] == pytest.approx([1, 1, 0.5])
    assert len(seen) == 2 + 3  # Pages of keys, then loads.
    assert cached(ROW, [mine[0], mine[-1], *theirs]) == [True, True, False, False]


@on_postgres
def test_a_limit_keeps_the_newest_and_a_switch_is_obeyed(stack):
    keys = sorted(essays(5))
    assert tasks.warm(ROW, limit=2) == 2
    assert cached(ROW, keys) == [False, False, False, True, True]
    command("disable", ROW)
    assert "0 keys" in command("warm", ROW)


@on_postgres
def test_an_interrupted_warm_up_resumes_without_loading_again(stack):
    keys = sorted(essays(4))
    with mock.patch.object(clock, "sleep", side_effect=KeyboardInterrupt):
        with pytest.raises(CommandError, match="Interrupted") as raised:
            command("warm", ROW, "--rate", 2)
    assert raised.value.returncode == 130
    stack.forget()
    with loads() as seen:
        command("warm", ROW, "--limit", 2)
    assert len(seen) == 1  # The page of keys.
    assert cached(ROW, keys) == [False, False, True, True]


@on_postgres
def test_a_worker_that_has_the_entries_in_memory_refills_a_flushed_redis(stack):
    keys = essays(3)
    tasks.drain_outbox()
    assert tasks.warm(ROW) == 3
    stack.redis.flush()
    assert tasks.warm(ROW) == 3
    assert stack.process().call(cached, ROW, keys) == [True] * 3


@on_postgres
def test_what_is_cached_already_isnt_held_to_the_rate(stack, pauses):
    essays(3)
    assert tasks.warm(ROW) == 3
    pauses.clear()
    with loads() as seen:
        assert tasks.warm(ROW, rate=0.1) == 3
    assert (len(seen), pauses) == (2, [])  # Pages of keys.


@on_postgres
def test_what_redis_didnt_take_isnt_called_warm(stack):
    shop = ShopFactory()
    Spare.objects.create(shop=shop, code="small")
    Spare.objects.create(shop=shop, code="large", name="x" * 200)
    assert tasks.warm("app.Spare.small") == 1


@on_postgres
def test_a_key_that_cant_be_loaded_doesnt_stop_the_others(stack, caplog):
    essays(3)
    with failing_on("topic 1", ValueError("a secret")):
        assert tasks.warm("app.Essay.length") == 2
    assert "app.Essay.length" in caplog.text
    assert "secret" not in caplog.text
    assert events("app.Essay.length")["refresh_failed"] == 1


@on_postgres
def test_warming_stops_if_the_database_fails_or_no_key_loads(stack):
    essays(1)
    with failing_on("topic 0", ValueError()), pytest.raises(ValueError):
        tasks.warm("app.Essay.length")
    essays(2)
    with failing_on("topic 0", OperationalError()), pytest.raises(OperationalError):
        tasks.warm("app.Essay.length")


@on_postgres
def test_warming_stops_when_its_first_entries_expire(stack, pauses, caplog):
    essays(10)
    assert tasks.warm(ROW, rate=1 / 100) == 3  # The ttl is 300 seconds.
    assert "rate" in caplog.text


@on_postgres
def test_progress_moves_with_each_batch_and_adds_up_to_the_rows(stack, pauses):
    essays(7)
    for label, expected in [(ROW, [2, 2, 2, 1]), ("app.Essay.length", [2, 1, 4])]:
        steps = []
        warming.warm(*warming.chosen(label), rate=2, progress=steps.append)
        assert [step for step in steps if step] == expected


class DatabasePerTenant:
    def db_for_write(self, model, **hints):
        return "other" if model is Essay and active_tenant() == 999_999 else None


@pytest.mark.stacks("sqlite-redis")
def test_warming_and_auditing_follow_a_router_that_gives_tenants_databases(stack):
    stack.connect("other")
    keys = essays(1)
    Shop.objects.using("other").create(pk=999_999, slug="far")
    keys.append((999_999, Essay.objects.using("other").create(shop_id=999_999).pk))
    stack.enter_context(override_settings(DATABASE_ROUTERS=[f"{__name__}.DatabasePerTenant"]))
    assert "2 keys" in command("warm", ROW)
    stack.forget()
    assert "2 checked, 0 wrong" in command("audit", ROW, "--wait", 0)
    assert cached(ROW, keys) == [True, True]


@on_postgres
def test_warming_with_redis_down_says_so(stack):
    essays(1)
    stack.redis.kill()
    with mock.patch.object(clock, "sleep"), pytest.raises(CommandError, match="out of reach"):
        command("warm", ROW)
    with pytest.raises(CommandError, match="out of reach"):
        command("drain")


def make_hot(*keys, label=HOT):
    for key in keys:
        warm(label, *key)
        for _ in range(refreshing.HOT_HITS):
            read(label, *key)
    refreshing._last_look().due = 0
    between_requests()


@with_redis
def test_the_task_reloads_hot_keys_after_a_change_in_their_own_tenant(stack):
    (hot, cold), (foreign,) = essays(2), essays(1)
    reader = stack.process()
    reader.call(warm, HOT, *cold)
    reader.call(make_hot, hot, foreign)
    assert tasks.refresh_ahead() == 0

    Essay.objects.update(text="new")
    assert tasks.refresh_ahead() == 2
    assert events(HOT)["refreshed"] == events(HOT)["loaded_keys"] == 2
    for key, is_hit in [(hot, True), (foreign, True), (cold, False)]:
        value, was_cached = reader.call(read, HOT, *key)
        assert (value["text"], value["shop_id"], was_cached) == ("new", key[0], is_hit)
    assert tasks.refresh_ahead() == 0

    Essay.objects.update(text="lost task")
    assert [reader.call(read, HOT, *hot)[1] for _ in range(2)] == [False, True]


@on_postgres
def test_the_task_reloads_hot_keys_before_they_expire(stack):
    [key] = essays(1)
    stack.process().call(make_hot, key)
    client = stack.redis.client()
    [entry], [listing] = client.keys(f"*{HOT}:*"), client.keys("*hot:app*")
    assert 0 < client.ttl(listing) <= refreshing.HOT_SECONDS
    client.expire(entry, int(refreshing.LEAD) - 1)
    assert tasks.refresh_ahead() == 1
    assert client.ttl(entry) > 200


@on_postgres
@pytest.mark.parametrize("how", ["sync", "async"])
def test_a_key_is_hot_only_while_it_is_read(stack, pauses, how):
    [row], client = spares(ShopFactory(), 1), stack.redis.client()
    get = Spare.cached.hot.get if how == "sync" else async_to_sync(Spare.cached.hot.aget)

    def is_listed_after(reads):
        with tenant(row.shop_id):
            assert [get(row.pk) for _ in range(reads)] == ["old"] * reads
        pauses.append(refreshing.LOOK_SECONDS)
        between_requests()
        return bool(client.keys("*hot:app*"))

    warm(HOT_VALUE, row.shop_id, row.pk)
    assert is_listed_after(refreshing.HOT_HITS)
    client.delete(*client.keys("*hot:app*"))
    assert not is_listed_after(refreshing.HOT_HITS - 1)
    assert is_listed_after(refreshing.HOT_HITS)

    [listing] = client.keys("*hot:app*")
    [(entry, until)] = client.zrange(listing, 0, -1, withscores=True)
    client.zadd(listing, {entry: until - refreshing.HOT_SECONDS - 1})  # On Redis's clock.
    Spare.objects.update(name="new")
    assert tasks.refresh_ahead() == 0


@on_postgres
def test_the_list_of_hot_keys_is_capped(stack, monkeypatch):
    monkeypatch.setattr(refreshing, "MAX_HOT", 2)
    for key in essays(3):
        make_hot(key)
    client = stack.redis.client()
    assert client.zcard(*client.keys("*hot:app*")) == 2


@on_postgres
def test_a_hot_key_that_cant_be_loaded_doesnt_stop_the_others(stack):
    keys = [(row.shop_id, row.pk) for row in spares(ShopFactory(), 3)]
    stack.process().call(make_hot, *keys, label=HOT_VALUE)
    Spare.objects.update(name="new")
    Spare.objects.filter(pk=keys[1][1]).delete()
    assert tasks.refresh_ahead() == 2
    assert [read(HOT_VALUE, *key) for key in keys[::2]] == [("new", True)] * 2
    assert events(HOT_VALUE)["refresh_failed"] == 1


@on_postgres
def test_the_task_refills_redis_though_its_own_memory_has_the_entry(stack):
    [key] = essays(1)
    make_hot(key)
    client = stack.redis.client()
    [entry] = client.keys(f"*{HOT}:*")
    client.expire(entry, 10)
    assert tasks.refresh_ahead() == 1
    assert client.ttl(entry) > 200


@pytest.mark.stacks("sqlite-embedded")
def test_a_process_stops_reloading_for_itself_when_its_time_is_up(stack, pauses):
    keys = [(row.shop_id, row.pk) for row in spares(ShopFactory(), 5)]
    for key in keys * (1 + refreshing.HOT_HITS):
        warm(HOT_VALUE, *key)
    Spare.objects.update(name="new")

    def slowly(execute, sql, *args):
        pauses.append(60 * ("app_spare" in sql))
        return execute(sql, *args)

    with mock.patch.object(refreshing, "OWN_SECONDS", 100), connection.execute_wrapper(slowly):
        with loads() as seen:
            make_hot()
    assert len(seen) == 2


@on_postgres
def test_the_task_does_not_bring_back_what_was_erased(stack):
    [key] = essays(1)
    Essay.objects.update(text="secret")
    stack.process().call(make_hot, key)
    command("erase", "--tenant", key[0])
    assert tasks.refresh_ahead() == 0
    assert b"secret" not in redis_bytes(stack)


@pytest.mark.stacks("sqlite-embedded")
def test_without_redis_a_process_reloads_its_own_hot_keys(stack):
    hot, cold = essays(2)
    warm(HOT, *cold)
    make_hot(hot)
    for _ in range(refreshing.HOT_HITS):
        read(HOT, *hot)
    Essay.objects.update(text="new")
    with mock.patch.object(refreshing, "OWN_SECONDS", 60):
        make_hot()
        assert cached(HOT, [hot, cold]) == [True, False]
    assert read(HOT, *hot)[0]["text"] == "new"
    assert tasks.refresh_ahead() == 0


@on_postgres
def test_a_real_worker_runs_every_task_and_beat_refreshes(stack):
    [key], reader = essays(1), stack.process()
    worker = stack.celery()

    def call(task, *args):
        """Its result isn't stored, so it is read from the log."""
        done = f"{task.name}["
        before = worker.log.count(done)
        with mock.patch("celery.result.AsyncResult.get"):
            worker.call(task, *args)
        wait_until(lambda: worker.log.count(done) >= before + 2, task.name)
        return [line for line in worker.log.splitlines() if done in line][-1]

    assert call(tasks.warm, ROW, key[0]).endswith(": 1")
    assert reader.call(is_cached, ROW, *key)
    stack.raw_connection().execute("UPDATE app_essay SET text = 'outside'")
    assert call(tasks.audit, ROW).endswith(": 1")
    assert call(tasks.check_health).endswith(": False")

    reader.call(make_hot, key)
    Essay.objects.update(text="refreshed")
    wait_until(lambda: b"refreshed" in redis_bytes(stack), "a refresh", interval=0.1)
    assert reader.call(is_cached, HOT, *key)
    wait_until(lambda: "tasks.purge_edge" in worker.log)
    assert "raised" not in worker.log
