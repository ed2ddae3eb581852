import django
import pytest
from celery import Celery, chain, shared_task
from django.db import transaction

from django_cachecontract import TenantRequired, tenant
from django_cachecontract.context import active_tenant, current_scope
from django_cachecontract.contrib.celery import TenantTask
from tests.adoption.examples import run_example
from tests.harness.factories import ProductFactory
from tests.harness.waiting import PATIENCE

product_name = run_example("tenancy.md", "shop/tasks.py").product_name
seen = []


@shared_task(base=TenantTask, bind=True)
def tenants_so_far(self, earlier=()):
    if not self.request.retries:
        raise self.retry(countdown=0)
    seen.append(active_tenant())
    return [*earlier, active_tenant()]


@shared_task
def plain_tenant():
    return active_tenant()


@pytest.mark.stacks("postgres-redis")
def test_a_worker_runs_as_the_sender(stack, product):
    worker = stack.celery(beat=False, include=[__name__])
    with Celery(set_as_current=False, fixups=[]) as app:
        app.conf.update(broker_write_url=worker.broker.url, result_backend=worker.broker.url)
        name, plain = app.tasks[product_name.name], app.tasks[plain_tenant.name]
        retried = app.tasks[tenants_so_far.name]

        assert name.delay(product.pk).get(PATIENCE) == "Kettle"
        assert plain.delay().get(PATIENCE) is None
        assert chain(retried.s(), retried.s())().get(PATIENCE) == [product.shop_id] * 2
        with tenant(ProductFactory().shop), pytest.raises(Exception, match="does not exist"):
            name.delay(product.pk).get(PATIENCE)
        with tenant(None), pytest.raises(TenantRequired):
            name.delay(product.pk).get(PATIENCE)


@pytest.mark.stacks("sqlite-embedded")
def test_an_eager_task_keeps_the_tenant_that_queued_it(stack, product):
    app = Celery(broker="memory://", set_as_current=False, fixups=[])
    app.conf.task_always_eager = True
    assert app.tasks[product_name.name].apply([product.pk]).get() == "Kettle"
    other = ProductFactory().shop_id
    with transaction.atomic():
        with tenant(other):
            app.tasks[tenants_so_far.name].delay_on_commit()
    assert seen.pop() == other
    assert active_tenant() == product.shop_id


if django.VERSION >= (6, 0):
    from django.tasks import task

    @task
    def look_around(fails):
        seen.append((current_scope.get(), active_tenant()))
        if fails:
            raise RuntimeError

    @pytest.mark.parametrize("fails", [False, True])
    def test_each_django_task_is_a_scope_with_no_tenant(db, product, fails):
        look_around.enqueue(fails), look_around.enqueue(fails)
        (first, its_tenant), (second, _) = seen.pop(), seen.pop()
        assert None is not first is not second
        assert its_tenant is current_scope.get() is None
        assert active_tenant() == product.shop_id
