"""The planner by itself. No test here may touch a database, and pytest-django sees to that."""

from functools import partial

import pytest
from django.apps import apps
from django.db import connection
from django.db.models import CharField, Count, DateField, F, Func, Lookup, Q, Subquery, Value
from django.db.models.expressions import RawSQL
from django.db.models.functions import Cast, Lower, Now, Random
from django.db.models.sql import Query

from django_cachecontract.planning.changes import Change
from django_cachecontract.planning.planner import Refusal, plan_query
from django_cachecontract.planning.query_dependencies import MAX_VALUES, Unwatched
from django_cachecontract.planning.tables import has_one_spelling
from django_cachecontract.planning.watches import BY_COLUMN, Watch, by_table, watches_of
from testproject.shop.models import Shop
from tests.app.models.forum import Board, Flag, Forumite, Reply, Topic

topics = Topic.objects.all()
one_spelling = partial(has_one_spelling, connection=connection)
WATCHES = by_table(
    watch
    for model in apps.get_models(include_auto_created=True)
    for watch in watches_of(model, one_spelling)
)


def plan(rows, watches=WATCHES):
    return plan_query(rows.query, connection, watches, tenant_model=Shop)


def params_of(rows):
    return rows.query.get_compiler(connection=connection).as_sql()[1]


def ways(rows):
    """For each table: its watched columns, and where their values come from."""

    def way(step):
        if not step.link:
            return step.by_params.watch.table, *step.by_params.watch.columns
        is_known = step.link.place is not None or step.link.shares_values
        return step.link.watch.table, *step.link.watch.columns, "result" if is_known else "probe"

    return [way(step) for step in plan(rows).steps]


def test_a_models_fixed_watches():
    def columns(model, **options):
        return {watch.columns for watch in watches_of(model, one_spelling, **options)}

    assert columns(Board) == {(), ("id",), ("shop_id",), ("shop_id", "slug")}
    assert columns(Flag) == {(), ("id",), ("content_type_id",), ("object_id",)}
    assert ("karma",) in columns(Forumite, tenant_field=Forumite._meta.get_field("karma"))
    assert {w.columns for w in watches_of(Board, lambda field: field.name != "slug")} == {
        (),
        ("id",),
        ("shop_id",),
    }


TOPICS = ("app_topic", "shop_id")


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (topics.filter(shop=1, pk=2), [("app_topic", "id")]),
        (topics.filter(shop=1, board=2), [("app_topic", "board_id")]),
        (topics.filter(shop=1, author=2), [TOPICS]),
        (topics.filter(author=None), [("app_topic", "author_id")]),
        (topics.filter(Q(shop=1) | Q(board=2)), [("app_topic",)]),
        (topics.filter(shop__gte=1), [("app_topic",)]),
        (
            topics.filter(shop=1).select_related("board")[:5],
            [TOPICS, ("app_board", "id", "result")],
        ),
        (topics.filter(shop=1, board__slug="a"), [TOPICS, ("app_board", "id", "probe")]),
        (topics.filter(shop=1).order_by("board__slug"), [TOPICS, ("app_board", "id", "result")]),
        (topics.filter(shop=1).order_by("board__slug")[:5], [TOPICS, ("app_board", "id", "probe")]),
        (
            topics.filter(shop=1).annotate(n=Count("replies"))[5:9],
            [TOPICS, ("app_reply", "topic_id", "result")],
        ),
        (
            topics.filter(shop=1).values("pk", "replies__score")[5:9],
            [TOPICS, ("app_reply", "topic_id", "probe")],
        ),
        (
            topics.filter(shop=1).annotate(a=Count("pk"), b=Count("replies")).filter(a=2),
            [TOPICS, ("app_reply", "topic_id", "probe")],
        ),
        (
            topics.filter(pk=1, pk__in=topics.filter(shop=1).order_by("score").values("pk")[:1]),
            [("app_topic", "id"), TOPICS],
        ),
        (topics.filter(pk=1, replies__score=1), [("app_topic", "id"), ("app_reply", "topic_id")]),
    ],
)
def test_the_narrowest_sound_watches(rows, expected):
    assert ways(rows) == expected


def test_a_plan_serves_every_query_with_its_sql():
    planned = plan(topics.filter(score=7, shop=1))
    other = topics.filter(score=1, shop=7)

    def is_reached_from(shop):
        change = Change("app_topic", "INSERT", ("shop_id",), ((shop,),))
        return bool(change.affected_keys(WATCHES) & set(planned.keys_before(params_of(other))))

    assert planned.sql == plan(other).sql
    assert (is_reached_from(7), is_reached_from(1)) == (True, False)


def test_planning_leaves_the_query_as_it_was():
    rows = topics.filter(shop=1, pk__in=Reply.objects.values("topic")).select_related("board")
    before = str(rows.query), dict(rows.query.alias_refcount)

    plan(rows)

    assert (str(rows.query), rows.query.alias_refcount) == before


def test_a_long_list_of_ids_costs_few_keys():
    few, many = (topics.filter(pk__in=range(n)) for n in (MAX_VALUES, MAX_VALUES * 10))

    assert len(plan(few).keys_before(params_of(few))) == 2 * MAX_VALUES + 1
    assert len(plan(many).keys_before(params_of(many))) == 2


def test_a_long_list_of_ids_falls_back_to_the_tenant():
    many, all_of_them = topics.filter(shop=1, pk__in=range(MAX_VALUES + 1)), topics.filter(shop=1)

    assert plan(many).keys_before(params_of(many)) == plan(all_of_them).keys_before([1])


def test_a_table_with_no_watch_is_named():
    only_topics = {"app_topic": WATCHES["app_topic"]}

    assert plan(topics.exclude(replies__score=1), only_topics).unwatched == {"app_reply"}
    assert plan(topics, {"app_topic": [Watch("app_topic", ("shop_id",))]}).unwatched
    assert plan(topics, {"app_topic": [Watch("app_topic", (), ("title",))]}).unwatched
    from_before_a_migration = Watch("app_topic", (), (BY_COLUMN, "id", "title"))
    assert plan(topics, {"app_topic": [from_before_a_migration]}).unwatched


def test_a_value_spelled_unlike_its_column_is_never_taken_for_a_key():
    rows = topics.filter(shop=Value("01"))
    planned = plan(rows, {"app_topic": [Watch("app_topic", ("shop_id",))]})

    with pytest.raises(Unwatched):
        planned.keys_before(params_of(rows))


class Shout(Func):
    function = "UPPER"


class Sequence(Func):
    function = "NEXTVAL"


class Moody(Lower):
    def as_sql(self, compiler, connection):
        return super().as_sql(compiler, connection)


class Unequal(Lookup):
    def as_sql(self, compiler, connection):
        return "{} <> {}".format(*(compiler.compile(e)[0] for e in (self.lhs, self.rhs))), []


class Counted(Subquery):
    template = "(SELECT COUNT(*) FROM (%(subquery)s) counted)"


class OwnQuery(Query):
    pass


@pytest.mark.parametrize(
    ("rows", "refusal"),
    [
        (topics.annotate(n=Lower("title")), None),
        (topics.annotate(n=Shout("title")), None),
        (topics.annotate(n=Func("score", function="abs")), None),
        (topics.annotate(n=Now()), Refusal.CLOCK),
        (topics.annotate(n=Cast(Value("today"), DateField())), Refusal.CLOCK),
        (topics.order_by("?"), Refusal.RANDOM),
        (topics.filter(pk__in=topics.filter(score__gt=Random()).values("pk")), Refusal.RANDOM),
        (topics.annotate(n=Sequence("title")), Refusal.UNKNOWN_FUNCTION),
        (topics.annotate(n=Lower("title", function="RANDOMBLOB")), Refusal.UNKNOWN_FUNCTION),
        (topics.annotate(n=Func("score", function="ABS", template="1")), Refusal.CUSTOM_SQL),
        (topics.annotate(n=Moody("title")), Refusal.CUSTOM_SQL),
        (topics.filter(Unequal(F("score"), F("views"))), Refusal.CUSTOM_SQL),
        (topics.annotate(n=Counted(Reply.objects.values("pk"))), Refusal.CUSTOM_SQL),
        (type(topics)(Topic, OwnQuery(Topic)), Refusal.CUSTOM_SQL),
        (topics.annotate(n=RawSQL("1", (), CharField())), Refusal.RAW_SQL),
        (topics.extra(where=["score = 1"]), Refusal.RAW_SQL),
        (topics.extra(tables=["app_reply"]), Refusal.RAW_SQL),
        (topics.select_for_update(), Refusal.LOCK),
    ],
)
def test_why_a_query_cant_be_cached(rows, refusal):
    assert plan(rows).refusal == refusal


def test_what_raw_sql_may_read_is_depended_on():
    raw = RawSQL("SELECT MAX(id) FROM app_reply WHERE app_topic.views > 1", (), CharField())

    found = {read.table: read.columns for read in plan(topics.values(n=raw)).tables}

    assert found["app_reply"] is None
    assert "views" in found["app_topic"]
    assert "title" not in found["app_topic"]


def test_a_writer_that_knows_nothing_of_sparing_still_reaches_the_entry():
    rows = topics.filter(pk=1).values("title")
    [watch] = [each for each in WATCHES["app_topic"] if each.columns == ("id",)]
    held = set(plan(rows).keys_before(params_of(rows)))

    assert watch.affected_by(["title"])
    assert {watch.key(["1"]), watch.key()} <= held
    assert held.isdisjoint(watch.keys_written([("1",)], ["views"]))
    assert not held.isdisjoint(watch.keys_written([("1",)], ["views", "title"]))
