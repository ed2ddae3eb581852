"""The contracts on the page about protecting the database."""

from django.db import models
from django.test.utils import isolate_apps

from django_cachecontract.contracts.model_contract import ModelContract
from tests.harness.topologies import documented


@isolate_apps("tests.app")
def test_the_example_contracts_are_valid():
    class Store(models.Model):
        class Meta:
            app_label = "app"

    class Coupon(models.Model):
        shop = models.ForeignKey(Store, models.CASCADE)
        code = models.CharField(max_length=20, unique=True)

        class Meta:
            app_label = "app"

    given = {}
    exec(documented("Contracts", "protecting-the-database.md"), given)
    by_id, by_code, settled, newest = (
        ModelContract(Coupon, each) for each in given["cache_contracts"]
    )
    assert by_id.write_through and by_code.existence_filter and settled.check_every
    assert newest.stale_while_revalidate and newest.stale_if_error
