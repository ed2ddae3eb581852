"""Operations on a Redis Cluster, as a restricted user, and with a CDN in front."""

import pytest
from django.core.management import CommandError
from django.test import Client

from django_cachecontract import tasks
from django_cachecontract.http import edge_cache
from django_cachecontract.operations.checks import check_eviction_policy
from tests.app.models.operations import Essay
from tests.faults.test_topologies import use_acl_user
from tests.harness.factories import ShopFactory
from tests.harness.topologies import Cluster, address, use_documented
from tests.http.site import Site
from tests.http.standin import StandIn
from tests.operations.helpers import command
from tests.operations.test_warming import HOT, make_hot


@pytest.mark.stacks("postgres-redis")
def test_every_operation_works_on_a_cluster_as_the_documented_user(stack):
    nodes = stack.enter_context(Cluster()).start().nodes
    hosts = {f"node-{n + 1}.example.com:6379": address(nodes[n]) for n in range(2)}
    use_documented(stack, "Cluster", hosts)
    use_acl_user(stack, nodes)
    shop = ShopFactory()
    essays = Essay.objects.bulk_create(Essay(shop=shop) for _ in range(40))

    assert "40 keys" in command("warm", HOT)
    assert all(node.ask("KEYS", f"*{HOT}:*") for node in nodes)
    stack.forget()
    assert "40 checked, 0 wrong" in command("audit", HOT, "--wait", 0)
    stack.raw_connection().execute("UPDATE app_essay SET pages = 2 WHERE id = %s", [essays[0].pk])
    with pytest.raises(CommandError, match="database: 1"):
        command("audit", HOT, "--wait", 0)

    make_hot((shop.pk, essays[1].pk))
    essays[1].save()
    assert tasks.refresh_ahead() == 1
    assert [warning.id for warning in check_eviction_policy()] == ["cachecontract.W032"]

    assert "from Redis: 40" in command("erase", "--tenant", shop.pk)
    assert not any(node.ask("KEYS", f"*{HOT}:*") for node in nodes)
    assert [entry for node in nodes for entry in node.client().acl_log()] == []


@pytest.mark.stacks("sqlite-embedded")
def test_purging_and_erasing_reach_the_cdn(stack, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    site, cdn = Site(stack), stack.enter_context(StandIn())
    site.configure(EDGE=cdn.settings("Fastly") | {"PURGE_AGAIN_AFTER": 3600})
    site.serve(edge_cache(tenant_in="host")(site.view("plain")))
    page = set(Client().get("/", headers={"X-Shop": "north"})["Surrogate-Key"].split())
    tasks.purge_edge()
    for arguments, is_purged in [
        (["purge", "--tenant", site.south.shop_id], False),
        (["purge", "--tenant", site.north.shop_id], True),
        (["erase", "--tenant", site.north.shop_id], True),
        (["erase", "app.Leaflet", site.north.pk], True),
    ]:
        cdn.purged.clear()
        command(*arguments)
        tasks.purge_edge()
        assert bool(page & set(cdn.purged)) == is_purged, arguments
