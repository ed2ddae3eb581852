"""Switches, purges and erasure, as another process sees them."""

import time
from unittest import mock

import pytest
from django.core.management import CommandError
from django.db import transaction
from django.test import override_settings

from django_cachecontract.backends.memory import memory
from django_cachecontract.contracts import registry
from django_cachecontract.freshness.database import open_database
from django_cachecontract.models import ListedWatch, Outbox
from django_cachecontract.operations import controls
from django_cachecontract.planning.changes import Change
from django_cachecontract.planning.watches import Watch
from tests.app.models.operations import Author, Essay
from tests.harness import wait_until
from tests.harness.factories import ShopFactory
from tests.operations.helpers import command, events, is_cached, read, redis_bytes, warm

ROW, LIST = "app.Essay.by_id", "app.Essay.on_topic"
some = pytest.mark.stacks("sqlite-embedded", "postgres-redis")


def essay(**values):
    return Essay.objects.create(**{"shop": values.get("shop") or ShopFactory(), **values})


def test_a_switch_reaches_a_warm_process_and_enabling_serves_nothing_old(stack):
    one, reader = essay(), stack.process()
    reader.call(warm, ROW, one.shop_id, one.pk)
    reader.call(warm, LIST, one.shop_id, "topic")

    assert command("disable", ROW.upper()) == f"{ROW} is off.\nIts own switch says so.\n"
    assert [reader.call(is_cached, ROW, one.shop_id, one.pk) for _ in range(3)] == [False] * 3
    assert reader.call(is_cached, LIST, one.shop_id, "topic")

    Essay.objects.update(text="written while off")
    assert command("enable", ROW) == f"{ROW} is on.\n"
    assert reader.call(read, ROW, one.shop_id, one.pk)[0]["text"] == "written while off"
    assert reader.call(warm, ROW, one.shop_id, one.pk)["text"] == "written while off"


@some
def test_the_switch_for_all_overrules_one_contracts(stack):
    one, reader = essay(), stack.process()
    reader.call(warm, ROW, one.shop_id, one.pk)
    command("disable")
    assert "the switch for every contract is off" in command("enable", ROW)
    assert not any(reader.call(is_cached, ROW, one.shop_id, one.pk) for _ in range(2))
    command("enable")
    reader.call(warm, ROW, one.shop_id, one.pk)


@pytest.mark.stacks("postgres-redis")
@pytest.mark.parametrize("fault", ["kill", "pause"])
def test_switches_and_purges_work_with_redis_down(stack, fault):
    one, reader = essay(), stack.process()
    reader.call(warm, ROW, one.shop_id, one.pk)
    getattr(stack.redis, fault)()
    reader.call(warm, ROW, one.shop_id, one.pk)

    command("purge", ROW)
    assert [reader.call(is_cached, ROW, one.shop_id, one.pk) for _ in range(2)] == [False, True]
    command("disable")
    assert not any(reader.call(is_cached, ROW, one.shop_id, one.pk) for _ in range(2))


@pytest.mark.stacks("postgres-redis")
def test_a_switch_that_redis_never_heard_of_arrives_within_the_bound(stack):
    one, reader = essay(), stack.process()
    reader.call(warm, "app.Essay.prompt", one.shop_id, one.pk)
    stack.process(settings={"CACHES": {"default": NO_REDIS}}).call(command, "disable")
    time.sleep(1)
    assert not any(
        reader.call(is_cached, "app.Essay.prompt", one.shop_id, one.pk) for _ in range(2)
    )


NO_REDIS = {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}


def cached_tenants(essays):
    return {shop for shop, pk in essays if read(ROW, shop, pk) and is_cached(ROW, shop, pk)}


@some
def test_a_canary_is_the_same_tenants_in_every_process_and_only_grows(stack):
    essays = [(each.shop_id, each.pk) for each in (essay() for _ in range(40))]
    reader = stack.process()
    assert "for 30% of tenants" in command("canary", ROW, "--percent", "30%")
    few = reader.call(cached_tenants, essays)
    assert cached_tenants(essays) == few
    command("canary", ROW, "--percent", 70)
    assert set() < few < reader.call(cached_tenants, essays) < {shop for shop, _ in essays}
    command("canary", ROW, "--percent", 0)
    assert reader.call(cached_tenants, essays) == set()


@some
def test_shadow_mode_serves_the_database_and_counts_what_the_cache_would_have_done(stack):
    one, reader = essay(), stack.process()
    command("drain")  # A mismatch isn't counted while a waiting change could explain it.
    reader.call(warm, ROW, one.shop_id, one.pk)
    command("shadow", ROW)
    assert not any(reader.call(is_cached, ROW, one.shop_id, one.pk) for _ in range(3))
    counted = reader.call(events, ROW)
    assert (counted["shadow_hits"], counted.get("shadow_mismatches", 0)) == (3, 0)

    stack.raw_connection().cursor().execute("UPDATE app_essay SET text = 'outside'")
    assert reader.call(read, ROW, one.shop_id, one.pk)[0]["text"] == "outside"
    assert reader.call(events, ROW)["shadow_mismatches"] == 1


def still_cached(reads):
    found = {name for name, arguments in reads.items() if is_cached(*arguments)}
    for arguments in reads.values():
        warm(*arguments)
    return found


def test_a_purge_costs_only_what_it_names(stack):
    one = essay()
    second, foreign, shop = essay(shop=one.shop), essay(), one.shop_id
    reads = {
        "key": (ROW, shop, one.pk),
        "other key": (ROW, shop, second.pk),
        "other contract": (LIST, shop, "topic"),
        "other tenant": (ROW, foreign.shop_id, foreign.pk),
    }
    reader = stack.process()
    reader.call(still_cached, reads)
    for arguments, spared in [
        ([ROW, "--tenant", shop, "--key", one.pk], {"other key", "other contract", "other tenant"}),
        ([ROW, "--tenant", shop], {"other contract", "other tenant"}),
        ([ROW], {"other contract"}),
        (["--tenant", shop], {"other tenant"}),
        (["--all"], set()),
    ]:
        command("purge", *arguments)
        assert reader.call(still_cached, reads) == spared, arguments
    command("reset")
    assert reader.call(still_cached, reads) == set()


@pytest.mark.stacks("sqlite-embedded")
def test_a_switch_rolls_back_with_its_transaction(stack):
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        controls.set_switch(ROW, "OFF")
        raise ZeroDivisionError
    assert controls.switches() == {}


def test_controls_work_inside_a_test_case(db):
    one = essay()
    warm(ROW, one.shop_id, one.pk)
    controls.purge(ROW, one.shop, one)
    assert [is_cached(ROW, one.shop_id, one.pk) for _ in range(2)] == [False, True]
    controls.set_switch(None, "off")
    assert not is_cached(ROW, one.shop_id, one.pk)


class EssaysElsewhere:
    def db_for_write(self, model, **hints):
        return "other" if model._meta.app_label in ("app", "shop") else None

    db_for_read = db_for_write


@some
def test_every_database_gets_its_turn_even_if_one_fails(stack):
    stack.connect("other")
    stack.connect("twin", database="other")
    stack.enter_context(override_settings(DATABASE_ROUTERS=[f"{__name__}.EssaysElsewhere"]))
    one, reader = essay(), stack.process()
    reader.call(warm, ROW, one.shop_id, one.pk)
    command("purge", ROW)
    assert not reader.call(is_cached, ROW, one.shop_id, one.pk)
    assert Outbox.objects.using("other").filter(payload__contains="PURGE").count() == 1

    stack.connect("default", NAME="/missing/database")
    with pytest.raises(CommandError, match=r"(?s)Failed on the database 'default'.*on 'other'"):
        command("disable")
    assert not any(reader.call(is_cached, ROW, one.shop_id, one.pk) for _ in range(2))


def held_in_memory():
    return repr([entry.raw for _, entry in memory().entries()])


def outbox_text():
    return " ".join(Outbox.objects.values_list("payload", flat=True))


def test_erasing_a_tenant_removes_its_bytes_and_spares_other_tenants(stack):
    shop = ShopFactory(name="secret shop")
    one, kept = essay(shop=shop, topic="secret topic", text="secret"), essay(text="public")
    reader = stack.process()
    for arguments in [
        (ROW, shop.pk, one.pk),
        (LIST, shop.pk, "secret topic"),
        (LIST, shop.pk, "secret and absent"),
        ("app.Essay.first", shop.pk, "secret topic"),
        ("shop.Shop.directory", None),
        (ROW, kept.shop_id, kept.pk),
    ]:
        reader.call(warm, *arguments)
    assert "secret" in reader.call(held_in_memory)
    assert "secret" in outbox_text() or stack.vendor == "mariadb"  # It records no text.
    assert not stack.redis or b"secret" in redis_bytes(stack)

    command("erase", "--tenant", shop.pk)

    assert reader.call(is_cached, ROW, kept.shop_id, kept.pk) == bool(stack.redis)
    assert "secret" not in reader.call(held_in_memory)
    assert "secret" not in outbox_text()
    assert not stack.redis or b"secret" not in redis_bytes(stack)


@pytest.mark.stacks("postgres-redis")
def test_erasing_a_deleted_row_reaches_the_lists_and_joins_that_held_it(stack):
    author = Author.objects.create(name="secret name")
    one = essay(author=author, topic="a", text="secret text")
    shop, pk, author_pk = one.shop_id, one.pk, author.pk
    for label, key in [("signed", pk), ("on_topic", "a"), ("first", "a")]:
        warm(f"app.Essay.{label}", shop, key)
    warm("shop.Shop.directory", None)
    author.delete()
    one.delete()
    assert b"secret name" in redis_bytes(stack)

    command("erase", "APP.author", author_pk)
    assert b"secret name" not in redis_bytes(stack)
    assert b"secret text" in redis_bytes(stack)
    command("erase", "app.Essay", pk)
    assert b"secret text" not in redis_bytes(stack)
    assert is_cached("shop.Shop.directory", None)


@pytest.mark.stacks("sqlite-redis")
def test_erasing_a_row_takes_its_key_from_other_tables_changes(stack):
    shop = ShopFactory(pk=987_654_321)
    essay(shop=shop)
    assert str(shop.pk) in outbox_text()
    command("erase", "shop.Shop", shop.pk)
    assert str(shop.pk) not in outbox_text()


@pytest.mark.stacks("sqlite-redis")
def test_erasing_a_tenant_reaches_contracts_that_the_command_does_not_know(stack):
    shop = ShopFactory(name="secret shop")
    warm("shop.Shop.directory", None)
    with mock.patch.dict(registry.contracts(), clear=True):
        command("erase", "--tenant", shop.pk)
    assert b"secret" not in redis_bytes(stack)


@pytest.mark.stacks("sqlite-redis")
@pytest.mark.parametrize("verb", ["purge", "erase"])
def test_where_tenants_are_schemas_a_tenants_entries_are_the_shared_ones(stack, verb):
    warm("shop.Shop.directory", None)
    with mock.patch.multiple(registry, tenant_model=lambda: None, tenant_field=lambda: None):
        command(verb, "--tenant", "acme")
    assert not is_cached("shop.Shop.directory", None)


@pytest.mark.stacks("postgres-embedded")
def test_erasing_loses_no_invalidation(stack):
    kept, erased = essay(), essay()
    before = Outbox.objects.count()
    Essay.objects.filter(pk=kept.pk).update(text="new")
    watches = open_database("default")[0].catalog.watches
    command("erase", "--tenant", erased.shop_id)

    changes = [Change.decode(each.payload) for each in Outbox.objects.all()]
    assert len(changes) == before + 2
    [update] = [change for change in changes if change.verb == "UPDATE"]
    expected = {watch.key() for watch in watches["app_essay"] if watch.affected_by(["text"])}
    assert update.affected_keys(watches) == expected


@pytest.mark.stacks("postgres-redis")
def test_erasing_with_redis_down_fails_and_can_be_repeated(stack):
    one = essay(text="secret")
    warm(ROW, one.shop_id, one.pk)
    stack.redis.pause()
    with pytest.raises(CommandError, match="may still hold the data"):
        command("erase", "--tenant", one.shop_id)
    stack.redis.resume()
    stack.forget()
    command("erase", "--tenant", one.shop_id)
    assert b"secret" not in redis_bytes(stack)


def watch_authors():
    """Stands for a release with one more contract."""
    database, own = open_database("default")
    database.refresh(own)
    database.catalog.add_own([Watch("app_author", ("name",))])
    database.catalog.list_own(own)


@pytest.mark.stacks("postgres-redis")
def test_reset_unlists_the_watches_of_other_releases(stack):
    stack.process().call(watch_authors)
    listed = ListedWatch.objects.count()
    command("reset")
    assert ListedWatch.objects.count() == listed
    assert "Watches unlisted" in command("reset", "--unlist")
    assert not ListedWatch.objects.filter(definition__contains='"columns":["name"]').filter(
        definition__contains="app_author"
    )
    one = essay()
    wait_until(lambda: is_cached(ROW, one.shop_id, one.pk))
