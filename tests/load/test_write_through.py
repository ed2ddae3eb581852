"""A commit refills its rows' entries, by an ordinary load that a later write invalidates."""

from contextlib import suppress

import pytest
from asgiref.sync import async_to_sync
from django.db import OperationalError, connection, router, transaction

from django_cachecontract import scope, tallies, tenant
from django_cachecontract.backends.memory import memory
from django_cachecontract.reads import write_through
from tests.app.models.resilience import Band, FirmTariff, Quote, QuoteNote, Tariff
from tests.harness.crowds import in_thread, read, results, settle
from tests.operations.helpers import command


def prices(quote):
    with scope(), tenant(quote.shop_id):
        by_id, by_day = Quote.cached.by_id, Quote.cached.by_day
        return {by_id.get(quote.pk).price, by_day.get(quote.symbol, quote.day).price}


def reprice(quote, price):
    Quote.objects.filter(pk=quote.pk).update(price=price)


@pytest.fixture
def quote(spare):
    return Quote.objects.create(shop=spare.shop, symbol="ABC")


@pytest.mark.stacks("postgres-redis", "sqlite-embedded", "mariadb-redis")
def test_the_read_after_each_kind_of_write_is_a_hit(quote, loader):
    def in_a_transaction():
        with transaction.atomic():
            reprice(quote, 0)
            reprice(quote, 5)

    def save(price, save=quote.save):
        quote.price = price
        save()

    writes = [
        lambda: None,
        lambda: save(2),
        lambda: save(3, async_to_sync(quote.asave)),
        lambda: reprice(quote, 4),
        in_a_transaction,
    ]
    for price, write in enumerate(writes, 1):
        write()
        loader.queries.clear()
        assert (prices(quote), loader.count) == ({price}, 0)
    assert connection.get_autocommit()


@pytest.mark.stacks("postgres-redis")
def test_the_next_read_in_another_process_is_a_hit(stack, quote, server_log):
    reader = stack.process()
    reader.call(settle)
    quote.symbol, quote.price = "XYZ", 2
    quote.save()
    server_log.restart()
    assert (reader.call(prices, quote), server_log.loads) == ({2}, 0)


@pytest.mark.stacks("postgres-redis", "sqlite-embedded")
def test_a_tenant_that_is_reached_by_a_join(quote, loader):
    note = QuoteNote.objects.create(quote=quote)
    QuoteNote.objects.filter(pk=note.pk).update(text="new")
    loader.queries.clear()
    with tenant(quote.shop_id):
        assert (QuoteNote.cached.by_id.get(note.pk).text, loader.count) == ("new", 0)


@pytest.mark.stacks("postgres-redis")
def test_a_slow_refill_cant_bring_back_what_a_later_write_replaced(stack, quote, loader):
    reader = stack.process()
    gate = loader.hold_next()
    slow = in_thread(reprice, quote, 2)
    gate.reached()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(write_through, "MAX_ROWS", 0)  # Or it would wait for the slow one.
        reprice(quote, 3)
    gate.open()
    results([slow])
    assert reader.call(prices, quote) == prices(quote) == {3}


@pytest.mark.stacks("postgres-redis", "sqlite-embedded")
def test_a_rollback_refills_nothing_and_a_failed_refill_fails_no_write(quote, loader):
    with suppress(ZeroDivisionError), transaction.atomic():
        reprice(quote, 2)
        raise ZeroDivisionError
    assert (prices(quote), loader.count) == ({1}, 0)
    loader.error = OperationalError()
    reprice(quote, 3)
    loader.error = None
    assert prices(quote) == {3}


@pytest.mark.stacks("postgres-redis")
def test_a_large_write_refills_nothing(quote, loader):
    Quote.objects.bulk_create(Quote(shop=quote.shop, symbol=n) for n in range(51))
    assert loader.count == 0


@pytest.mark.stacks("postgres-redis")
def test_a_row_that_a_transaction_writes_often_counts_once(quote, loader):
    with transaction.atomic():
        for price in range(61):
            reprice(quote, price)
    assert loader.count == 2
    assert (prices(quote), loader.count) == ({60}, 2)


@pytest.mark.stacks("postgres-redis")
def test_a_write_to_a_parents_table_refills_the_child(spare, loader):
    firm = FirmTariff.objects.create(shop=spare.shop, code="abc", weight=1)
    Tariff.objects.update(price=2)
    loader.queries.clear()
    with tenant(spare.shop):
        assert (FirmTariff.cached.firm.get(firm.pk).price, loader.count) == (2, 0)


@pytest.mark.stacks("postgres-redis", "sqlite-embedded", "mariadb-redis")
def test_keys_that_a_change_cant_spell(spare, loader):
    Tariff.objects.create(shop=spare.shop, code="abc", weight="1.5")
    Tariff.objects.update(price=2)
    loader.queries.clear()
    with tenant(spare.shop):
        found = Tariff.cached.by_code.get("abc"), Tariff.cached.by_weight.get("1.50")
    assert ([tariff.price for tariff in found], loader.count) == ([2, 2], 0)


@pytest.mark.stacks("postgres-redis")
def test_rows_that_werent_written_arent_loaded(spare):
    bands = Band.objects.bulk_create(Band(shop=spare.shop, weight=n) for n in range(600))
    Band.objects.filter(pk=bands[-1].pk).update(price=2)
    assert tallies.of("app.Band.by_weight").events["loaded_keys"] <= 1


@pytest.mark.stacks("postgres-redis")
def test_a_disabled_contract_costs_the_writer_nothing(quote, loader):
    command("disable", "app.Quote.by_id")
    loader.queries.clear()
    reprice(quote, 2)
    assert loader.count == 1


@pytest.mark.stacks("postgres-redis")
def test_a_failure_is_counted_and_logged_without_its_values_and_spares_other_contracts(
    quote, loader, caplog
):
    loader.hold_next().fail(OperationalError("a secret key"))
    reprice(quote, 2)
    failed, spared = (tallies.of(f"app.Quote.{name}").events for name in ("by_day", "by_id"))
    assert (failed["refresh_failed"], spared["written_through"]) == (1, 2)
    assert "app.Quote.by_day" in caplog.text
    assert "secret" not in caplog.text


@pytest.mark.stacks("sqlite-redis")
def test_a_router_that_needs_an_instance_costs_only_the_refill(quote, spare, monkeypatch):
    class Router:
        def db_for_write(self, model, **hints):
            return hints["instance"]._state.db if model is Quote else None

    read(spare)
    monkeypatch.setattr(router, "routers", [Router()])
    quote.save()
    assert tallies.totals()["refresh_failed"]
    assert [entry for _, entry in memory().entries() if entry.label == "app.Spare.by_id"]
