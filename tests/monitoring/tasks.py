from celery import shared_task

from django_cachecontract.tasks import check_health
from tests.app.models.gauges import Gauge
from tests.monitoring.helpers import read


@shared_task
def read_gauge(pk, times):
    read(Gauge.objects.get(pk=pk), times)


@shared_task
def run_health_task():
    """The task itself keeps no result for a test to wait for."""
    check_health()
