"""Each story is told with the plain ORM, a contract and cached queries, and must end alike."""

from contextlib import contextmanager

from concurrency.exceptions import RecordModifiedError
from django.db import transaction
from django.test import TransactionTestCase
from django.utils.translation import override
from django_scopes import scope as scoped_to
from django_scopes import scopes_disabled
from djmoney.money import Money

from django_cachecontract import StaleCopy, cached_queries, scope, tenant
from django_cachecontract.testing import capture_reads
from zoo.models import Animal, Bird, Cage, Keeper, Leaflet, Shift, Sign, Stock, Taxon, Ticket


def money(get, read):
    pk = Ticket.objects.create(price=Money(5, "USD")).pk
    ticket = get(Ticket, pk)
    before, ticket.price = ticket.price, Money(700, "JPY")
    ticket.save()
    dear = read(lambda: Ticket.objects.filter(pk=pk, price__gt=Money(6, "JPY")).count())
    return before, get(Ticket, pk).price, dear


def concurrency(get, read):
    pk = Stock.objects.create().pk
    one, two = get(Stock, pk), get(Stock, pk)
    one.bales -= 30
    one.save()
    two.bales -= 50
    try:
        two.save()
        was_refused = False
    except (RecordModifiedError, StaleCopy):
        was_refused = True
    return was_refused, get(Stock, pk).bales, get(Stock, pk).version


def trees(get, read):
    root = Taxon.objects.create(name="root")
    birds, fish = (Taxon.objects.create(name=name, parent=get(Taxon, root.pk)) for name in "bf")
    owl = Taxon.objects.create(name="owl", parent=get(Taxon, fish.pk))

    def outline():
        below = get(Taxon, root.pk)
        return read(lambda: [(t.name, t.level, t.lft) for t in below.get_descendants()])

    before, moved = outline(), get(Taxon, owl.pk)
    moved.parent = get(Taxon, birds.pk)
    moved.save()
    renamed = get(Taxon, fish.pk)
    renamed.name = "fishes"
    renamed.save()
    return before, outline()


def polymorphism(get, read):
    pk = Bird.objects.create(name="owl").pk
    bird = get(Animal, pk)
    bird.span = 3
    bird.save()
    again = get(Animal, pk)
    return type(again), again.span, read(lambda: [type(a) for a in Animal.objects.filter(pk=pk)])


def history(get, read):
    cage = get(Cage, Cage.objects.create().pk)
    cage.size = 2
    changed = cage.tracker.changed()
    cage.save()
    cage = get(Cage, cage.pk)
    cage.colour = "red"
    cage.save(update_fields=["colour"])
    return changed, read(lambda: list(cage.history.values_list("size", "colour", "history_type")))


def translated_columns(get, read):
    pk = Sign.objects.create(text_en="Exit", text_de="Ausgang").pk
    with override("de"):
        sign = get(Sign, pk)
        sign.text = "Notausgang"
        sign.save()
    found = []
    for language in ("en", "de", "en"):
        with override(language):
            found += [get(Sign, pk).text, read(Sign.objects.filter(pk=pk, text="Exit").exists)]
    return found


def translated_rows(get, read):
    with override("en"):
        pk = Leaflet.objects.create(title="Map").pk
    with override("de"):
        leaflet = get(Leaflet, pk)
        leaflet.title = "Karte"
        leaflet.save()
    found = []
    for language in ("en", "de"):
        with override(language):
            found.append(read(lambda: get(Leaflet, pk).title))
    return found


def scopes(get, read):
    keepers = [Keeper.objects.create() for _ in range(2)]
    with scopes_disabled():
        shifts = [Shift.objects.create(keeper=k, hours=n) for n, k in enumerate(keepers)]
    found = []
    for keeper, shift in zip(keepers, shifts, strict=True):
        with scoped_to(keeper=keeper), tenant(keeper):
            own = get(Shift, shift.pk)
            own.hours += 10
            own.save()
            found.append(read(lambda: [each.hours for each in Shift.objects.all()]))
    return found


def plainly(action):
    return action()


def warmly(action):
    """Twice, so that the answer is a hit."""
    for _ in range(2):
        with scope(), cached_queries():
            found = action()
    return found


def by_orm(model, pk):
    return model.objects.get(pk=pk)


def by_contract(model, pk):
    model.cached.by_id.get(pk)
    return model.cached.by_id.get(pk)


def by_cached_query(model, pk):
    return warmly(lambda: by_orm(model, pk))


class Stories(TransactionTestCase):
    def tell(self, story):
        expected = story(by_orm, plainly)
        for get, read in ((by_contract, plainly), (by_cached_query, warmly)):
            with self.subTest(get.__name__), self.some_hits():
                self.assertEqual(story(get, read), expected)
            with self.subTest(f"{get.__name__}, in a transaction"), transaction.atomic():
                self.assertEqual(story(get, read), expected)

    @contextmanager
    def some_hits(self):
        with capture_reads() as reads:
            yield
        self.assertTrue(any({"memo", "process"} & read.outcomes.keys() for read in reads), reads)


for each in (
    *(money, concurrency, trees, polymorphism, history),
    *(translated_columns, translated_rows, scopes),
):
    setattr(Stories, f"test_{each.__name__}", lambda self, story=each: self.tell(story))
