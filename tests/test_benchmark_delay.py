"""The benchmark's simulated network."""

import os
import time

import pytest
import redis

from testproject.benchmark.delay import delayed


def test_bytes_arrive_whole_and_late_and_a_lost_server_shows(redis_server):
    value = os.urandom(3_000_000)
    with (
        delayed(redis_server, redis_server.url, 0.05) as url,
        redis.Redis.from_url(url, single_connection_client=True) as client,
    ):
        client.set("key", value)
        began = time.monotonic()
        assert client.get("key") == value
        assert time.monotonic() - began >= 0.05
        redis_server.kill()
        with pytest.raises(redis.ConnectionError):
            client.connection.read_response()
