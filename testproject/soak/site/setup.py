"""Points Django at the soak's servers, and has the database keep its own account of commits."""

import django
from django.conf import settings
from django.core.management import call_command
from django.core.management.utils import get_random_secret_key
from django.db import connection

from tests.harness.databases import PostgreSQLDatabases

from ..records import NUMBERS, TALLIES, TENANTS

#: PostgreSQL's arguments.
COMMIT_TIMES = ("-c", "track_commit_timestamp=on")
_HISTORY = """
CREATE TABLE history (tenant int, number int, version int);
CREATE FUNCTION remember() RETURNS trigger LANGUAGE plpgsql AS
    'BEGIN INSERT INTO history VALUES (NEW.tenant_id, NEW.number, NEW.version); RETURN NEW; END';
CREATE TRIGGER remember AFTER UPDATE ON site_counter FOR EACH ROW EXECUTE FUNCTION remember();
"""


def set_up(postgres, redis):
    cache = {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}
    if redis:
        cache = {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": redis.url}
    settings.configure(
        SECRET_KEY=get_random_secret_key(),
        INSTALLED_APPS=["django_cachecontract", __package__],
        DEFAULT_AUTO_FIELD="django.db.models.AutoField",
        DATABASES={"default": PostgreSQLDatabases(postgres).settings("postgres")},
        CACHES={"default": cache},
        CACHECONTRACT={"OUTBOX_RETENTION": 10},  # So that pruning happens too.
        LOGGING={"version": 1, "loggers": {"django_cachecontract": {"level": "ERROR"}}},
    )
    django.setup()
    from .models import Counter, Tally, Tenant

    call_command("migrate", run_syncdb=True, verbosity=0, skip_checks=True)
    Tenant.objects.bulk_create(Tenant(pk=pk) for pk in TENANTS)
    Counter.objects.bulk_create(Counter(tenant_id=pk, number=n) for pk in TENANTS for n in NUMBERS)
    Tally.objects.bulk_create(Tally(pk=pk, tenant_id=TENANTS[0]) for pk in TALLIES)
    connection.close()
    with postgres.connect() as raw:
        raw.execute(_HISTORY)


def commit_times(postgres):
    with postgres.connect() as raw:
        rows = raw.execute("SELECT *, pg_xact_commit_timestamp(xmin) FROM history")
        return {tuple(row[:3]): row[3].timestamp() for row in rows}
