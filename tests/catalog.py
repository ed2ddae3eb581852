"""Rows for the models in tests/app/models/catalog.py, and each contract's truth by the ORM."""

from functools import lru_cache
from types import SimpleNamespace

from django.db.models import Count, Sum

from django_cachecontract import scope, tenant
from tests.app.models.catalog import (
    Brand,
    Cafe,
    Item,
    Label,
    Maker,
    Pair,
    Peg,
    Place,
    Recall,
    Shelf,
    Slot,
)
from tests.harness.factories import ShopFactory


def stock_shop():
    """A shop with two shelves, three items on the first, and one of everything else."""
    shop = ShopFactory()
    shelf, spare, third = (Shelf.objects.create(shop=shop, name=name) for name in "abc")
    brand, maker = Brand.objects.create(name="brand"), Maker.objects.create()
    label = Label.objects.create(name="new")
    items = [
        Item.objects.create(shop=shop, shelf=shelf, brand=brand, maker=maker, code=code, stock=1)
        for code in ("A", "B", "C")
    ]
    items[0].labels.add(label)
    slot = Slot.objects.create(shelf=shelf)
    return SimpleNamespace(
        **{name: value for name, value in locals().items() if name != "name"},
        item=items[0],
        peg=Peg.objects.create(slot=slot, label=label),
        cafe=Cafe.objects.create(shop=shop, name="cafe"),
        pair=Pair.objects.create(shop=shop, number=1),
    )


def keys_of(*shops):
    return {
        "shops": [each.shop.pk for each in shops],
        "items": [item.pk for each in shops for item in each.items] + [987_654],
        "shelves": [s.pk for each in shops for s in (each.shelf, each.spare, each.third)] + [None],
        "slots": [each.slot.pk for each in shops],
        "pegs": [each.peg.pk for each in shops],
        "places": [each.cafe.pk for each in shops],
    }


def plain(value):
    if isinstance(value, list):
        return [plain(each) for each in value]
    if hasattr(value, "_meta"):
        fields = {f.attname: getattr(value, f.attname) for f in value._meta.concrete_fields}
        return fields | {name: plain(joined) for name, joined in value._state.fields_cache.items()}
    return value


def _questions(shop, keys):
    """Each as (contract, keys, a function that gives the ORM's answer for a key).

    The ORM is asked once for each contract, and only if its answer is wanted.
    """

    def lists(rows, *fields):
        return lambda *key: [r for r in rows if tuple(getattr(r, f) for f in fields) == key]

    def one(rows):
        return lambda key: next(iter(lists(rows, "pk")(key)), None)

    items = Item.objects.filter(shop=shop).order_by("pk")
    trusted = items.filter(maker__trusted=True).order_by("maker__rank", "pk")
    labels = Label.objects.filter(item__shop=shop).values_list("item", "name").order_by("name")
    yield Item.cached.by_id, keys["items"], one(items)
    yield Item.cached.on_sale, keys["items"], one(items.filter(active=True))
    yield Item.cached.trusted_one, keys["items"], one(trusted)
    yield Item.cached.labels, keys["items"], lambda pk: [name for of, name in labels if of == pk]
    # Only the database knows which spellings are equal.
    joined, codes = items.select_related("brand"), ["A", "B", "C", "NEW", "a"]
    yield Item.cached.by_code, codes, lambda code: joined.filter(code=code).first()

    shelves, by_code = keys["shelves"], lists(items.order_by("code"), "shelf_id")
    stock = items.order_by().values_list("shelf").annotate(n=Sum("stock"))
    safe = items.exclude(pk__in=Recall.objects.values("item"))
    yield Item.cached.on_shelf, shelves, lambda shelf: by_code(shelf)[:3]
    yield Item.cached.by_two, [(s, True) for s in shelves], lists(items, "shelf_id", "active")
    yield Item.cached.trusted, shelves, lists(trusted, "shelf_id")
    yield Item.cached.new, shelves, lists(items.filter(labels__name="new"), "shelf_id")
    yield Item.cached.safe, shelves, lists(safe, "shelf_id")
    yield Item.cached.stock, shelves, lambda shelf: dict(stock).get(shelf)
    yield Item.cached.by_double, [2, 4, 10], lists(items, "double")
    counted = items.exclude(shelf=None).order_by().values_list("shelf__name")
    yield Item.cached.shelves, [()], lambda: dict(counted.annotate(n=Count("pk")))

    slots = Slot.objects.filter(shelf__shop=shop).order_by("pk")
    yield Slot.cached.by_id, keys["slots"], one(slots)
    yield Slot.cached.by_height, [0, 1], lists(slots, "height")
    pegs = Peg.objects.filter(slot__shelf__shop=shop).order_by("pk")
    yield Peg.cached.by_id, keys["pegs"], one(pegs)
    yield Peg.cached.labelled, [()], lists(pegs.select_related("label"))
    yield Peg.cached.short, [()], lists(pegs.filter(label__size=3))
    cafes = Cafe.objects.filter(shop=shop).order_by("pk")
    yield Place.cached.by_id, keys["places"], one(Place.objects.filter(shop=shop))
    yield Cafe.cached.by_id, keys["places"], one(cafes)
    yield Cafe.cached.by_name, ["cafe", "bar"], lists(cafes, "name")
    pair = one(Pair.objects.filter(shop=shop))
    yield Pair.cached.by_id, [(shop, 1), (shop, 2)], lambda *pk: pair(pk)


def _each_question(shop, keys):
    for reader, wanted, ask in _questions(shop, keys):
        for key in wanted:
            yield reader, key if isinstance(key, tuple) else (key,), ask


@lru_cache(maxsize=4)
def _reads(shop, keys):
    return [(reader, key) for reader, key, _ in _each_question(shop, dict(keys))]


def cached_answers(keys, shops=None):
    found = {}
    for shop in shops or keys["shops"]:
        with scope(), tenant(shop):
            for reader, key in _reads(shop, tuple((k, tuple(v)) for k, v in keys.items())):
                try:
                    value = plain(reader.get(*key))
                except reader.contract.model.DoesNotExist:
                    value = None
                found[shop, reader.contract.label, key] = value
    return found


def true_answers(keys):
    return {
        (shop, reader.contract.label, key): plain(ask(*key))
        for shop in keys["shops"]
        for reader, key, ask in _each_question(shop, keys)
    }


def differences(one, other):
    return {key: (one[key], other[key]) for key in one if one[key] != other[key]}
