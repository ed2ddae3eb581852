"""``check --deploy`` on settings and servers that differ a little from the usual."""

from unittest import mock

import pytest
from celery import current_app
from django.test import override_settings

from django_cachecontract.operations import checks
from django_cachecontract.operations.checks import check_beat_schedule, check_eviction_policy


@pytest.mark.stacks("sqlite-embedded")
def test_an_edge_with_no_backend_needs_no_purges(stack):
    with override_settings(CACHECONTRACT={"EDGE": {"HARMLESS_COOKIES": ["consent"]}}):
        with mock.patch.dict(current_app.conf.beat_schedule, clear=True):
            with mock.patch.multiple(checks, counters=dict, subscribers=dict):
                assert check_beat_schedule() == []


@pytest.mark.stacks("sqlite-embedded")
def test_counters_and_subscribers_need_their_tasks_even_without_redis(stack):
    with mock.patch.multiple(checks, counters=lambda: [1], subscribers=lambda: [1]):
        with mock.patch.dict(current_app.conf.beat_schedule, clear=True):
            drain, publish = check_beat_schedule()
    assert "drain_outbox" in drain.msg
    assert "publish_events" in publish.msg


@pytest.mark.stacks("sqlite-redis")
def test_a_server_that_hides_its_policy(stack):
    with mock.patch("redis.Redis.info", return_value={"used_memory": 1}):
        assert [warning.id for warning in check_eviction_policy()] == ["cachecontract.W033"]


@pytest.mark.stacks("sqlite-redis")
def test_a_policy_that_may_evict_a_counters_adds(stack):
    stack.redis.client().config_set("maxmemory", "100mb", "maxmemory-policy", "allkeys-lru")
    for max_loss, expected in [(0, []), (5, [True])]:
        with mock.patch.object(checks, "counters", return_value={"": mock.Mock(max_loss=max_loss)}):
            assert ["max_loss" in warning.msg for warning in check_eviction_policy()] == expected


@pytest.mark.stacks("sqlite-redis")
def test_a_broker_on_the_same_server_by_another_name(stack, monkeypatch):
    monkeypatch.delenv("CELERY_BROKER_URL", raising=False)
    stack.redis.client().config_set("maxmemory", "100mb", "maxmemory-policy", "allkeys-lru")
    with override_settings(CELERY_BROKER_URL=f"redis://localhost:{stack.redis.port}/1"):
        assert ["evict tasks" in warning.msg for warning in check_eviction_policy()] == [True]
