"""Transactions that the database ends by itself, and sessions that ours would disturb."""

from contextlib import suppress

import pytest
from django.db import IntegrityError, connection, transaction

from django_cachecontract import tenant
from tests.app.models.catalog import Diary, Item
from tests.catalog import stock_shop


def name_of(shop, pk):
    with tenant(shop):
        return Item.cached.by_id.get(pk).name


@pytest.fixture
def a(stack):
    a, process = stock_shop(), stack.process()
    a.rename = lambda name: Item.objects.filter(pk=a.item.pk).update(name=name)
    a.read_elsewhere = lambda: process.call(name_of, a.shop.pk, a.item.pk)
    assert a.read_elsewhere() == a.read_elsewhere() == "item"
    return a


def run(sql):
    connection.cursor().execute(sql)


@pytest.mark.stacks("sqlite-redis")
def test_writes_are_delivered_after_an_error_that_rolled_back(a):
    run("BEGIN")
    with suppress(IntegrityError):
        run("UPDATE OR ROLLBACK app_item SET id = 1")
    a.rename("new")
    assert a.read_elsewhere() == "new"


@pytest.mark.stacks("mariadb-redis")
def test_writes_that_mariadb_commits_by_itself_are_delivered(a):
    truncate = f"TRUNCATE {Diary._meta.db_table}"
    with transaction.atomic():
        a.rename("committed")
        run(truncate)
        transaction.set_rollback(True)
    assert a.read_elsewhere() == "committed"
    run("BEGIN")
    run(truncate)
    a.rename("in autocommit again")
    assert a.read_elsewhere() == "in autocommit again"
