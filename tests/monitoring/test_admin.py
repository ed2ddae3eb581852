import re
from io import StringIO
from unittest import mock

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import User
from django.core.management import CommandError, call_command
from django.db import connections
from django.test import Client
from django.utils.html import strip_tags

from django_cachecontract.contracts import registry
from django_cachecontract.http import purging
from django_cachecontract.http.backends.base import Backend, PurgeFailed
from django_cachecontract.models import Switch
from django_cachecontract.monitoring import health, statistics
from django_cachecontract.monitoring.periods import PERIODS
from django_cachecontract.operations import audit, controls
from tests.harness import loads
from tests.harness.factories import ShopFactory
from tests.monitoring.helpers import (
    LABEL,
    OVERVIEW,
    PAGE,
    add_sample,
    failing,
    make_gauge,
    read,
    state,
)
from tests.operations.helpers import command

pytestmark = pytest.mark.stacks("sqlite-embedded")


def text_of(response):
    assert response.status_code == 200
    return " ".join(strip_tags(response.text.replace("<", " <")).split())


def control_url(action, contract=LABEL):
    return f"{OVERVIEW}control/{action}/" + (f"?contract={contract}" if contract else "")


def confirm(client, action, contract=LABEL, **fields):
    return client.post(control_url(action, contract), {"confirmed": "1", **fields}, follow=True)


def test_looking_and_controlling_each_take_a_permission(staff):
    addresses = [OVERVIEW, PAGE, control_url("disable")]
    assert [Client().get(url).status_code for url in addresses] == [302] * 3
    for permissions in ([], ["control_cache"]):
        client = staff(*permissions)
        assert [client.get(url).status_code for url in addresses] == [403] * 3
        assert OVERVIEW not in client.get("/admin/").text

    client = staff("view_dashboard")
    assert [client.get(url).status_code for url in addresses] == [200, 200, 403]
    assert OVERVIEW in client.get("/admin/").text
    assert "/control/" not in client.get(PAGE).text
    assert confirm(client, "disable").status_code == 403
    assert not Switch.objects.exists()


def test_a_superuser_of_one_schema_gets_no_dashboard(operator):
    User.objects.update(is_superuser=True)
    for schema, status in [("public", 200), ("customer", 403)]:
        with mock.patch.object(connections["default"], "schema_name", schema, create=True):
            assert operator.get(OVERVIEW).status_code == status
            assert confirm(operator, "purge").status_code == status


@pytest.mark.stacks("sqlite-embedded", "postgres-redis", "mariadb-redis")
def test_the_pages_show_what_happened(stack, operator):
    stack.connect("default", ATOMIC_REQUESTS=True)
    gauge = make_gauge()
    read(gauge, 5)
    gauge.save()
    with failing("app_gauge"):
        read(gauge)
    read(gauge, 4)

    for period in PERIODS:
        overview = operator.get(OVERVIEW, {"period": period})
        assert f"{LABEL} &lt;b&gt;metering&lt;/b&gt; 10 70% target 90%" in text_of(overview)
        assert "1 alert to act on" in overview.text
        assert "Why reads missed Cold 1 Invalidated 1" in text_of(overview)
        assert "<b>metering" not in overview.text
    page = text_of(operator.get(PAGE))
    for expected in [
        "70% 7 of 10 reads",
        "of 5 min allowed, 1 stale serve",
        "Cold 1 Invalidated 1 Expired 0",
        "INSERT app_gauge 1 UPDATE app_gauge 1",
        f"Tenant {gauge.shop_id} ",
        "Failed loads 1",
        "Bound 300 s",
        "Breaker Closed" if stack.redis else "Embedded",
    ]:
        assert expected in page
    assert ("Keys in Redis, estimated 1 " in page) == bool(stack.redis)
    assert gauge.serial not in page


def test_what_an_audit_found_is_still_shown_after_the_next(stack, operator, skip_ahead):
    gauge = make_gauge()
    read(gauge)
    stack.raw_connection().execute("UPDATE app_gauge SET reading = 12345")
    for _ in range(2):
        audit.run(LABEL)
        read(gauge)
    statistics.catch_up()
    skip_ahead(86_400)
    assert "2 checked, 1 wrong" in text_of(operator.get(OVERVIEW, {"period": "week"}))
    page = text_of(operator.get(PAGE, {"period": "week"}))
    assert "2 checked, 1 wrong Fields that differed reading" in page


def test_shadow_mode_shows_what_the_hit_rate_would_be(stack, operator):
    gauge = make_gauge()
    controls.set_switch(None, "shadow")
    read(gauge, 3)
    stack.raw_connection().execute("UPDATE app_gauge SET reading = 1")
    read(gauge)
    assert state().hit_rate is None
    status = StringIO()
    with pytest.raises(CommandError, match="unhealthy"):
        call_command("cachecontract", "status", stdout=status)
    for text in (text_of(operator.get(OVERVIEW)), text_of(operator.get(PAGE)), status.getvalue()):
        assert "75% of 4 would have hit, 1 differed" in text


def test_the_verdict_says_what_is_switched(operator):
    confirm(operator, "disable")
    assert "Healthy Disabled: 1 contract " in text_of(confirm(operator, "enable", None))


def test_the_defences_that_acted_are_listed(operator):
    add_sample({"throttled": 7})
    page = text_of(operator.get(PAGE))
    assert "Failed refreshes 0" in page and "Waited for a turn to load 7" in page
    assert "existence filter" not in page


def test_a_chart_is_drawn_to_scale(operator):
    add_sample({"process": 50, "redis": 25, "miss": 25}, ago=1_800)
    html = operator.get(OVERVIEW).text
    chart = html[html.index("Hit rate by tier") : html.index("</figure>")]
    bars = re.findall(r'cc-layer cc-(\w+)" d="M(\d+) ([\d.]+)v-([\d.]+)', chart)
    assert [(colour, base, height) for colour, _, base, height in bars] == [
        ("blue", "100.0", "50.0"),
        ("violet", "50.0", "25.0"),
    ]
    assert bars[0][1] in ("291", "301")  # Halfway through the hour.


def test_the_table_sorts(operator):
    add_sample({"process": 10})
    add_sample({"process": 15, "miss": 5}, label="shop.Product.by_sku")

    def labels(order):
        html = operator.get(OVERVIEW, {"o": order}).text
        return re.findall(r'<th scope="row"><a href="[^"]+">([^<]+)', html)

    assert labels("-reads")[:2] == ["shop.Product.by_sku", LABEL]
    assert labels("-rate")[:2] == [LABEL, "shop.Product.by_sku"]
    assert labels("-contract") == sorted(registry.contracts(), key=str.lower, reverse=True)[:100]
    assert labels("nonsense") == labels("status")


def test_one_cause_does_not_bury_the_page_in_alerts(operator):
    for name in ["by_id", "by_sku", "in_category", "featured", "by_id"]:
        add_sample({"stale": 1, "stale:error": 1}, label=f"shop.Product.{name}")
    response = operator.get(OVERVIEW)
    assert response.text.count("<article") == 2
    assert "4 alerts to act on" in response.text and "2 more, marked in" in response.text


def test_every_kind_of_contract_has_a_page_and_a_purge_form(operator):
    by_kind = {type(each.declaration): label for label, each in registry.contracts().items()}
    html = "".join(operator.get(OVERVIEW, {"page": page}).text for page in (1, 2, 3))
    links = dict(re.findall(r'"row"><a href="([^"]+)">([^<]+)', html))
    assert len(by_kind) >= 3
    for url, label in links.items():
        if label in by_kind.values():
            assert "Stampede defence" in text_of(operator.get(url))
            assert f"Purged {label}." in text_of(confirm(operator, "purge", label))


def open_fragments_page():
    client = Client(headers={"host": "localhost"})
    client.force_login(User.objects.get())
    return client.get(f"{OVERVIEW}contract/t.card/").status_code == 200


def list_fragment():
    return "t.card" in [each.label for each in health.report().contracts]


def purge_fragment():
    return command("purge", "t.card") == "Purged t.card.\n"


@pytest.mark.parametrize("reach", [open_fragments_page, list_fragment, purge_fragment])
def test_a_process_knows_a_fragment_that_it_never_rendered(
    stack, operator, settings, tmp_path, reach
):
    (tmp_path / "card.html").write_text(
        '{% load cachecontract %}{% cached "t.card" tenant="shop" owner="x" max_stale=5 '
        'depends="app.Gauge" %}{% endcached %}'
    )
    templates = [settings.TEMPLATES[0] | {"DIRS": [str(tmp_path)]}]
    assert stack.process(settings={"TEMPLATES": templates}).call(reach)


def test_wrong_addresses(operator):
    assert operator.get(PAGE.lower(), {"period": "century"}).status_code == 200
    for url in [f"{OVERVIEW}contract/no.Such.one/", control_url("x"), control_url("purge", "x")]:
        assert operator.get(url).status_code == 404
    assert operator.post(OVERVIEW).status_code == 405


@pytest.mark.stacks("sqlite-redis")
@pytest.mark.parametrize("fault", ["kill", "pause"])
def test_the_pages_and_the_switch_work_with_redis_down(stack, operator, fault):
    gauge = make_gauge()
    read(gauge, 2)
    getattr(stack.redis, fault)()
    for url in (OVERVIEW, PAGE):
        page = text_of(operator.get(url))
        assert "Redis is failing" in page and "Breaker Open" in page and "1 of 2 reads" in page
    assert "Disabled" in text_of(confirm(operator, "disable"))

    response = confirm(operator, "erase", None, tenant=gauge.shop_id)
    assert "Erase again when Redis is back" in text_of(response)
    assert LogEntry.objects.latest("pk").change_message.endswith("(not finished)")


def test_a_control_needs_a_confirmed_post_and_is_logged(operator):
    gauge, url = make_gauge(), control_url("disable")
    read(gauge)
    assert f"Disable {LABEL}?" in text_of(operator.get(f"{url}&confirmed=1"))
    assert f"Disable {LABEL}?" in text_of(operator.post(url))
    forged = Client(enforce_csrf_checks=True)
    forged.cookies = operator.cookies
    assert forged.post(url, {"confirmed": "1"}).status_code == 403
    assert not (Switch.objects.exists() or LogEntry.objects.exists())

    assert "Disabled" in text_of(confirm(operator, "disable"))
    with loads() as seen:
        read(gauge, 2)
    assert len(seen) == 2
    entry = LogEntry.objects.get()
    assert entry.get_change_message() == f"Disable {LABEL}"
    assert LABEL in text_of(operator.get(entry.get_admin_url()))


@pytest.mark.parametrize(
    ("action", "contract", "fields", "switches", "shown"),
    [
        ("canary", LABEL, {"percent": " 25 "}, {LABEL: ("on", 25)}, "Canary 25%"),
        ("shadow", LABEL, {"percent": "100"}, {LABEL: ("shadow", 100)}, "Shadow"),
        ("disable", None, {}, {"*": ("off", 100)}, "Disabled"),
    ],
)
def test_switches(operator, action, contract, fields, switches, shown):
    response = confirm(operator, action, contract, **fields)
    assert re.search(rf'cc-switched">{shown}<', response.text)
    assert controls.switches() == switches
    assert operator.get(LogEntry.objects.get().get_admin_url(), follow=True).status_code == 200
    assert "cc-switched" not in confirm(operator, "enable", contract).text


def test_purging_one_key_spares_the_others_and_logs_no_key(operator):
    shop = ShopFactory()
    gauges = [make_gauge(serial, shop) for serial in ("secret-1", "secret-2")]
    for gauge in gauges:
        read(gauge)
    confirm(operator, "purge", tenant=shop.pk, key0="secret-1")
    for gauge, expected in zip(gauges, [1, 0], strict=True):
        with loads() as seen:
            read(gauge)
        assert len(seen) == expected
    entry = LogEntry.objects.get()
    assert entry.change_message == f"Purge one key of {LABEL} for tenant {shop.pk}"


@pytest.mark.stacks("sqlite-redis")
def test_erasing_a_row(stack, operator):
    gauge = make_gauge()
    read(gauge)
    assert stack.redis.client().keys(f"*{LABEL}*")
    confirm(operator, "erase", None, model="app.gauge", pk=gauge.pk)
    assert not stack.redis.client().keys(f"*{LABEL}*")
    assert LogEntry.objects.get().change_message == "Erase a row of app.gauge"


@pytest.mark.parametrize(
    ("action", "contract", "fields", "message"),
    [
        ("canary", LABEL, {"percent": "101"}, "less than or equal to 100"),
        ("purge", LABEL, {"key0": "a"}, "name its tenant"),
        ("purge", None, {"tenant": "<i>"}, "primary key of its shop.Shop"),
        ("purge", "app.Item.by_two", {"tenant": "1", "key0": "1"}, "every part of the key"),
        ("erase", None, {}, "Name either a tenant"),
        ("erase", None, {"model": "app.Gage", "pk": "1"}, "Did you mean"),
    ],
)
def test_bad_input_gets_a_message_and_changes_nothing(operator, action, contract, fields, message):
    assert message in text_of(operator.post(control_url(action, contract), fields))
    response = confirm(operator, action, contract, **fields)
    assert message in text_of(response)
    assert "<i>" not in response.text
    assert not (Switch.objects.exists() or LogEntry.objects.exists())


class Refusing(Backend):
    def purge(self, tags):
        raise PurgeFailed("The token was refused.")


def test_a_failing_cdn_purge_shows(operator, settings):
    settings.CACHECONTRACT = {
        **settings.CACHECONTRACT,
        "EDGE": {"BACKEND": "tests.monitoring.test_admin.Refusing"},
    }
    make_gauge()
    purging.run()
    page = text_of(operator.get(OVERVIEW))
    assert "CDN purges are failing" in page and "Failing: " in page and "token was refused" in page


@pytest.mark.urls("tests.monitoring.urls")
def test_a_custom_admin_site_keeps_to_its_own_addresses(operator):
    for url in (OVERVIEW, PAGE, control_url("disable")):
        html = operator.get(url.replace("/admin/", "/on-call/")).text
        assert 'href="/on-call/cachecontract/monitor/' in html
        assert 'href="/admin/' not in html
