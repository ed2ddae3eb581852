"""Ordinary queries, each with a write that must reach it and the writes that must not."""

import pytest
from django.core.paginator import Paginator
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
)
from django.db.models.functions import Coalesce, Lower, Rank

from testproject.shop.models import Shop
from tests.app.models.forum import (
    Badge,
    Board,
    Flag,
    Forumite,
    HotTopic,
    Poll,
    Reply,
    Signature,
    Topic,
)
from tests.planning import forum
from tests.planning.forum import from_cache, plain

topics, replies, members, boards = Topic.objects, Reply.objects, Forumite.objects, Board.objects
ours = topics.filter(shop=1).order_by("pk")


def fill():
    """Shop 1 has the ids below 10. Shop 2 has the same rows, with ids 10 higher."""
    forum.empty()
    for shop, n in [(1, 0), (2, 10)]:
        for pk in (n + 1, n + 2, n + 3):
            members.create(pk=pk, name=f"m{pk}", karma=pk - n, mentor_id=n + 1)
        Signature.objects.create(pk=n + 1, member_id=n + 1, text="hello")
        boards.create(pk=n + 1, shop_id=shop, slug="open")
        boards.create(pk=n + 2, shop_id=shop, slug="closed", is_open=False)
        for model, k, board in [(Topic, 1, 1), (Topic, 2, 1), (Poll, 3, 2)]:
            model.objects.create(
                pk=n + k, shop_id=shop, board_id=n + board, author_id=n + k, title=f"t{k}", score=k
            )
        for k in (1, 2):
            replies.create(pk=n + k, topic_id=n + 1, author_id=n + k, quoted_id=n + 9, score=k)
        Badge.objects.create(code=f"b{n + 1}").topics.add(n + 1)
        Flag.objects.create(pk=n + 1, target=topics.get(pk=n + 1), weight=1)


def change(model, pk, **values):
    return lambda: model.objects.filter(pk=pk).update(**values)


def add_topic(**values):
    return lambda: topics.create(**{"pk": 4, "shop_id": 1, "board_id": 1, "title": "t4"} | values)


def add_reply(topic=2, **values):
    return lambda: replies.create(pk=3, topic_id=topic, author_id=3, quoted_id=1, **values)


retitle, rescore = change(Topic, 1, title="new"), change(Topic, 1, score=9)
rename, reopen = change(Forumite, 1, name="new"), change(Board, 2, is_open=True)
of_topic = replies.filter(topic=OuterRef("pk"))


def award():
    topics.get(pk=2).badges.add("b1")


#: No write to the other shop may cost these anything.
NARROW = {
    "get": (lambda: topics.get(pk=1), retitle),
    "get, by an id as text": (lambda: topics.get(pk="01"), retitle),
    "get, by a unique pair": (lambda: boards.get(shop=1, slug="closed"), reopen),
    "a missing row": (lambda: topics.filter(pk=4).first(), add_topic()),
    "in_bulk": (lambda: topics.in_bulk([1, 4]), add_topic()),
    "a row leaves": (lambda: ours.all(), change(Topic, 1, shop=2)),
    "a row arrives": (lambda: ours.all(), change(Topic, 12, shop=1)),
    "a row is deleted": (lambda: ours.all(), lambda: topics.filter(pk=2).delete()),
    "a range": (lambda: ours.filter(score__gt=2), rescore),
    "text in any case": (lambda: ours.filter(title__icontains="NEW"), retitle),
    "OR within a tenant": (lambda: ours.filter(Q(score=9) | Q(title="t2")), rescore),
    "OR of one column": (lambda: topics.filter(Q(board=1) | Q(board=2)).count(), add_topic()),
    "exclude": (lambda: ours.exclude(score=9), rescore),
    "two columns compared": (lambda: ours.filter(score__gt=F("author_id")), rescore),
    "a generated column": (lambda: ours.values("double"), rescore),
    "a slice": (lambda: ours.order_by("-score")[:1], rescore),
    "a later page": (lambda: Paginator(ours.order_by("score"), 2).page(2).object_list, rescore),
    "last": (lambda: ours.last(), add_topic()),
    "count": (lambda: ours.count(), add_topic()),
    "count of a slice": (lambda: ours.distinct()[1:9].count(), add_topic()),
    "exists": (lambda: ours.filter(score=9).exists(), rescore),
    "aggregate": (lambda: ours.aggregate(Avg("score"), Max("title")), rescore),
    "distinct values": (
        lambda: ours.order_by("views").values("views").distinct(),
        change(Topic, 1, views=1),
    ),
    "groups": (lambda: ours.order_by("board").values("board").annotate(Sum("score")), rescore),
    "only": (lambda: ours.only("title"), retitle),
    "CASE": (lambda: ours.values(n=Case(When(score=9, then=1), default=0)), rescore),
    "functions": (lambda: ours.values(n=Coalesce(Lower("author__name"), Value(""))), rename),
    "a foreign key": (lambda: topics.get(pk=1).author, rename),
    "a reverse foreign key": (lambda: topics.get(pk=2).replies.all(), add_reply()),
    "a reverse one-to-one": (lambda: members.get(pk=1).signature, change(Signature, 1, text="")),
    "select_related": (lambda: ours.select_related("author__mentor"), rename),
    "select_related, to a row that appears": (
        lambda: ours.select_related("author__signature"),
        lambda: Signature.objects.create(pk=2, member_id=2),
    ),
    "select_related, to another tenant's row": (
        lambda: ours.select_related("board"),
        change(Topic, 1, board=12),
    ),
    "a join that drops rows": (
        lambda: replies.filter(topic=1).select_related("quoted").order_by("pk"),
        lambda: members.create(pk=9, name="m9"),
    ),
    "a filter through a join": (lambda: ours.filter(board__is_open=True), reopen),
    "one row that a join hides": (lambda: topics.filter(pk=3, board__is_open=True), reopen),
    "a later page of a to-many": (
        lambda: ours.order_by("-pk").values("pk", "replies__score")[2:3],
        lambda: [replies.create(pk=pk, topic_id=3, author_id=1, quoted_id=1) for pk in (3, 4)],
    ),
    "an order by a subquery": (
        lambda: ours.annotate(n=Exists(of_topic)).order_by("-n", "-pk")[:1],
        add_reply(),
    ),
    "an order through a join": (
        lambda: ours.order_by("-author__karma")[:1],
        change(Forumite, 1, karma=9),
    ),
    "a tenant through a join": (lambda: replies.filter(topic__shop=1).count(), add_reply()),
    "a table joined twice": (
        lambda: ours.filter(author__mentor__name="new").values("author__name"),
        rename,
    ),
    "a filter on a to-many": (lambda: ours.filter(replies__score=5), add_reply(score=5)),
    "exclude on a to-many": (lambda: ours.exclude(replies__score=5), add_reply(score=5)),
    "rows without children": (lambda: ours.filter(replies=None), add_reply()),
    "children counted": (lambda: ours.annotate(n=Count("replies"))[1:2], add_reply()),
    "HAVING": (lambda: ours.annotate(n=Count("replies")).filter(n=1), add_reply()),
    "an order by a count": (
        lambda: ours.annotate(n=Count("replies")).order_by("n", "-pk")[:1],
        add_reply(topic=3),
    ),
    "FilteredRelation": (
        lambda: ours.annotate(r=FilteredRelation("replies", condition=Q(replies__score=5))).values(
            "r__score"
        ),
        add_reply(score=5),
    ),
    "IN a subquery": (
        lambda: topics.filter(board__in=boards.filter(shop=1, is_open=True)).count(),
        reopen,
    ),
    "a subquery's value": (
        lambda: ours.values(n=Subquery(of_topic.order_by("pk").values("score")[:1])),
        add_reply(),
    ),
    "EXISTS": (lambda: ours.filter(Exists(of_topic)), add_reply()),
    "NOT EXISTS": (lambda: ours.filter(~Exists(of_topic)), add_reply()),
    "a union": (
        lambda: topics.filter(board=2).union(topics.filter(author=1)).order_by("pk"),
        retitle,
    ),
    "a window": (lambda: ours.annotate(n=Window(Rank(), order_by="score")).filter(n=1), rescore),
    "count of a window": (
        lambda: ours.annotate(n=Window(Rank(), order_by="score")).filter(n=1).count(),
        change(Topic, 2, score=1),
    ),
    "count of a union": (
        lambda: topics.filter(board=2).union(ours.order_by()).count(),
        add_topic(),
    ),
    "many-to-many": (lambda: topics.get(pk=2).badges.all(), award),
    "many-to-many, backwards": (lambda: ours.filter(badges="b1"), award),
    "a prefetch": (lambda: ours.prefetch_related("replies__author"), rename),
    "a prefetch of a foreign key": (lambda: ours.prefetch_related("author"), rename),
    "a prefetch of a many-to-many": (lambda: ours.prefetch_related("badges"), award),
    "a sliced prefetch": (
        lambda: ours.prefetch_related(Prefetch("replies", replies.order_by("-score")[:1], "best")),
        change(Reply, 1, score=9),
    ),
    "a generic foreign key": (lambda: Flag.objects.get(pk=1).target, retitle),
    "a generic relation": (lambda: topics.get(pk=1).flags.all(), change(Flag, 1, weight=2)),
    "a filter on a generic relation": (
        lambda: ours.filter(flags__weight=2),
        change(Flag, 1, weight=2),
    ),
    "a child, by its parent's column": (lambda: Poll.objects.get(pk=3), change(Topic, 3, score=9)),
    "a child, by its own column": (lambda: Poll.objects.filter(shop=1), change(Poll, 3, votes=1)),
    "a proxy's ordering": (lambda: HotTopic.objects.filter(shop=1)[:1], change(Board, 2, slug="z")),
    "the tenant's own row": (
        lambda: Shop.objects.filter(pk=1).aggregate(n=Count("forum_topics__replies")),
        add_reply(),
    ),
}
#: These say nothing of whose rows they want.
WIDE = {
    "everything": (lambda: topics.order_by("pk"), add_topic()),
    "OR of two columns": (
        lambda: topics.filter(Q(shop=1) | Q(score=9)).count(),
        change(Topic, 11, score=9),
    ),
    "NOT": (lambda: topics.exclude(shop=1).count(), add_topic(shop_id=2)),
    "a range of keys": (lambda: topics.filter(pk__gte=3).count(), add_topic()),
    "a transform of a key": (lambda: members.filter(name__iexact="NEW"), rename),
    "a key that is text": (lambda: Badge.objects.get(pk="b1"), change(Badge, "b1", rank=1)),
    "a key compared with a float": (lambda: topics.filter(pk=Value(1.0)), retitle),
    "a new row without children": (
        lambda: topics.filter(replies__topic=None).count(),
        add_topic(),
    ),
    "NULL after a LEFT JOIN": (lambda: topics.filter(replies__topic=None).count(), add_reply()),
}


def write_to_the_other_shop():
    for model in forum.MODELS:
        if model is not Badge:
            for row in model.objects.filter(pk__gt=10):
                row.save()
    topics.create(pk=14, shop_id=2, board_id=11, author_id=11).replies.create(
        pk=13, author_id=11, quoted_id=11
    )
    topics.filter(pk=14).delete()


def reading(query):
    def read():
        result = query()
        return plain(list(result) if hasattr(result, "query") else result)

    return read


@pytest.fixture
def cached_forum(stack):
    forum.start_caching(stack)
    fill()


@pytest.mark.stacks("sqlite-redis", "postgres-embedded", "mariadb-redis")
def test_each_shape_is_served_from_the_cache_until_a_write_changes_it(cached_forum):
    restore = forum.snapshot()
    for name, (query, write) in (NARROW | WIDE).items():
        read = reading(query)
        before = read()
        assert from_cache(read)[0] == before, name
        # The second read is recognised by its SQL, and the third without compiling any.
        assert [from_cache(read), from_cache(read)] == [(before, True)] * 2, name
        write()
        assert from_cache(read)[0] == read() != before, name
        restore()


@pytest.mark.stacks("sqlite-embedded", "postgres-redis")
def test_writes_to_another_tenant_cost_a_narrow_shape_nothing(cached_forum):
    reads = {name: reading(query) for name, (query, _) in NARROW.items()}
    for read in reads.values():
        from_cache(read)

    write_to_the_other_shop()

    assert [name for name, read in reads.items() if not from_cache(read)[1]] == []


@pytest.mark.stacks("sqlite-embedded", "postgres-redis", "mariadb-redis")
def test_a_write_spares_the_queries_that_never_read_its_columns(cached_forum):
    blind = [
        reading(lambda: ours.values("title")),
        reading(lambda: ours.count()),
        reading(lambda: topics.defer("views", "double").get(pk=1)),
        reading(lambda: replies.filter(topic__score=1).order_by("pk")),
    ]
    seeing = [reading(lambda: ours.values("views")), reading(lambda: topics.get(pk=1))]
    for read in blind + seeing:
        from_cache(read)

    topics.filter(pk=1).update(views=F("views") + 1)

    assert [from_cache(read) for read in blind] == [(read(), True) for read in blind]
    assert [from_cache(read) for read in seeing] == [(read(), False) for read in seeing]


@pytest.mark.stacks("sqlite-embedded")
def test_past_the_limit_of_linked_rows_a_query_depends_on_more(cached_forum, monkeypatch):
    monkeypatch.setattr("django_cachecontract.planning.query_dependencies.MAX_VALUES", 1)
    restore = forum.snapshot()
    for name in ["select_related", "a filter through a join", "in_bulk", "a prefetch"]:
        query, write = NARROW[name]
        before, _ = from_cache(read := reading(query))
        write()
        assert from_cache(read)[0] == read() != before, name
        restore()
