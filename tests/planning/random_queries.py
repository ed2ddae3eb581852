"""Builds random reads of the forum, from the models' own relations."""

from django.contrib.contenttypes.models import ContentType
from django.db.models import (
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
    Window,
)
from django.db.models.functions import Abs, Lower, RowNumber

from testproject.shop.models import Shop
from tests.app.models.forum import HotTopic, Reply, Topic
from tests.planning.forum import MODELS, plain, unordered, value_for


def relations(model):
    fields = model._meta.get_fields()
    return [f for f in fields if f.related_model in MODELS and f.name != "topic_ptr"]


def is_to_one(field):
    return field.many_to_one or field.one_to_one


class Builder:
    def __init__(self, chance):
        self.chance = chance

    def maybe(self, odds):
        return self.chance.random() < odds

    def path(self, model, steps, *, to_one=False):
        """Some relations in a row, and the model that they end at."""
        names = []
        for _ in range(steps):
            if choices := [f for f in relations(model) if is_to_one(f) or not to_one]:
                field = self.chance.choice(choices)
                names.append(field.name)
                model = field.related_model
        return names, model

    def column(self, model, steps=(0, 0, 1, 1, 2), *, key=False, to_one=False):
        names, end = self.path(model, self.chance.choice(steps), to_one=to_one)
        fields = end._meta.concrete_fields
        field = self.chance.choice([f for f in fields if f.is_relation or f.unique or not key])
        return "__".join([*names, field.attname]), field

    def value(self, field):
        return value_for(field, self.chance)

    def pin(self, model):
        name, field = self.column(model, (0, 0, 0, 1, 2), key=True)
        if self.maybe(0.3):
            return Q((f"{name}__in", [self.value(field) for _ in range(3)]))
        return Q((name, self.value(field)))

    def test(self, model, depth=0):
        name, field = self.column(model)
        kind = self.chance.randrange(11 if depth < 2 else 6)
        value = self.value(field)
        is_text = isinstance(value, str)
        if kind == 0 or value is None:
            return Q((f"{name}__isnull", self.maybe(0.5)))
        if kind == 1 and field.related_model is not ContentType:
            return Q((f"{name}__{self.chance.choice(['gte', 'lt'])}", value))
        if kind == 2 and not field.is_relation and not isinstance(value, bool):
            return Q((name, Lower(F(name)) if is_text else Abs(F(name) - 1)))
        if kind == 3 and type(value) is int:
            other, theirs = self.column(model, key=True)
            return Q((name, F(other) if type(self.value(theirs)) is int else value))
        if kind == 6:
            return self.test(model, depth + 1) | self.test(model, depth + 1)
        if kind == 7:
            return ~self.test(model, depth + 1)
        if kind == 8:
            found = Q(Exists(self.correlated(model, depth)))
            return ~found if self.maybe(0.3) else found
        if kind >= 9:
            relation = self.chance.choice(relations(model) or [None])
            if relation:
                inner = self.filtered(relation.related_model, depth + 1).order_by("pk")
                inner = inner[:2] if self.maybe(0.2) else inner
                return Q((f"{relation.name}__in", inner.values("pk")))
        return Q((name, value))

    def filtered(self, model, depth=0):
        rows = model.objects.all()
        if self.maybe(0.8 if depth == 0 else 0.5):
            rows = rows.filter(self.pin(model))
        for _ in range(self.chance.choice([0, 0, 1, 1, 2])):
            test = self.test(model, depth)
            rows = rows.exclude(test) if self.maybe(0.15) else rows.filter(test)
        return rows

    def correlated(self, model, depth=1):
        choices = [f for f in relations(model) if hasattr(f, "attname") == f.concrete]
        choices = [f for f in choices if not f.many_to_many]
        if not choices:
            return self.filtered(Topic, depth + 1)
        field = self.chance.choice(choices)
        link = ("pk", field.attname) if field.concrete else (field.field.name, "pk")
        return self.filtered(field.related_model, depth + 1).filter((link[0], OuterRef(link[1])))

    def annotated(self, rows):
        model, kind = rows.model, self.chance.randrange(9)
        name, _ = self.column(model, (1, 1, 2))
        if kind == 0:
            return rows.annotate(a=Count(name, distinct=self.maybe(0.5)))
        if kind == 1:
            return rows.annotate(a=Count("pk"), b=Count(name, filter=self.test(model, 2)))
        if kind == 2:
            return rows.annotate(a=Count("pk"), b=Count(name))
        if kind == 3:
            inner = self.correlated(model).order_by("-pk").values("pk")
            return rows.annotate(a=Subquery(inner[:1]))
        if kind == 4:
            return rows.annotate(a=Exists(self.correlated(model)))
        if kind == 5:
            group, _ = self.column(model, to_one=True)
            return rows.annotate(a=Window(RowNumber(), partition_by=group, order_by="pk"))
        if kind == 6 and model is Topic:
            some = FilteredRelation("replies", condition=Q(replies__score=1))
            return rows.annotate(some=some).annotate(a=Count("some"))
        return rows.annotate(a=F(name))

    def read(self):
        """A function that reads the forum, and gives equal data whenever the ORM may."""
        chance = self.chance
        model = chance.choice([*MODELS, Topic, Topic, Reply, HotTopic])
        rows, order = self.filtered(model), []
        if self.maybe(0.4):
            rows = self.annotated(rows)
            if self.maybe(0.25) and not isinstance(rows.query.annotations["a"], Exists):
                rows = rows.filter(a__isnull=False) if self.maybe(0.3) else rows.filter(a__gt=1)
            order = ["-a"] if self.maybe(0.4) else []
        added = [name for name in ("a", "b") if name in rows.query.annotations]
        if self.maybe(0.15):
            rows = rows.distinct()

        ending = chance.randrange(14)
        if ending == 0:
            return _Read(rows, lambda rows: rows.count())
        if ending == 1:
            return _Read(rows, lambda rows: rows.exists())
        if ending == 2:
            name, _ = self.column(model, key=True)
            rows = rows.order_by("pk")[:3] if self.maybe(0.3) and "__" not in name else rows
            return _Read(rows, lambda rows: rows.aggregate(Count(name), Max(name)))
        if ending == 3:
            one, other = (each.order_by().values("pk") for each in (rows, self.filtered(model)))
            combine = chance.choice([one.union, one.intersection, one.difference])
            return _Read(combine(other), unordered)
        if ending == 4 and not added:
            name, _ = self.column(model, key=True)
            return _Read(rows.order_by().values(name).annotate(n=Count("pk")), _counts)
        if ending == 5 and model is Topic:
            totals = Shop.objects.filter(pk=chance.choice([1, 2])).values("pk")
            return _Read(totals.annotate(n=Sum("forum_topics__replies__score")), unordered)

        names = [self.column(model)[0] for _ in range(2)] if ending in (6, 7, 8) else []
        rows = rows.values("pk", *names, *added) if names else self.with_related(rows)
        if self.maybe(0.5):
            return _Read(rows, unordered)
        if self.maybe(0.5):
            order.append(chance.choice(["", "-"]) + self.column(model)[0])
        start = chance.choice([0, 0, 1])
        rows = rows.order_by(*order, "pk", *names, *added)[start : start + chance.choice([1, 2, 3])]
        return _Read(rows, lambda rows: plain(list(rows)))

    def with_related(self, rows):
        model = rows.model
        for _ in range(self.chance.choice([0, 1, 1, 2])):
            names, _ = self.path(model, self.chance.choice([1, 2, 3]), to_one=True)
            if names and "poll" not in names:
                rows = rows.select_related("__".join(names))
        many = [f for f in relations(model) if not is_to_one(f)]
        if many and self.maybe(0.3):
            field = self.chance.choice(many)
            inner = self.filtered(field.related_model, 1).order_by("pk")
            # Django can't slice the prefetch of a generic relation.
            inner = inner[:1] if self.maybe(0.2) and field.name != "flags" else inner
            rows = rows.prefetch_related(Prefetch(field.name, inner, to_attr="fetched"))
        elif self.maybe(0.15):
            rows = rows.prefetch_related("target" if hasattr(model, "target") else None)
        elif not rows.query.select_related and self.maybe(0.4):
            rows = rows.only(self.column(model, (0,))[1].name)
        return rows


def _counts(rows):
    """Of spellings that MariaDB takes for one, a group may show any."""
    return sorted(repr(row).lower() for row in rows)


class _Read:
    def __init__(self, rows, finish):
        self.rows, self.finish = rows, finish

    def __call__(self):
        return self.finish(self.rows.all())

    def __repr__(self):
        return f"{self.rows.query} {self.rows._prefetch_related_lookups}"
