"""Where ordinary queries are cached, and where they must read the present."""

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.core.exceptions import SynchronousOnlyOperation
from django.db import connection, transaction
from django.db.models import F
from django.db.models.deletion import Collector
from django.db.models.query import ModelIterable
from django.db.models.signals import pre_save
from django.test import override_settings

from django_cachecontract import StaleCopy, bypass, scope
from django_cachecontract.queries import cached_queries
from tests.app.models.debates import Chamber, Debate, Scribe
from tests.harness import loads
from tests.queries.conftest import is_cached, selects

debates = Debate.objects
one_stack = pytest.mark.stacks("sqlite-embedded")


@one_stack
def test_nothing_is_cached_outside_a_block(data):
    assert is_cached(debates.count)
    with loads() as seen, scope():
        debates.count()
    assert len(seen) == 1


@pytest.mark.stacks("sqlite-embedded", "postgres-redis")
def test_it_decorates_sync_and_async_functions(data):
    @cached_queries()
    def titles():
        return [each.title for each in debates.all()], debates.count()

    @cached_queries()
    async def atitles():
        return [each.title async for each in debates.all()], await debates.acount()

    async def in_block():
        async with cached_queries():
            return await debates.aget(pk=data.first.pk), await debates.aexists()

    expected = titles(), async_to_sync(in_block)()
    with loads() as seen:
        assert (async_to_sync(atitles)(), async_to_sync(in_block)()) == expected
    assert seen == []


@one_stack
def test_a_hit_does_not_hide_a_sync_call_on_the_event_loop(data):
    @cached_queries()
    async def count():
        await sync_to_async(debates.count)()
        return debates.count()

    with pytest.raises(SynchronousOnlyOperation):
        async_to_sync(count)()


@one_stack
def test_it_is_decided_when_the_queryset_is_evaluated(data):
    assert is_cached(lambda: list(debates.all()))
    with cached_queries():
        made_inside = debates.all()
    with loads() as seen:
        list(made_inside)
    made_outside = debates.all()
    assert (len(seen), selects(lambda: list(made_outside))) == (1, 0)


def in_atomic(data):
    with transaction.atomic():
        debates.get(pk=data.first.pk)


def bypassed(data):
    with bypass():
        debates.get(pk=data.first.pk)


def in_a_save(data):
    def receiver(**kwargs):
        debates.get(pk=data.first.pk)

    pre_save.connect(receiver, Scribe)
    try:
        data.ann.save()
    finally:
        pre_save.disconnect(receiver, Scribe)


def collecting(data):
    Collector("default").collect([data.north])


PRESENT = {
    "select_for_update": lambda d: list(debates.select_for_update()),
    "get_or_create": lambda d: debates.get_or_create(pk=d.first.pk),
    "related get_or_create": lambda d: d.north.debates.get_or_create(title="First"),
    "refresh_from_db": lambda d: d.first.refresh_from_db(),
    "deferred field": lambda d: next(debates.only("pk").iterator()).title,
    "validate_unique": lambda d: Chamber(name="new").validate_unique(),
    "clean_fields": lambda d: d.first.clean_fields(),
    "iterator": lambda d: list(debates.iterator()),
    "raw": lambda d: list(debates.raw("SELECT * FROM app_debate")),
    "deletion": collecting,
    "atomic": in_atomic,
    "bypass": bypassed,
    "save": in_a_save,
}


@one_stack
def test_these_always_read_the_database(data):
    assert is_cached(lambda: debates.get(pk=data.first.pk))
    for name, read in PRESENT.items():
        with loads() as plain:
            read(data)
        counts = [selects(lambda: read(data)) for _ in range(3)]  # noqa: B023
        assert plain, name
        assert counts == [len(plain)] * 3, name
    with cached_queries():
        assert "app_debate" in debates.explain() == debates.explain()


@one_stack
def test_caching_resumes_after_an_atomic_block_even_one_that_fails(data):
    def read():
        with pytest.raises(KeyError), transaction.atomic():
            raise KeyError
        debates.count()

    assert is_cached(read)


def test_a_block_inside_a_transaction_caches_and_sees_its_own_writes(data):
    assert is_cached(debates.count)
    with transaction.atomic():
        assert selects(debates.count) == 0
        with cached_queries():
            Debate.objects.create(chamber=data.north)
            assert debates.count() == 4
        transaction.set_rollback(True)
    with cached_queries():
        assert debates.count() == 3


def test_nothing_is_cached_after_a_lock(data):
    assert is_cached(debates.count)
    with scope():
        with cached_queries(), transaction.atomic():
            list(Scribe.objects.select_for_update())
        with scope():
            assert selects(debates.count) == 1


@pytest.mark.stacks("postgres-redis")
def test_nor_after_an_advisory_lock(data):
    def read():
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_advisory_xact_lock(1)")
        debates.count()

    assert not is_cached(read)


class ReadFromReplica:
    def db_for_read(self, model, **hints):
        return "replica"

    def db_for_write(self, model, **hints):
        return "default"

    def allow_relation(self, one, other, **hints):
        return True


@pytest.mark.stacks("sqlite-embedded", "postgres-redis")
def test_a_miss_loads_from_the_primary_unless_the_replica_is_named(stack, data):
    stack.connect("replica", database="other")  # Empty, like a replica that is far behind.
    with cached_queries():
        assert debates.using("replica").count() == 0
    assert not is_cached(debates.using("replica").count)
    with override_settings(DATABASE_ROUTERS=[ReadFromReplica()]):
        for _ in range(3):
            with cached_queries():
                debate = debates.select_related("scribe").get(pk=data.first.pk)
                found = [debate, debate.scribe, debate.chamber]
                assert {each._state.db for each in found} == {"replica"}
                assert debates.using("replica").count() == 0
                assert debates.using("default").get(pk=debate.pk)._state.db == "default"
        assert is_cached(debates.count)


@one_stack
def test_the_replica_answers_when_the_primary_cannot(stack, data):
    stack.connect("replica", database="other")
    with override_settings(DATABASE_ROUTERS=[ReadFromReplica()]):
        assert is_cached(debates.filter(views=5).count)
        with transaction.atomic():
            transaction.set_rollback(True)
            with cached_queries():
                assert debates.filter(views=0).count() == 0
                assert not debates.filter(chamber=data.north).exists()


def plainly(data):
    return debates.get(pk=data.first.pk)


def joined(data):
    return Scribe.objects.get(name="Ann").debates.select_related("chamber")[0].chamber


class OwnIterable(ModelIterable):
    """Its instances are made by Django, and not copied."""


def through_django(data):
    rows = debates.all()
    rows._iterable_class = OwnIterable
    return rows.get(pk=data.first.pk)


@one_stack
@pytest.mark.parametrize("read", [plainly, joined, through_django])
def test_an_instance_is_guarded_as_a_copy(data, read):
    for number in range(3):
        assert is_cached(lambda: read(data))
        with cached_queries():
            copy = read(data)
        debates.update(views=10 + number)
        Chamber.objects.filter(pk=data.north.pk).update(name=f"renamed {number}")
        with pytest.raises(StaleCopy):
            copy.save()


def test_but_not_against_the_blocks_own_later_writes(stack, data):
    assert is_cached(lambda: list(debates.all()))
    with cached_queries():
        first, second, _ = debates.all()
        stack.raw_connection().cursor().execute("UPDATE app_debate SET title = 'Theirs'")
        debates.filter(pk=first.pk).update(views=F("views") + 1)
        first.save()
        with pytest.raises(StaleCopy):
            second.save()
