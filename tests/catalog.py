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
    return SimpleNamespace(
        **{name: value for name, value in locals().items() if name != "name"},
        item=items[0],
        slot=Slot.objects.create(shelf=shelf),
        cafe=Cafe.objects.create(shop=shop, name="cafe"),
        pair=Pair.objects.create(shop=shop, number=1),
    )


def keys_of(*shops):
    return {
        "shops": [each.shop.pk for each in shops],
        "items": [item.pk for each in shops for item in each.items] + [987_654],
        "shelves": [s.pk for each in shops for s in (each.shelf, each.spare, each.third)] + [None],
        "slots": [each.slot.pk for each in shops],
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
    """Each as (contract, key, a function that gives the ORM's answer)."""
    items = Item.objects.filter(shop=shop).order_by("pk")
    for pk in keys["items"]:
        one = items.filter(pk=pk)
        yield Item.cached.by_id, (pk,), one.first
        yield Item.cached.on_sale, (pk,), one.filter(active=True).first
        yield Item.cached.trusted_one, (pk,), one.filter(maker__trusted=True).first
        names = Label.objects.filter(item__in=one).order_by("name").values_list("name", flat=True)
        yield Item.cached.labels, (pk,), lambda names=names: list(names)
    for code in ("A", "B", "C", "NEW", "a"):
        yield Item.cached.by_code, (code,), items.select_related("brand").filter(code=code).first
    for shelf in keys["shelves"]:
        on = items.filter(shelf=shelf)
        yield Item.cached.on_shelf, (shelf,), on.order_by("code")[:3].__iter__
        yield Item.cached.by_two, (shelf, True), on.filter(active=True).__iter__
        trusted = on.filter(maker__trusted=True).order_by("maker__rank", "pk")
        yield Item.cached.trusted, (shelf,), trusted.__iter__
        yield Item.cached.new, (shelf,), on.filter(labels__name="new").__iter__
        yield Item.cached.safe, (shelf,), on.exclude(pk__in=Recall.objects.values("item")).__iter__
        yield Item.cached.stock, (shelf,), lambda on=on: on.aggregate(n=Sum("stock"))["n"]
    for double in (2, 4, 10):
        yield Item.cached.by_double, (double,), items.filter(double=double).__iter__
    counted = (
        items.exclude(shelf=None).order_by().values_list("shelf__name").annotate(n=Count("pk"))
    )
    yield Item.cached.shelves, (), lambda: dict(counted)
    slots = Slot.objects.filter(shelf__shop=shop).order_by("pk")
    for pk in keys["slots"]:
        yield Slot.cached.by_id, (pk,), slots.filter(pk=pk).first
    for height in (0, 1):
        yield Slot.cached.by_height, (height,), slots.filter(height=height).__iter__
    for model in (Place, Cafe):
        for pk in keys["places"]:
            yield model.cached.by_id, (pk,), model.objects.filter(shop=shop, pk=pk).first
    for name in ("cafe", "bar"):
        cafes = Cafe.objects.filter(shop=shop, name=name).order_by("pk")
        yield Cafe.cached.by_name, (name,), cafes.__iter__
    for number in (1, 2):
        yield Pair.cached.by_id, (shop, number), Pair.objects.filter(pk=(shop, number)).first


@lru_cache(maxsize=4)
def _reads(shop, keys):
    return [(reader, key) for reader, key, _ in _questions(shop, dict(keys))]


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
    found = {}
    for shop in keys["shops"]:
        for reader, key, ask in _questions(shop, keys):
            value = ask()
            value = list(value) if hasattr(value, "__next__") else value
            found[shop, reader.contract.label, key] = plain(value)
    return found


def differences(one, other):
    return {key: (one[key], other[key]) for key in one if one[key] != other[key]}
