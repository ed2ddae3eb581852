"""A cached query gives what the ORM gives."""

import datetime
import pickle
from decimal import Decimal
from unittest import mock
from zoneinfo import ZoneInfo

import django
import pytest
from django.db import connection, models
from django.db.models import (
    Avg,
    Case,
    Count,
    Exists,
    F,
    FilteredRelation,
    Max,
    OuterRef,
    Prefetch,
    Q,
    Subquery,
    Sum,
    Value,
    When,
    Window,
)  # fmt: skip
from django.db.models.functions import Lower, Now, RowNumber, TruncDate, TruncHour
from django.db.models.query import ModelIterable
from django.db.models.signals import post_init
from django.db.models.sql import Query
from django.db.models.sql.compiler import SQLCompiler
from django.test.utils import register_lookup
from django.utils import timezone

from django_cachecontract.queries import cached_queries, evaluation, records, source
from tests.app.models.debates import (
    Bookmark,
    Chamber,
    Debate,
    Keyword,
    Scribe,
    Seal,
    StickyDebate,
    Survey,
    ambient,
)  # fmt: skip
from tests.queries.conftest import is_cached, selects

debates = Debate.objects
one_stack = pytest.mark.stacks("sqlite-embedded")


def described(value, above=()):
    """Everything that a caller can see of a result."""
    if isinstance(value, models.Model):
        if id(value) in above:
            return "above"
        state, above = value._state, (*above, id(value))
        own = {name: each for name, each in vars(value).items() if name != "_state"}
        return type(value), state.db, state.adding, described([own, state.fields_cache], above)
    if isinstance(value, dict):
        return {name: described(each, above) for name, each in value.items()}
    if isinstance(value, list | tuple | models.QuerySet):
        return type(value).__name__, [described(each, above) for each in value]
    return type(value), repr(value)


def own_debates():
    return debates.filter(chamber=OuterRef("pk"))


SHAPES = {
    "get": lambda d: debates.get(pk=d.first.pk),
    "get by text": lambda d: debates.get(pk=str(d.first.pk), chamber=d.north),
    "get by uuid": lambda d: Scribe.objects.get(pk=d.ann.pk),
    "get by Q": lambda d: debates.get(Q(title="First") | Q(title="None")),
    "filter": lambda d: debates.filter(chamber=d.north, rating__gte=Decimal("1.5")),
    "exclude to many": lambda d: debates.exclude(keywords__word="red"),
    "slice": lambda d: debates.order_by("-title")[1:3],
    "first and last": lambda d: [debates.first(), debates.last(), debates.latest("created")],
    "in_bulk": lambda d: debates.in_bulk([d.first.pk, d.other.pk]),
    "count": lambda d: [debates.filter(chamber=d.north).count(), debates.distinct()[:2].count()],
    "exists": lambda d: [debates.filter(title=t).exists() for t in ("First", "None")],
    "contains": lambda d: debates.contains(d.first),
    "aggregate": lambda d: debates.aggregate(
        Sum("rating"), top=Max("created"), few=Count("pk", filter=Q(views=0))
    ),
    "of groups": lambda d: Chamber.objects.annotate(n=Count("debates")).aggregate(Avg("n")),
    "values": lambda d: debates.values("title", "rating", "chamber__name"),
    "values with json": lambda d: debates.values("details"),
    "values_list": lambda d: debates.values_list("title", "created"),
    "flat": lambda d: debates.values_list("scribe", flat=True),
    "named": lambda d: debates.values_list("title", "views", named=True),
    "distinct": lambda d: debates.values_list("chamber").order_by("chamber__name").distinct(),
    "annotate": lambda d: debates.annotate(
        low=Lower("title"), more=F("views") + 1, hot=Case(When(views__gt=1, then=1), default=0)
    ),
    "subquery": lambda d: Chamber.objects.annotate(
        top=Subquery(own_debates().order_by("-views").values("title")[:1])
    ).order_by("name"),
    "exists subquery": lambda d: Chamber.objects.filter(Exists(own_debates().filter(views=5))),
    "in subquery": lambda d: debates.filter(chamber__in=Chamber.objects.filter(name="north")),
    "union": lambda d: (
        debates.filter(views=5).order_by().union(debates.filter(title="Other").order_by())
    ).order_by("title"),
    "window": lambda d: debates.annotate(
        n=Window(RowNumber(), partition_by="chamber", order_by="title")
    ).filter(n=1),
    "json key": lambda d: debates.filter(details__tags=["a"]),
    "only": lambda d: debates.only("title"),
    "select_related": lambda d: debates.select_related("chamber", "scribe__seal"),
    "filtered relation": lambda d: Chamber.objects.annotate(
        hot=FilteredRelation("debates", condition=Q(debates__views=5))
    ).values_list("name", "hot__title").order_by("name"),
    "prefetch": lambda d: Chamber.objects.order_by("name").prefetch_related(
        "debates__keywords", "debates__scribe", Prefetch("debates", debates.all()[:1], "top")
    ),
    "forward": lambda d: [(each.chamber, each.scribe) for each in debates.all()],
    "reverse": lambda d: [d.north.debates.all(), d.north.debates.count(), d.south.debates.get()],
    "one to one": lambda d: [Scribe.objects.get(name="Ann").seal, Seal.objects.get().scribe],
    "many to many": lambda d: [d.first.keywords.all(), Keyword.objects.first().debates.all()],
    "generic": lambda d: [d.first.bookmarks.all(), Bookmark.objects.get().target],
    "generic join": lambda d: debates.filter(bookmarks__isnull=False),
    "child": lambda d: [Survey.objects.get(), debates.select_related("survey")],
    "proxy": lambda d: [debates.all(), StickyDebate.objects.all()],
    "dates": lambda d: debates.dates("created", "year"),
    "nothing": lambda d: [debates.none(), debates.filter(pk__in=[]).count()],
}  # fmt: skip


def test_every_shape_is_cached_and_follows_writes(data):
    def rename():
        for each in debates.all():
            each.rating += 1
            each.save()
        Keyword.objects.filter(word="red").update(word="amber")
        Scribe.objects.filter(name="Bob").update(name="Rob")
        Debate.objects.create(chamber=data.north, title="Third", scribe=data.bob)

    for write in (rename, lambda: None):
        for name, read in SHAPES.items():
            expected = described(read(data))
            for _ in range(3):  # A miss, then each of the ways to a hit.
                with cached_queries():
                    assert described(read(data)) == expected, name
            assert selects(lambda: described(read(data))) == 0, name  # noqa: B023
        write()


def test_a_write_costs_only_the_queries_that_it_can_affect(data):
    reads = [
        lambda: list(data.north.debates.select_related("scribe")),
        lambda: list(data.south.debates.values_list("title")),
    ]
    assert all(map(is_cached, reads))
    debates.filter(pk=data.other.pk).update(views=7)
    assert [selects(read) for read in reads] == [0, 0]
    debates.filter(pk=data.other.pk).update(title="New")
    assert [selects(read) for read in reads] == [0, 1]


@pytest.mark.stacks("sqlite-redis", "postgres-redis")
def test_another_process_shares_entries_and_hears_of_writes(stack, data):
    with cached_queries():
        debates.get(pk=data.first.pk)
    reader = stack.process()
    assert reader.call(read_title, data.first.pk) == ("First", 0)
    debates.update(title="New")
    assert reader.call(read_title, data.first.pk) == ("New", 1)


def read_title(pk):
    found = []
    count = selects(lambda: found.append(debates.get(pk=pk).title))
    return found[0], count


@one_stack
def test_a_repeated_query_is_not_compiled_and_a_repeated_get_not_built(data):
    def get():
        return debates.get(pk=data.first.pk).chamber, list(data.north.debates.all())

    def filtered():
        return list(debates.filter(views__lt=9).order_by("title")), debates.count()

    assert is_cached(get)
    assert is_cached(filtered)
    with cached_queries(), mock.patch.object(SQLCompiler, "as_sql", side_effect=AssertionError):
        assert filtered()[1] == 3
        with mock.patch.object(Query, "add_q", side_effect=AssertionError):
            assert get()[0] == data.north


@one_stack
def test_get_raises_as_the_orm_does(data):
    for filters in ({"title": "None"}, {"chamber": data.north}, {"pk": "x"}, {"colour": 1}):
        with pytest.raises(Exception) as expected:
            debates.get(**filters)
        for _ in range(3):
            with cached_queries(), pytest.raises(expected.type) as raised:
                debates.get(**filters)
            assert str(raised.value) == str(expected.value)


@one_stack
def test_each_caller_gets_its_own_values(data):
    for _ in range(4):
        with cached_queries():
            debate, [row], [plain] = (
                debates.get(pk=data.first.pk),
                debates.values("details")[:1],
                debates.values("title")[:1],
            )
            total = debates.aggregate(n=Count("pk"))
        assert (debate.title, plain, total) == ("First", {"title": "First"}, {"n": 3})
        assert debate.details == row["details"] == {"tags": ["a"]}
        assert pickle.loads(pickle.dumps(debate)).title == "First"
        debate.title = plain["title"] = total["n"] = "Edited"
        debate.details["tags"].append("b")
        row["details"].clear()


def test_values_that_look_equal_are_different_keys(data):
    for value in [1, 1.0, True, Decimal("1.0"), Decimal("1.00"), "1", 0.0, -0.0] * 3:
        rows = debates.annotate(given=Value(value))
        expected = described([rows.all(), rows.values_list("given")])
        with cached_queries():
            assert described([rows.all(), rows.values_list("given")]) == expected


@pytest.mark.stacks("sqlite-embedded", "postgres-redis")
def test_the_current_time_zone_is_followed(data):
    debates.update(created=datetime.datetime(2020, 1, 1, 23, tzinfo=datetime.UTC))
    debates.filter(title="First").update(created=datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC))
    new_year_in_tokyo = datetime.datetime(2019, 12, 31, 23, tzinfo=datetime.UTC)
    debates.filter(title="Other").update(created=new_year_in_tokyo)

    def read():
        return described([
            debates.annotate(hour=TruncHour("created")),
            debates.values_list(TruncDate("created")),
            debates.filter(created__date="2020-01-01").count(),
            debates.order_by("created__day", "pk"),
            debates.filter(created__year=2020).count(),
        ])  # fmt: skip

    for zone in ["UTC", "Asia/Tokyo"] * 3:
        with timezone.override(ZoneInfo(zone)):
            expected = read()
            with cached_queries():
                assert read() == expected


class Prefixed(models.Lookup):
    lookup_name = "prefixed"

    def as_sql(self, compiler, connection):
        column, _ = self.process_lhs(compiler, connection)
        return f"{column} = %s", [ambient.get() + self.rhs]


class IsAmbient(models.Transform):
    lookup_name = "is_ambient"

    def as_sql(self, compiler, connection):
        return f"({compiler.compile(self.lhs)[0]} = %s)", [ambient.get() + "rst"]


class AmbientQuery(Query):
    def get_compiler(self, *args, **kwargs):
        narrowed = self.clone()
        narrowed.__class__ = Query
        narrowed.add_q(Q(title__startswith=ambient.get()))
        return narrowed.get_compiler(*args, **kwargs)


class AmbientQuerySet(models.QuerySet):
    def filter(self, **filters):
        return super().filter(title__startswith=ambient.get(), **filters)


class AmbientIterable(ModelIterable):
    def __iter__(self):
        for each in super().__iter__():
            each.note = ambient.get()
            yield each


def with_ambient_iterable():
    rows = debates.all()
    rows._iterable_class = AmbientIterable
    return rows


def with_patched_compiler():
    compile_query = SQLCompiler.as_sql

    def as_sql(self, *args, **kwargs):
        sql, params = compile_query(self, *args, **kwargs)
        return sql, tuple(ambient.get() + each for each in params)

    with mock.patch.object(SQLCompiler, "as_sql", as_sql):
        return list(Chamber.objects.filter(debates__title="rst"))


@one_stack
@pytest.mark.parametrize(
    "read",
    [
        lambda: debates.filter(title__prefixed="rst"),
        lambda: debates.order_by("title__is_ambient", "pk"),
        lambda: debates.filter(pk__in=debates.order_by("title__is_ambient", "pk")[:1]),
        lambda: Scribe.objects.filter(motto="rst").values_list("name"),
        lambda: Scribe.objects.order_by("name"),
        lambda: Scribe.objects.order_by("name").values_list("motto"),
        lambda: Scribe.objects.aggregate(Max("motto")),
        lambda: models.QuerySet(Debate, AmbientQuery(Debate)),
        lambda: AmbientQuerySet(Debate).get(scribe__isnull=ambient.get() == "Se"),
        lambda: AmbientQuerySet(Debate).get(chamber__name="north"),
        with_ambient_iterable,
        with_patched_compiler,
    ],
)
def test_code_that_consults_its_surroundings_is_asked_every_time(data, read):
    Scribe.objects.filter(name="Ann").update(motto="First")
    seen = set()
    with register_lookup(models.CharField, Prefixed, IsAmbient):
        for value in ["Fi", "Fi", "Fi", "Se", "Se", "Fi"]:
            token = ambient.set(value)
            expected = described(read())
            with cached_queries():
                assert described(read()) == expected
            ambient.reset(token)
            seen.add(repr(expected))
    assert len(seen) == 2


@one_stack
def test_receivers_see_each_instance(data):
    def read():
        return list(debates.all())

    assert is_cached(read)
    receiver = mock.Mock(spec=[])
    post_init.connect(receiver, Debate)
    try:
        assert selects(read) == 0
    finally:
        post_init.disconnect(receiver, Debate)
    assert receiver.call_count == 3


if django.VERSION >= (6, 1):

    @one_stack
    def test_fetch_modes_work(data):
        for _ in range(3):
            with cached_queries():
                first, _, other = debates.fetch_mode(models.FETCH_PEERS)
                assert first.chamber == data.north
                assert Debate.chamber.is_cached(other)
                assert debates.get(pk=first.pk).chamber == data.north
                with pytest.raises(django.core.exceptions.FieldFetchBlocked):
                    debates.fetch_mode(models.FETCH_RAISE).get(pk=first.pk).chamber  # noqa: B018


def reasons():
    return {reason for record in records.snapshot() for reason in record.uncached}


@pytest.mark.stacks("sqlite-embedded", "postgres-redis")
@pytest.mark.parametrize(
    ("rows", "why"),
    [
        (debates.order_by("?"), "random"),
        (debates.filter(created__lte=Now()), "clock"),
        (debates.filter(moderations=None), "app.Moderation"),
        (debates.filter(chamber__shop__slug="north"), "shop.Shop"),
        (debates.extra(where=["views >= 0"]), "SQL"),
        (debates.exclude(pk__in=range(-2_001, 0)), "too many parameters"),
    ],
)
def test_what_cannot_be_cached_reads_the_database_and_says_why(data, rows, why):
    assert not is_cached(lambda: list(rows.all()))
    assert any(why in reason for reason in reasons()), reasons()


@one_stack
def test_a_shape_that_never_repeats_stops_being_stored_until_it_does(data):
    def since(moment):
        return debates.filter(created__lte=moment).count()

    start = timezone.now()
    with cached_queries():
        for step in range(evaluation.MAX_COLD_STREAK + 50):
            assert since(start + datetime.timedelta(seconds=step)) == 3
    [record] = [each for each in records.snapshot() if "created" in each.text]
    assert (record.misses, record.uncached) == (evaluation.MAX_COLD_STREAK, {"never repeats": 50})
    later = start + datetime.timedelta(days=1)
    assert [selects(lambda: since(later)) for _ in range(3)] == [1, 1, 0]


@one_stack
def test_a_large_result_is_not_stored_or_offered_again(data):
    with mock.patch.object(source, "MAX_ROWS", 2):
        assert not is_cached(lambda: list(debates.all()))
        assert "too large" in reasons()
        with mock.patch.object(source.QuerySource, "load", side_effect=AssertionError):
            assert selects(lambda: list(debates.all())) == 1
        assert is_cached(lambda: list(debates.all()[:2]))


@one_stack
def test_a_mistake_in_the_planner_only_costs_the_cache(data, caplog):
    with mock.patch("django_cachecontract.queries.shapes.plan_query", side_effect=KeyError):
        assert not is_cached(debates.count)
    assert "isn't cached" in caplog.text


@one_stack
def test_records_hold_no_values(data):
    with cached_queries():
        for titles in (["First"], ["First", "Second"], ["First"]):
            list(debates.filter(title__in=titles).values("pk")[7:9])
        debates.update(title="New")
        list(debates.filter(title__in=["First"]).values("pk")[7:9])
        list(debates.extra(where=["title = 'it''s secret' AND views > 41"]))
    [record] = [each for each in records.snapshot() if " IN (?, …)" in each.text]
    assert (record.contract, record.hits, record.misses) == ("app.Debate.queries", 1, 3)
    assert record.invalidated_by == {"app_debate": 1}
    texts = " ".join(each.text for each in records.snapshot())
    assert not any(value in texts for value in ("First", "secret", "41", "7"))


@one_stack
def test_the_query_log_shows_misses_only(data, settings):
    settings.DEBUG = True
    assert is_cached(lambda: list(debates.select_related("chamber").filter(chamber__name="north")))
    assert len([each for each in connection.queries if "app_debate" in each["sql"]]) == 1
