from io import StringIO

from django.core.exceptions import ObjectDoesNotExist
from django.core.management import call_command

from django_cachecontract import scope, tallies, tenant
from django_cachecontract.contracts import registry
from django_cachecontract.reads.reader import reader_for
from django_cachecontract.signals import idle
from tests.catalog import plain
from tests.harness import loads, wait_until


def command(*arguments):
    out = StringIO()
    call_command("cachecontract", *map(str, arguments), stdout=out)
    return out.getvalue()


def read(label, shop, *key):
    """The value in plain data, or None, and whether the cache served it."""
    with loads() as seen, scope(), tenant(shop):
        try:
            value = plain(reader_for(registry.find(label)).get(*key))
        except ObjectDoesNotExist:
            value = None
    return value, not seen


def warm(label, shop, *key):
    """Read until the cache serves it."""

    def hit():
        value, cached = read(label, shop, *key)
        return cached and [value]

    return wait_until(hit, f"a hit on {label}")[0]


def is_cached(label, shop, *key):
    return read(label, shop, *key)[1]


def between_requests():
    idle.send(None)


def events(label):
    return dict(tallies.of(label).events)


def redis_bytes(stack):
    """Every key and every value."""
    client, found = stack.redis.client(), []
    client.execute_command("CONFIG", "SET", "rdbcompression", "no")
    for key in client.scan_iter():
        found += [key if isinstance(key, bytes) else key.encode(), client.dump(key) or b""]
    return b"".join(found)
