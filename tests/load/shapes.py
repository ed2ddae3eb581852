"""Entries of each kind and size. Each shape makes its rows, and gives a reader and its keys."""

from tests.app.models.resilience import Datasheet, Spare


def spares(shop, count, **values):
    return Spare.objects.bulk_create(Spare(shop=shop, code=n, **values) for n in range(count))


def sheets(**values):
    parent = Datasheet.objects.create()
    return Datasheet.objects.bulk_create(Datasheet(parent=parent, **values) for _ in range(30))


def lists(shop):
    Spare.objects.bulk_create(Spare(shop=shop, code=n, bin=n % 6 + 1) for n in range(300))
    return range(1, 7)


FACTS = {f"fact {n}": [n, "é😀", {"deep": n / 3}] for n in range(50)}
SHAPES = {
    "narrow": lambda shop: (Spare.cached.by_id, spares(shop, 60)),
    "absent": lambda shop: (Spare.cached.by_id, range(-1060, -1000)),
    "wide": lambda shop: (Datasheet.cached.by_id, sheets()),
    "joined": lambda shop: (Datasheet.cached.joined, sheets()),
    "json": lambda shop: (Datasheet.cached.by_id, sheets(facts=FACTS)),
    "text": lambda shop: (Spare.cached.by_id, spares(shop, 30, name="x" * 5000 + "😀")),
    "list": lambda shop: (Spare.cached.in_bin, lists(shop)),
    "value": lambda shop: (Spare.cached.name, spares(shop, 30, name="x" * 5000 + "😀")),
}
