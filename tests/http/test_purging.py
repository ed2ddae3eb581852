"""Changes reach the CDN: which tags, in what batches, and what happens when it fails."""

import random
import re
import time
from unittest import mock

import pytest
from django.contrib.auth.models import User
from django.core.exceptions import SynchronousOnlyOperation
from django.db import transaction
from django.http import HttpResponse
from django.urls import reverse
from django.utils.http import http_date

from django_cachecontract.capture.delivery import publish
from django_cachecontract.context import current_scope
from django_cachecontract.freshness.database import open_database
from django_cachecontract.http import edge_cache, purging, tags
from django_cachecontract.http.backends import Fastly
from django_cachecontract.models import Log, Outbox
from django_cachecontract.operations import audit, controls, erasing
from django_cachecontract.operations.draining import drain
from django_cachecontract.planning.changes import Change
from django_cachecontract.planning.dependency_keys import EVERYTHING, purge_key
from tests.app.models.pages import Leaflet, Poster
from tests.harness import ProcessDied, die
from tests.http.site import cache_control, is_private, tags_of
from tests.http.standin import TOKEN

sqlite = pytest.mark.stacks("sqlite-embedded")
both = pytest.mark.parametrize("name", ["Fastly", "Cloudflare"])
public = edge_cache(tenant_in="host")


def everything():
    return {tags.tag(EVERYTHING)}


def announce(*names):
    publish(open_database("default")[1], Change.of_keys("PURGE", *names))


@sqlite
def test_without_a_backend_there_is_nothing_to_do(site):
    assert (purging.run(), purging.status()) == (0, None)


def test_a_write_purges_its_pages_twice_and_no_others(site, cdn, get):
    cdn.use()
    site.serve(public(site.view("plain")))
    north, south = tags_of(get()), tags_of(get(shop="south"))
    with transaction.atomic():
        site.south.save()
        transaction.set_rollback(True)
    assert not cdn.purged()
    site.north.save()
    assert purging.status().backlog == 1
    first = cdn.purged()
    assert first & north
    assert not first & south
    assert purging.status().backlog == 0
    cdn.skip_ahead(11)
    assert cdn.purged() == first
    cdn.skip_ahead(11)
    assert not cdn.purged()


@sqlite
def test_a_page_too_slow_for_the_second_purge_has_a_short_life(site, cdn, get):
    cdn.use()
    site.serve(public(lambda request: HttpResponse([site.read("shared"), cdn.skip_ahead(12)])))
    assert 0 < int(cache_control(get())["s-maxage"]) <= 10


@pytest.mark.stacks("sqlite-embedded", "postgres-redis")
@pytest.mark.parametrize("limit", [16_000, 300, 64])
def test_whatever_changes_a_page_purges_it_at_any_header_size(site, cdn, get, limit):
    chance, shop = random.Random(limit), site.north.shop_id
    posters = [Poster.objects.create(text=str(n)) for n in range(3)]
    rows = [Leaflet(shop_id=shop, text="a", poster=chance.choice(posters)) for _ in range(12)]
    keys = [row.pk for row in Leaflet.objects.bulk_create(rows)]
    pages = {
        "plain": lambda: [x.text for x in Leaflet.cached.plain.get_many(keys).values()],
        "joined": lambda: [x.poster.text for x in Leaflet.cached.joined.get_many(keys).values()],
        "list": lambda: [len(x) for x in Leaflet.cached.by_text.get_many([*"abcdefghij"]).values()],
        "value": lambda: list(Leaflet.cached.counted.get_many(keys).values()),
    }
    for name, build in pages.items():
        site.serve(public(lambda request, build=build: HttpResponse(repr(build()))), f"^{name}$")

    def one():
        return Leaflet.objects.filter(pk=chance.choice(keys))

    writes = [
        lambda text: one().update(text=text),
        lambda text: one().update(poster=chance.choice(posters)),
        lambda text: one().update(shop=chance.choice([shop, site.south.shop_id])),
        lambda text: one().delete(),
        lambda text: Leaflet.objects.create(shop_id=shop, text=text, poster=posters[0]),
        lambda text: Leaflet.objects.filter(text="b").update(text=text),
        lambda text: Poster.objects.filter(pk=chance.choice(posters).pk).update(text=text),
    ]
    cdn.use(MAX_TAG_BYTES=limit, PURGE_AGAIN_AFTER=9999)
    before, changed = {name: get(f"/{name}") for name in pages}, set()
    for write in writes * 2:
        write(chance.choice("bcd"))
        purged, after = cdn.purged(), {name: get(f"/{name}") for name in pages}
        for name in pages:
            assert len(after[name]["Surrogate-Key"]) <= limit
            if after[name].text != before[name].text:
                changed.add(name)
                assert purged & tags_of(before[name]), name
        before = after
    assert changed == set(pages)


@sqlite
def test_coarse_tags_still_keep_tenants_apart_and_obey_a_key_purge(site, cdn, get):
    keys = [site.north.pk, *range(10**6, 10**6 + 500)]
    cdn.use()
    site.serve(public(lambda request: HttpResponse(len(Leaflet.cached.plain.get_many(keys)))))
    page = tags_of(get())
    assert len(page) < 20
    site.south.save()
    assert not cdn.purged() & page
    site.north.save()
    assert cdn.purged() & page
    controls.purge("app.Leaflet.plain", site.north.shop_id, site.north.pk)
    assert cdn.purged() & page


@sqlite
def test_a_page_that_outgrew_its_memo_is_still_purged(site, cdn, get):
    def view(request):
        current_scope.get().memo_room = 0
        return HttpResponse(site.read())

    cdn.use()
    site.serve(public(view))
    page = tags_of(get())
    site.north.save()
    assert cdn.purged() & page


@sqlite
def test_coarse_tags_need_no_query_on_the_event_loop(site, cdn, get):
    cdn.use(MAX_TAG_BYTES=200)
    site.serve(public(site.view("plain", "brief")))
    with mock.patch.object(tags, "connections") as connections:
        connections.__getitem__.side_effect = SynchronousOnlyOperation
        page = tags_of(get())
    assert connections.__getitem__.called
    site.north.save()
    assert cdn.purged() & page


@sqlite
def test_operators_purges_and_switches_reach_the_edge(site, cdn, get):
    cdn.use()
    site.serve(public(site.view("plain")))
    north, south = tags_of(get()), tags_of(get(shop="south"))
    audit.run("app.Leaflet.plain")
    assert not cdn.purged()
    controls.purge(tenant=site.north.shop_id)
    purged = cdn.purged()
    assert (bool(purged & north), bool(purged & south)) == (True, False)
    cdn.settle()
    erasing.erase(tenant=site.north.shop_id)
    assert cdn.purged() & north
    controls.set_switch("app.Leaflet.plain", "off")
    assert is_private(get())
    assert cdn.purged() == everything() <= north & south


@sqlite
def test_tags_are_keyed_and_join_the_views_own(site, get):
    site.configure(EDGE={"TAG_HEADER": "xkey"})
    site.serve(public(site.view("plain", headers={"xkey": "mine"})))
    mine, *ours = get()["xkey"].split()
    site.settings(SECRET_KEY="another")
    assert mine == "mine"
    assert ours
    assert not set(ours) & set(get()["xkey"].split())


@sqlite
def test_a_first_run_a_gap_and_a_flood_purge_everything(site, cdn):
    site.configure(EDGE=cdn.server.settings())
    assert cdn.purged() == everything()
    cdn.settle()

    site.north.save()
    database, current = open_database("default")
    database.tidy(current)
    Outbox.objects.all().delete()
    Log.objects.update(pruned_through=Log.objects.get().last_batch)
    assert cdn.purged() == everything()
    cdn.settle()

    announce(*(purge_key(None, n) for n in range(purging.MAX_BATCHES * Fastly.batch_size)))
    assert cdn.purged() == everything()


@sqlite
@both
def test_batches_fit_the_api_and_a_failure_loses_none(site, cdn, name):
    cdn.use(name, PURGE_AGAIN_AFTER=9999)
    names = [purge_key(None, n) for n in range(600)]
    announce(*names)
    backend, calls = purging.edge().backend, []

    def fail_second(batch, purge=backend.purge):
        calls.append(batch)
        if len(calls) == 2:
            cdn.server.replies.append((503, {}, b"<html>"))
        purge(batch)

    with mock.patch.object(backend, "purge", fail_second):
        early = cdn.purged()
        assert purging.status().backlog == 602 - backend.batch_size == 602 - len(early)
        cdn.skip_ahead(2)
        late = cdn.purged()
    assert early.isdisjoint(late)
    identity = open_database("default")[0].identity
    assert early | late >= {tags.tag(tags.located(name, identity)) for name in names}


@sqlite
@both
def test_it_backs_off_shows_the_failure_and_recovers(site, cdn, name):
    cdn.use(name)
    site.north.save()
    cdn.server.replies += [(500, {}, b"")] * 8
    waits = []
    for _ in range(8):
        assert not cdn.purged()
        waits.append(purging.EdgeQueue.objects.get().retry_at - purging.time())
        cdn.skip_ahead(61)
    assert waits[0] <= 1 < waits[4] < waits[7] <= 60
    status = purging.status()
    assert (status.failing, status.last_error) == (True, f"{name} answered 500.")
    assert status.backlog
    assert cdn.purged()
    after = purging.status()
    assert (after.failing, after.last_error, after.backlog) == (False, "", 0)
    assert after.last_success > status.last_success


@sqlite
@both
def test_it_waits_as_long_as_a_rate_limit_asks(site, cdn, name):
    cdn.use(name)
    for asked in ("300", http_date(time.time() + 300)):
        site.north.save()
        cdn.server.replies.append((429, {"Retry-After": asked}, {}))
        cdn.purged()
        cdn.skip_ahead(150)
        assert not cdn.purged()
        cdn.skip_ahead(151)
        assert cdn.purged()


@sqlite
def test_it_waits_for_fastlys_window_only_when_that_is_used_up(site, cdn):
    cdn.use()
    for status, waits in [(500, False), (429, True)]:
        site.north.save()
        cdn.server.replies.append((status, {"Fastly-RateLimit-Reset": int(time.time()) + 400}, {}))
        cdn.purged()
        cdn.skip_ahead(100)
        assert bool(cdn.purged()) != waits


@sqlite
@pytest.mark.parametrize(
    ("name", "options", "reply", "said"),
    [
        ("Fastly", {"token": "wrong-token"}, None, "401.*credentials"),
        ("Cloudflare", {"token": "wrong-token"}, None, "403. Authentication error"),
        ("Cloudflare", {}, (200, {}, {"success": False, "errors": [{"message": "No"}]}), "200. No"),
        ("Cloudflare", {}, (200, {}, b"<html>"), "200"),
        ("Fastly", {}, (302, {"Location": "/elsewhere"}, b""), "302"),
    ],
)
def test_what_is_not_success_is_a_failure(site, cdn, name, options, reply, said):
    site.configure(EDGE=cdn.server.settings(name, **options))
    cdn.server.replies += filter(None, [reply])
    assert not cdn.purged()
    error = purging.status().last_error
    assert re.search(said, error)
    assert TOKEN not in error
    assert "wrong-token" not in error


@sqlite
def test_the_admin_shows_a_failure_as_text(site, cdn, client):
    site.configure(EDGE=cdn.server.settings())
    site.settings(ROOT_URLCONF="testproject.urls")
    cdn.server.replies.append((503, {}, b"<b>Come back later</b>"))
    cdn.purged()
    client.force_login(User.objects.create_superuser("ann"))
    page = client.get(reverse("admin:cachecontract_monitor_changelist")).text
    assert "Fastly answered 503. &lt;b&gt;Come back later" in page


@sqlite
def test_a_cdn_that_is_down_is_a_failure(site, cdn):
    cdn.use()
    cdn.server.__exit__()
    site.north.save()
    assert not cdn.purged()
    assert "didn't answer" in purging.status().last_error


@sqlite
def test_a_purger_that_does_not_run_counts_as_failing(site, cdn):
    cdn.use()
    cdn.skip_ahead(100)
    assert not purging.status().failing
    site.north.save()
    status = purging.status()
    assert status.failing
    assert "purge_edge isn't running" in status.last_error


def write_drain_and_purge(pk):
    Leaflet.objects.filter(pk=pk).update(text="meanwhile")
    drain()
    return purging.run()


@pytest.mark.stacks("sqlite-redis", "postgres-redis")
def test_a_slow_cdn_holds_up_no_write_and_no_drain_and_has_one_purger(site, cdn, stack):
    site.configure(TENANT_RESOLVER=None, EDGE=cdn.server.settings())
    other, results = stack.process(), []

    def slow(self, batch):
        results.append(other.call(write_drain_and_purge, site.north.pk))

    with mock.patch.object(Fastly, "purge", slow):
        purging.run(time_limit=600)
    assert results == [0]
    assert cdn.purged()  # The write that it made meanwhile.


def die_while_purging():
    with mock.patch.object(Fastly, "purge", die):
        purging.run()


@pytest.mark.stacks("postgres-redis")
def test_a_killed_run_loses_nothing(site, cdn, stack, get):
    site.serve(public(site.view("plain")))
    page = tags_of(get())
    site.configure(TENANT_RESOLVER=None, EDGE=cdn.server.settings() | {"PURGE_AGAIN_AFTER": 9999})
    cdn.purged()
    site.north.save()
    with pytest.raises(ProcessDied):
        stack.process().call(die_while_purging)
    cdn.skip_ahead(31)
    assert cdn.purged() & page
