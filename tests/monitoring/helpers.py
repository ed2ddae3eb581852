from contextlib import contextmanager

from django.db import OperationalError, connection

from django_cachecontract import scope, tenant
from django_cachecontract.models.statistics import Sample
from django_cachecontract.monitoring import figures, health, periods
from django_cachecontract.monitoring.figures import PROJECT, Figures
from tests.app.models.gauges import Gauge
from tests.harness.factories import ShopFactory

LABEL = "app.Gauge.by_serial"
OWNER = "<b>metering</b>"
OVERVIEW = "/admin/cachecontract/monitor/"
PAGE = f"{OVERVIEW}contract/{LABEL}/"


def make_gauge(serial="secret-serial", shop=None):
    return Gauge.objects.create(shop=shop or ShopFactory(), serial=serial)


def read(gauge, times=1):
    """Each read is a scope of its own, as a request is."""
    for _ in range(times):
        with scope(), tenant(gauge.shop_id):
            found = Gauge.cached.by_serial.get(gauge.serial)
    return found


def state(period=periods.HOUR):
    return next(each for each in health.report(period).contracts if each.label == LABEL)


def kinds():
    return [alert.kind for alert in health.report().alerts]


def add_sample(counts, *, ago=0, label=LABEL, **more):
    """What another process would have flushed, so many seconds ago."""
    sample = {label: Figures(counts, **more), PROJECT: Figures(counts)}
    Sample.objects.create(time=periods.now() - ago, figures=figures.encode(sample))


@contextmanager
def failing(table=""):
    def fail(execute, sql, *args):
        if table in sql:
            raise OperationalError("The database is down.")
        return execute(sql, *args)

    with connection.execute_wrapper(fail):
        yield
