"""What the admin and the commands say is what is the case."""

import re
from unittest import mock

import pytest
from django.core.management import CommandError
from django.db import OperationalError
from django.test import Client

from django_cachecontract import scope, tenant
from django_cachecontract.models import Switch
from django_cachecontract.models.actions import Action
from django_cachecontract.monitoring import health, schedule
from django_cachecontract.operations import actions, controls
from django_cachecontract.testing import capture_reads, failing_loader
from testproject.shop.models import Shop
from tests.app.models.gauges import Gauge
from tests.harness import loads, wait_until
from tests.harness.factories import ShopFactory
from tests.monitoring.helpers import (
    LABEL,
    OVERVIEW,
    PAGE,
    add_sample,
    kinds,
    make_gauge,
    read,
    state,
)
from tests.monitoring.test_admin import confirm, control_url, text_of
from tests.operations.helpers import command

pytestmark = pytest.mark.stacks("sqlite-embedded")


def message_of(response):
    [message] = response.context["messages"]
    return message.level_tag, message.message


def test_a_purge_names_its_tenant_and_its_row(operator):
    gauge = make_gauge("s1", ShopFactory(name="<Corner>"))
    fields = {"tenant": gauge.shop_id, "key0": "s1"}
    question = operator.post(control_url("purge"), fields)
    assert "&lt;Corner&gt;" in question.text and f"row is app.Gauge {gauge.pk}" in question.text
    level, text = message_of(confirm(operator, "purge", **fields))
    assert level == "success" and f"tenant is shop.Shop {gauge.shop_id}, “<Corner>”" in text
    assert "Corner" not in Action.objects.get().text and "s1" not in Action.objects.get().text


def test_what_does_not_exist_is_said_so(operator):
    gauge, other = make_gauge("s1"), ShopFactory()
    for action, contract, fields, expected in [
        ("purge", LABEL, {"tenant": 987}, "no tenant shop.Shop 987"),
        ("purge", LABEL, {"tenant": gauge.shop_id, "key0": "s2"}, "No row has this key"),
        ("purge", LABEL, {"tenant": other.pk, "key0": "s1"}, "No row has this key for this"),
        ("erase", None, {"tenant": 987}, "no tenant shop.Shop 987"),
        ("erase", None, {"model": "app.Gauge", "pk": 987}, "no row app.Gauge 987"),
    ]:
        assert expected in text_of(operator.post(control_url(action, contract), fields))
        level, text = message_of(confirm(operator, action, contract, **fields))
        assert level == "warning" and expected in text
    assert "no tenant shop.Shop 987" in command("purge", "--tenant", 987)
    assert "no row app.Gauge 987" in command("erase", "app.Gauge", 987)


@pytest.mark.stacks("sqlite-redis")
def test_a_deleted_tenant_stays_erasable(stack, operator):
    gauge = make_gauge()
    read(gauge)
    Shop.objects.all().delete()
    _, text = message_of(confirm(operator, "erase", None, tenant=gauge.shop_id))
    assert "1 key left Redis" in text and not stack.redis.client().keys(f"*{LABEL}*")


def test_erasing_with_no_redis_does_not_speak_of_it(operator):
    shop = ShopFactory()
    _, text = message_of(confirm(operator, "erase", None, tenant=shop.pk))
    assert text.startswith(f"Erased tenant {shop.pk}. ") and "Redis" not in text


def test_a_result_keeps_the_letter_case_of_a_contract(operator):
    page = confirm(operator, "disable").text  # The admin capitalises each message.
    assert f"Now {LABEL} is off." in page and LABEL.replace("app", "App") not in page


def test_a_canary_for_every_contract_says_where_its_tenants_are_named(operator):
    _, text = message_of(confirm(operator, "canary", None, percent=50))
    assert "page names the tenants that are in" in text


def test_a_key_of_the_wrong_type_is_quoted(operator):
    expected = "'abc' can't be the id of shop.Product.by_id (Big (8 byte) integer)."
    response = confirm(operator, "purge", "shop.Product.by_id", tenant=1, key0="abc")
    assert response.context["form"].non_field_errors() == [expected]
    with pytest.raises(CommandError, match=re.escape(expected)):
        command("purge", "shop.Product.by_id", "--tenant", 1, "--key", "abc")


def test_failing_loads_are_not_healthy(operator):
    gauge = make_gauge()
    with failing_loader():
        for _ in range(6):
            with pytest.raises(OperationalError):
                read(gauge)
    assert kinds() == ["loads-failing"]
    assert "6 of 6 loads raised" in text_of(operator.get(OVERVIEW))


def test_a_few_failures_among_many_loads_raise_no_alert(stack):
    add_sample({"miss": 100, "loads": 100, "load_errors": 6})
    assert kinds() == []


@pytest.mark.parametrize("target", [LABEL, None])
@pytest.mark.parametrize("steps", [["on"], ["off", "on"]])
def test_what_shadow_mode_found_wrong_is_not_served(stack, target, steps):
    gauge = make_gauge()
    controls.set_switch(target, "shadow")
    read(gauge)
    stack.raw_connection().execute("UPDATE app_gauge SET reading = 7")
    read(gauge)
    assert kinds() == ["shadow-mismatch"]
    stack.raw_connection().execute("UPDATE app_gauge SET reading = 8")
    for mode in steps:
        controls.set_switch(target, mode)
    assert read(gauge).reading == 8
    assert kinds() == []


@pytest.mark.parametrize(
    ("mode", "verdict"), [("off", "Caching is off"), ("shadow", "No read is served from the cache")]
)
def test_a_cache_that_serves_nothing_is_not_called_healthy(operator, mode, verdict):
    controls.set_switch(None, mode)
    assert f'cc-switched">{verdict}<' in operator.get(OVERVIEW).text
    assert command("status").endswith(f"\n{verdict}.\n")


def test_a_contract_that_cant_cache_says_why(operator):
    add_sample({"bypass": 9, "bypass:row security": 9})
    text = text_of(operator.get(OVERVIEW))
    assert "Not cached: row security" in text and "No read is served" in text


def test_the_overview_shows_the_worst_staleness_of_all(operator):
    add_sample({"stale": 1}, peaks={"stale": 7.4})
    add_sample({"stale": 1}, peaks={"stale": 3.0}, label="shop.Product.by_id")
    assert "Worst staleness 7.4 s of 5 min allowed" in text_of(operator.get(OVERVIEW))
    assert "Worst staleness 7.4 s of 5 min allowed" in text_of(operator.get(PAGE))


def test_enabling_says_which_switch_still_applies(operator):
    confirm(operator, "disable", None)
    response = confirm(operator, "enable")
    for text in (message_of(response)[1], command("enable", LABEL)):
        assert f"{LABEL} is off." in text and "the switch for every contract is off" in text
    assert "By the switch for every contract" in operator.get(OVERVIEW).text
    confirm(operator, "disable")
    assert f"still apply: {LABEL} is off." in message_of(confirm(operator, "enable", None))[1]


def test_a_canary_names_the_tenants_that_it_serves(operator):
    gauges = [make_gauge() for _ in range(12)]
    _, text = message_of(confirm(operator, "canary", percent=50))
    served = []
    for gauge in gauges:
        read(gauge)
        with loads() as seen:
            read(gauge)
        served += [str(gauge.shop_id)] * (not seen)
    assert 0 < len(served) < 12
    expected = f"{len(served)} of 12: {', '.join(served)}."
    assert expected in text and expected in text_of(operator.get(PAGE))


@pytest.mark.parametrize("percent", [1, 99])
def test_a_shared_contract_is_wholly_in_or_out(operator, percent):
    _, text = message_of(confirm(operator, "canary", "shop.Shop.by_slug", percent=percent))
    with capture_reads() as reads:
        Shop.cached.by_slug.get_many(["none"])
    assert ("and it is out." in text) == ("bypass" in reads[0].outcomes) == (percent == 1)


def test_the_history_holds_the_admins_and_the_commands_actions(operator, monkeypatch):
    monkeypatch.setattr(actions, "KEPT", 3)
    command("reset")
    confirm(operator, "disable")
    command("purge", "shop.Product.by_id")
    command("canary", "--percent", "5%")
    history = text_of(operator.get(f"{OVERVIEW}history/"))
    assert re.search(
        r"\d\d:\d\d:\d\d \w+ Canary every contract for 5% of tenants by \S+ on \S+, by command "
        rf".* Purge shop.Product.by_id .* Disable {LABEL} by staff0",
        history,
    )
    assert "Reset" not in history
    page = text_of(operator.get(PAGE))
    assert "Canary every contract" in page and "Purge shop.Product" not in page
    assert Client().get(f"{OVERVIEW}history/").status_code == 302


def test_the_table_is_searched_filtered_and_paged(operator):
    def labels(**query):
        html = operator.get(OVERVIEW, query).text
        return re.findall(r'<th scope="row"><a href="[^"]+">([^<]+)', html)

    controls.set_switch("shop.Product.by_sku", "off")
    assert labels(q=" gauge SERIAL ") == labels(owner="<B>metering</b>") == [LABEL]
    assert labels(status="disabled") == labels(q="disabled sku") == ["shop.Product.by_sku"]
    assert "No contract matches" in operator.get(OVERVIEW, {"q": '"><i>'}).text
    assert "<i>" not in operator.get(OVERVIEW, {"q": '"><i>'}).text
    with mock.patch("django_cachecontract.admin.table.PAGE_ROWS", 2):
        paged = [label for page in (1, 2) for label in labels(o="contract", page=page)]
    assert paged == labels(o="contract")[:4]


def test_controls_keep_the_period_and_the_sort(operator):
    html = operator.get(OVERVIEW, {"period": "week", "o": "-reads"}).text
    [url] = re.findall(r'href="([^"]+)">Disable<', html)
    response = operator.post(url.replace("&amp;", "&"), {"confirmed": "1"})
    assert response.url == f"{OVERVIEW}?period=week&o=-reads"


def test_a_control_explains_a_locked_sqlite(stack, operator):
    stack.connect("default", OPTIONS={"timeout": 0.05})
    operator.get(PAGE)
    writer = stack.raw_connection()
    writer.execute("BEGIN IMMEDIATE")
    text = text_of(confirm(operator, "disable"))
    assert "safe to try again" in text and "locked" in text
    writer.execute("ROLLBACK")
    assert not Switch.objects.exists()


def serve(shop, serial):
    schedule.FLUSH_INTERVAL = 0.3
    schedule._timetable.cache_clear()
    for _ in range(3):
        with scope(), tenant(shop):
            Gauge.cached.by_serial.get(serial)
    schedule.idle.send(None)


def test_a_quiet_workers_counts_show_without_another_request(stack):
    gauge, worker = make_gauge(), stack.process()
    worker.call(serve, gauge.shop_id, gauge.serial)
    wait_until(lambda: state().reads == 3)
    assert health.report().healthy


@pytest.mark.urls("tests.monitoring.urls")
def test_prometheus_needs_no_login_under_the_login_middleware(stack, settings):
    settings.MIDDLEWARE = [
        *settings.MIDDLEWARE,
        "django.contrib.auth.middleware.LoginRequiredMiddleware",
    ]
    assert Client().get("/metrics").status_code == 200
