"""Small random forums, random writes to them, and a way to compare what was read."""

from contextlib import suppress

from django.contrib.contenttypes.models import ContentType
from django.db import IntegrityError, connection, transaction
from django.db.models import F, Model

from django_cachecontract import scope
from django_cachecontract.queries import cached_queries
from testproject.shop.models import Shop
from tests.app.models.forum import (
    Badge,
    Board,
    Flag,
    Forumite,
    Poll,
    Reply,
    Signature,
    Topic,
)
from tests.harness import loads, wait_until
from tests.harness.crowds import configure
from tests.harness.factories import ShopFactory

MODELS = [Forumite, Signature, Board, Badge, Topic, Poll, Reply, Flag]
Awarded = Topic.badges.through
SHOPS = (1, 2)
#: Few values, so that writes and queries meet. Some are one value to MariaDB.
IDS, NUMBERS, WORDS = (1, 2, 3, 4, 5), (0, 1, 2), ("a", "A", "b", "1", "01")


def start_caching(stack):
    queries = {model._meta.label: {"owner": "forum", "max_stale": 60} for model in [*MODELS, Shop]}
    configure(stack, QUERIES=queries)
    for model in MODELS:
        wait_until(lambda model=model: from_cache(model.objects.exists)[1])


def from_cache(read):
    """What a new request would read, and whether the database was spared."""
    with scope(), cached_queries(), loads() as seen:
        return read(), not seen


def snapshot():
    """Returns a function that puts the forum back as it is now."""

    def rows_of(model):
        return {repr(plain(row)): row for row in model.objects.all()}

    saved = {model: rows_of(model) for model in [*MODELS, Awarded]}

    def restore():
        for model, rows in saved.items():
            now = rows_of(model)
            for key in rows.keys() - now.keys():
                rows[key].save()
            if new := {row.pk for row in now.values()} - {row.pk for row in rows.values()}:
                model.objects.filter(pk__in=new).delete()

    return restore


def value_for(field, chance):
    if field.null and chance.random() < 0.2:
        return None
    if field.related_model is ContentType:
        return ContentType.objects.get_for_model(chance.choice([Topic, Topic, Reply])).pk
    while field.is_relation:
        field = field.target_field
    if field.model is Shop:
        return chance.choice(SHOPS)
    kind = field.get_internal_type()
    if kind == "CharField":
        return chance.choice(WORDS)
    if kind == "BooleanField":
        return chance.random() < 0.6
    return chance.choice(IDS if field.primary_key or field.name == "object_id" else NUMBERS)


def _columns(model):
    return [field for field in model._meta.concrete_fields if not field.generated]


def _new(model, chance):
    values = {field.attname: value_for(field, chance) for field in _columns(model)}
    if model is Poll:
        values["id"] = values["topic_ptr_id"]
    return model(**values)


def empty():
    for model in [Flag, Reply, Topic, Badge, Board, Signature, Forumite]:
        model.objects.all().delete()
    for pk in set(SHOPS) - set(Shop.objects.values_list("pk", flat=True)):
        ShopFactory(pk=pk)


def fill(chance):
    empty()
    for model in [*MODELS, Awarded]:
        for _ in range(2 if model is Poll else 7):
            with suppress(IntegrityError):
                _new(model, chance).save()


def write(chance):
    """Makes one write, in one of the ways that the ORM has. Returns what it was."""
    model = chance.choice([*MODELS, Topic, Topic, Reply, Awarded])
    rows, columns = model.objects.all(), _columns(model)
    others = [field for field in columns if not field.primary_key and field.name != "id"]
    changed = chance.sample(others, min(len(others), chance.choice([1, 1, 2])))
    values = {field.attname: value_for(field, chance) for field in changed}
    by = chance.choice([model._meta.pk, model._meta.pk, chance.choice(columns)])
    where = {by.attname: value_for(by, chance)}
    way = chance.choice(
        ["update"] * 4 + ["create"] * 4 + ["save", "save some", "delete", "add", "bulk", "sql"]
    )
    row = rows.filter(**where).order_by("pk").first()
    for name, value in values.items() if row else ():
        setattr(row, name, value)
    with suppress(IntegrityError), transaction.atomic():
        if way == "update":
            rows.filter(**where).update(**values)
        elif way == "delete":
            rows.filter(**where).delete()
        elif way == "create" or not row:
            (row := _new(model, chance)).save()
            values = {field.attname: getattr(row, field.attname) for field in columns}
        elif way.startswith("save"):
            row.save(update_fields=values if way == "save some" else None)
        elif way == "add":
            Topic.objects.filter(board=chance.choice(IDS)).update(score=2 - F("score"))
        elif way == "bulk":
            rows.bulk_update([row], list(values))
        else:
            field, quote = changed[0], connection.ops.quote_name
            with connection.cursor() as cursor:
                cursor.execute(
                    f"UPDATE {quote(field.model._meta.db_table)} SET {quote(field.column)} = %s "
                    f"WHERE {quote(field.model._meta.pk.column)} = %s",
                    [values[field.attname], row.pk],
                )
    return f"{way} {model.__name__} where {where}: {values}"


def plain(value, seen=()):
    """A result as data, with whatever was joined or prefetched into its instances."""
    if isinstance(value, Model):
        if any(value is each for each in seen):
            return type(value).__name__
        held = {name: each for name, each in vars(value).items() if not name.startswith("_")}
        held |= value._state.fields_cache
        for name, rows in getattr(value, "_prefetched_objects_cache", {}).items():
            held[name] = sorted(rows, key=lambda row: row.pk)
        return type(value).__name__, plain(held, (*seen, value))
    if isinstance(value, dict):
        return {name: plain(each, seen) for name, each in sorted(value.items())}
    if isinstance(value, list | tuple):
        return [plain(each, seen) for each in value]
    return value


def unordered(rows):
    return sorted(plain(list(rows)), key=repr)
