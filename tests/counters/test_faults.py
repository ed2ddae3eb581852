"""Each add is folded once, whatever fails. With ``max_loss`` it is folded at most once."""

import time
from unittest import mock

import pytest

from django_cachecontract.backends.redis.client import redis_client
from django_cachecontract.counters import controls, folding, steps
from django_cachecontract.models.counters import CounterProgress, CounterStep
from tests.app.models.counted import Clip
from tests.counters.tools import add, column, fold, total
from tests.harness import ProcessDied, die, wait_until

pytestmark = pytest.mark.stacks("postgres-redis")


def fold_and_die(where):
    redis = redis_client()
    run = redis.run
    patches = {
        "after sealing": mock.patch.object(steps, "append", die),
        "after saving": mock.patch.object(
            redis,
            "run",
            lambda script, keys, args: (die if "drop" in args else run)(script, keys, args),
        ),
        "after writing": mock.patch.object(
            CounterProgress,
            "save",
            lambda row, save=CounterProgress.save, **options: (die if row.folds else save)(
                row, **options
            ),
        ),
    }
    with patches[where]:
        fold()


def reconnect():
    redis_client().breaker.close()


@pytest.mark.parametrize("where", ["after sealing", "after saving", "after writing"])
def test_a_killed_folder(clip, stack, where):
    add(clip, "plays", 3)
    with pytest.raises(ProcessDied):
        stack.process().call(fold_and_die, where)
    add(clip, "plays", 2)
    assert total(clip, "plays") == 5
    wait_until(lambda: fold() >= 0 and column(clip, "plays") >= 5, "the dead folder's lock")
    assert column(clip, "plays") == total(clip, "plays") == 5


def add_and_fold(clip):
    for _ in range(25):
        add(clip, "views", 2)
        add(clip, "plays", 2)
        fold()


@pytest.mark.stacks("sqlite-redis", "postgres-redis", "mariadb-redis")
def test_several_folders_at_once(clip, stack):
    processes = [stack.process() for _ in range(3)]
    for process in processes:
        process.start(add_and_fold, clip)
    for process in processes:
        process.result()
    fold()
    assert (column(clip), column(clip, "plays")) == (150, 150)


def test_a_second_folder_leaves_the_steps_alone(clip, stack):
    other, write, meanwhile = stack.process(), folding.add_to_column, []
    add(clip)

    def slow(*args):
        meanwhile.append(other.call(fold))
        write(*args)

    with mock.patch.object(folding, "add_to_column", slow):
        fold()
    assert (meanwhile, column(clip)) == ([0], 1)


def test_a_restored_redis_counts_nothing_twice(clip, stack):
    add(clip, "plays", 3)
    stack.redis.save()
    add(clip, "plays", 2)
    fold()
    stack.redis.restart(data="snapshot")
    assert total(clip, "plays") == 5
    reconnect()
    assert total(clip, "plays") == 5
    fold()
    add(clip, "plays")
    fold()
    assert column(clip, "plays") == 6


def test_two_primaries_buffers_are_saved_in_any_order(clip, stack):
    """In a failover, the old primary goes on taking adds for a while."""
    redis = stack.redis.client()
    add(clip, "plays", 3)
    [key] = redis.keys("cc-count:*:open")
    on_the_old_primary = redis.dump(key)
    redis.delete(key)
    add(clip, "plays", 2)
    fold()
    for _ in range(2):
        redis.restore(key, 0, on_the_old_primary)
        assert total(clip, "plays") == 5
        fold()
        assert column(clip, "plays") == 5


def test_a_buffer_that_was_saved_long_ago_isnt_saved_again(clip, stack, monkeypatch):
    monkeypatch.setattr(steps, "_MAX_SAVED_LATELY", 2)
    add(clip, "plays")
    stack.redis.save()
    for _ in range(4):
        fold()
        add(clip, "plays")
    fold()
    stack.redis.restart(data="snapshot")
    wait_until(lambda: (reconnect(), fold()) and not stack.redis.client().keys("cc-count:*:open"))
    assert column(clip, "plays") == 5


@pytest.mark.parametrize("fault", ["killed", "full"])
def test_without_redis_adds_are_durable(clip, stack, fault):
    add(clip, "plays")
    assert not CounterStep.objects.exists()
    fold()
    if fault == "killed":
        stack.redis.kill()
    else:
        stack.redis.client().config_set("maxmemory-policy", "noeviction", "maxmemory", 1)
    add(clip, "plays", 4)
    fold()
    assert column(clip, "plays") == 5


def test_an_add_that_redis_did_not_answer_is_not_repeated(clip, stack):
    add(clip, "plays")
    stack.redis.pause()
    add(clip, "plays", 3)
    stack.redis.resume()
    reconnect()
    wait_until(lambda: total(clip, "plays") >= 4, "Redis to run what it was sent")
    fold()
    assert column(clip, "plays") == 4


def test_redis_holds_no_more_than_max_loss_even_if_nobody_can_save(clip, stack, monkeypatch):
    monkeypatch.setattr(Clip.cached.plays.contract, "max_loss", 0.2)
    add(clip, "plays")
    time.sleep(0.25)
    with mock.patch.object(steps, "exclusively", return_value=None):
        add(clip, "plays", 4)
    stack.redis.flush()
    assert total(clip, "plays") == 4


def test_an_adder_saves_the_buffer_when_nobody_else_has(clip, stack, monkeypatch):
    monkeypatch.setattr(Clip.cached.plays.contract, "max_loss", 0.2)
    add(clip, "plays", 1)
    time.sleep(0.11)
    add(clip, "plays")
    stack.redis.flush()
    assert total(clip, "plays") == 2


def test_the_status_shows_the_backlog_and_when_folding_has_stopped(clip):
    add(clip, "plays", 2)
    add(clip, "views", 3)
    steps_of_another_release = CounterStep(counter="app.Clip.old", address="[]", amount=1)
    steps_of_another_release.save()
    CounterStep.objects.filter(counter="app.Clip.views").update(created="2020-01-01T00:00Z")
    found = {each.label: (each.backlog, each.stalled) for each in controls.status() if each.backlog}
    assert found == {
        "app.Clip.old": (1, False),
        "app.Clip.plays": (1, False),
        "app.Clip.views": (3, True),
    }
    fold()
    assert [each.label for each in controls.status() if each.backlog] == ["app.Clip.old"]
