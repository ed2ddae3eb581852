"""What workloads share."""

from contextlib import nullcontext
from random import Random

from django.apps import apps
from django.conf import settings

from ..store import data
from . import checks
from .clock import Clock

client = apps.get_app_config("store").client


def request(read, shop, keys):
    """Read each key as one request would, paying for its scope and tenant."""
    with client.scope(), client.tenant(shop):
        return [read(shop, key) for key in keys]


def fetch(shop, pks):
    return request(client.product, shop, pks)


def check_products(shop, pks):
    stored = data.stored_products(pks)
    checks.same_rows(fetch(shop, pks), [stored[pk] for pk in pks])


def warm(read, keys_by_shop):
    def play():
        for shop, keys in keys_by_shop.items():
            request(read, shop, keys)

    if settings.SYSTEM.caches_rows:
        play()
        checks.until_cached(play)


def served_from(tier, tiers=client.tiers):
    return checks.served_from(tier, tiers) if client.counts_tiers else nullcontext()


class Bench:
    def __init__(self, quick, profile):
        self.quick = quick
        self.clock = Clock(profile)
        self.random = Random(0)
        self.round_seconds = 0.01 if quick else 0.06
        self.shops = data.SHOPS[:2] if quick else data.SHOPS

    def size(self, full):
        return max(full // 100, 5) if self.quick else full

    def running(self):
        """Say whether the round needs more time. A fast system fits more requests into it."""
        return self.clock.elapsed < self.round_seconds

    def popular_products(self):
        return {shop: data.product_ids(shop, 40) for shop in self.shops}

    def draw(self, keys_by_shop, count):
        """Pick a shop, and `count` different keys of its own."""
        shop = self.random.choice(self.shops)
        return shop, self.random.sample(keys_by_shop[shop], count)

    def warm_requests(self, read, keys_by_shop, count, check):
        """Yield rounds of requests for `count` warm keys. `check` gets the answers and keys."""
        warm(read, keys_by_shop)
        while True:
            with served_from("process"):
                while self.running():
                    shop, keys = self.draw(keys_by_shop, count)
                    with self.clock:
                        answers = request(read, shop, keys)
                    check(answers, keys)
            yield self.clock.lap()


def matching(stored):
    """Make a check that answers equal the `stored` rows with the same keys."""
    return lambda answers, keys: checks.same_rows(answers, [stored[key] for key in keys])


def matching_products(pks_by_shop):
    return matching(data.stored_products(pk for pks in pks_by_shop.values() for pk in pks))
