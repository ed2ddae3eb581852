"""What each kind of write tells a subscriber."""

import json
import re
from datetime import date
from io import StringIO
from uuid import UUID

import pytest
from django.core.management import call_command
from django.core.management.sql import emit_post_migrate_signal
from django.db import connection, transaction

from django_cachecontract.events import Event, registry
from django_cachecontract.events.feeds import Feeds
from django_cachecontract.events.registry import find
from django_cachecontract.testing.events import deliver_events
from tests.app.models.counted import BoxSet, Genre, Record, Song
from tests.events.conftest import Listener
from tests.harness import ROOT
from tests.harness.factories import ShopFactory

pytestmark = pytest.mark.stacks("sqlite-embedded", "postgres-redis", "mariadb-redis")


@pytest.fixture
def shops(stack):
    return ShopFactory().pk, ShopFactory().pk


def test_every_write_path(listen, shops):
    (north, south), listener = shops, listen(Record)
    record = Record.objects.create(shop_id=north)
    pk = record.pk
    assert listener.heard() == {(north, pk)}
    assert not listener.heard()

    record.title = "a secret"
    record.save()
    [event] = listener.events()
    assert (event.database, event.model, event.tenant, event.pks) == (
        "default",
        Record,
        north,
        (pk,),
    )
    assert "secret" not in event.as_json()

    others = Record.objects.bulk_create([Record(shop_id=north), Record(shop_id=south)])
    every = {(each.shop_id, each.pk) for each in [record, *others]}
    assert listener.heard() == every - {(north, pk)}
    Record.objects.update(title="b")
    assert listener.heard() == every

    Record.objects.filter(pk=pk).update(shop_id=south)
    assert listener.heard() == {(north, pk), (south, pk)}
    record.genres.add(Genre.objects.create())
    assert listener.heard() == {(south, pk)}
    with connection.cursor() as cursor:
        cursor.execute("update app_record set title = 'c'")
    assert listener.heard() in ({(None, ...)}, every - {(north, pk)} | {(south, pk)})
    others[0].delete()
    assert listener.heard() == {each for each in every if each[0] == north} - {(north, pk)}


def test_a_large_write_names_its_tenants(listen, shops):
    listener = listen(Record)
    Record.objects.bulk_create(Record(shop_id=shops[0]) for _ in range(600))
    listener.events()
    Record.objects.filter(shop_id=shops[0]).update(title="b")
    assert listener.heard() == {(shops[0], ...)}


def test_nothing_is_told_before_the_commit_or_after_a_rollback(listen, shops, stack):
    listener = listen(Genre)
    with transaction.atomic():
        Genre.objects.create()
        assert not listener.heard()
        transaction.set_rollback(True)
    genre = Genre.objects.create()
    assert listener.heard() == {(None, genre.pk)}


def test_a_tenant_at_one_remove(listen, shops):
    (north, south), listener = shops, listen(Song)
    record = Record.objects.create(shop_id=north)
    song = Song.objects.create(record=record)
    assert listener.heard() == {(north, song.pk)}
    record.title = "b"
    record.save()
    assert not listener.heard()
    record.shop_id = south
    record.save()
    assert listener.heard() == {(north, ...), (south, ...)}
    record.delete()
    assert listener.heard() == {(None, song.pk)}


def test_both_tables_of_an_inheriting_model(listen, shops):
    box = BoxSet.objects.create(shop_id=shops[0])
    listener = listen(BoxSet)
    for change in ({"title": "b"}, {"discs": 2}):
        BoxSet.objects.update(**change)
        assert listener.heard() == {(shops[0], box.pk)}


def test_outside_writers(listen, shops, stack):
    record = Record.objects.create(shop_id=shops[0])
    listener = listen("app.record", outside_writers=True)
    try:
        call_command("cachecontract", "triggers", "install", stdout=StringIO())
        listener.events()
        stack.raw_connection().cursor().execute(f"UPDATE app_record SET shop_id = {shops[1]}")
        assert listener.heard() == {(shop, record.pk) for shop in shops}
    finally:  # Later tests share the database, and need the contracts' own triggers.
        registry._declared.clear()
        registry.note_change()
        call_command("cachecontract", "triggers", "install", stdout=StringIO())


def test_the_tenant_model_is_its_own_tenant(no_subscribers):
    Listener("shops", ["shop.Shop"])
    assert [watch.columns for watch in Feeds(find("shops"), "default").watches] == [("id",)]


def test_the_helper_delivers_inside_a_test_case(db, no_subscribers):
    listener = Listener("search", [Genre])
    genre = Genre.objects.create()
    assert [event.pks for event in deliver_events()] == [(genre.pk,)]
    assert (len(listener.calls), deliver_events("Search")) == (1, [])
    genre.delete()
    listener.error = KeyError()
    with pytest.raises(KeyError):
        deliver_events()


def test_the_helper_leaves_out_what_migrate_changed(db, no_subscribers):
    Listener("search", [Genre])
    Genre.objects.create()
    emit_post_migrate_signal(0, False, "default")
    later = Genre.objects.create()
    assert [event.pks for event in deliver_events()] == [(later.pk,)]


def test_the_released_document():
    event = Event(
        id="a1", database="eu west", model=Genre, tenant=7, pks=(UUID(int=1), (2, date.min))
    )
    assert event.as_json() == (
        '{"specversion": "1.0", "id": "a1", "source": "/django-cachecontract/eu%20west", '
        '"type": "django_cachecontract.changed.v1", "subject": "app.Genre", '
        '"datacontenttype": "application/json", "data": {"database": "eu west", '
        '"model": "app.Genre", "tenant": 7, '
        '"pks": ["00000000-0000-0000-0000-000000000001", [2, "0001-01-01"]]}}'
    )
    manual = re.search(r"```json\n(.*?)```", (ROOT / "docs/events.md").read_text(), re.DOTALL)
    shown = json.loads(manual[1].replace("shop.Product", "app.Genre"))
    event = Event(id=shown["id"], database="default", model=Genre, tenant=7, pks=(41, 42))
    assert json.loads(event.as_json()) == shown
