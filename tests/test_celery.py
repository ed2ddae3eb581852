"""A real worker, with beat and the shop's schedule."""

import signal
import time
from unittest import mock

import pytest
from celery import shared_task
from django.conf import settings

from django_cachecontract import tallies
from tests.app.models.notices import Notice
from tests.harness import ProcessDied, die, loads, wait_until


def read(pk):
    """Return the text, and whether the cache served it."""
    with loads() as seen:
        return Notice.cached.by_id.get(pk).text, not seen


def write_and_die_before_delivery(pk, text):
    notice = Notice.objects.get(pk=pk)
    notice.text = text
    with mock.patch("django_cachecontract.capture.delivery.deliver", die):
        notice.save()


@shared_task
def read_twice(pk, then_fail=False):
    before = tallies.totals()["memo"]
    texts = [Notice.cached.by_id.get(pk).text for _ in range(2)]
    if then_fail:
        raise ValueError("The task failed.")
    return texts, tallies.totals()["memo"] - before


@pytest.mark.stacks("sqlite-redis", "postgres-redis", "postgres-pgbouncer", "mariadb-redis")
def test_beat_delivers_a_change_whose_writer_was_killed_after_its_commit(stack):
    notice = Notice.objects.create(text="old")
    reader, writer = stack.process(), stack.process()
    # The shop's entry alone, since its other scheduled tasks can deliver too.
    schedule = {"drain_outbox": settings.CELERY_BEAT_SCHEDULE["drain_outbox"]}
    worker = stack.celery(settings={"CELERY_BEAT_SCHEDULE": schedule})
    wait_until(lambda: "drain_outbox" in worker.log and "succeeded" in worker.log, "a first drain")
    wait_until(lambda: reader.call(read, notice.pk) == ("old", True), "a warm reader")

    worker.kill()
    with pytest.raises(ProcessDied):
        writer.call(write_and_die_before_delivery, notice.pk, "new")
    assert writer.exitcode == -signal.SIGKILL
    assert Notice.objects.get().text == "new"

    # Without the worker nobody delivers, so what follows is its doing.
    for _ in range(20):
        assert reader.call(read, notice.pk) == ("old", True)
        time.sleep(0.1)

    worker.start()
    wait_until(lambda: reader.call(read, notice.pk)[0] == "new", "the delivery", interval=0.05)
    assert reader.call(read, notice.pk) == ("new", True)


@pytest.mark.stacks("sqlite-embedded", "postgres-redis")
def test_each_task_runs_in_its_own_scope(stack):
    notice = Notice.objects.create(text="first")
    worker = stack.celery(beat=False, include=[__name__])

    # One memo hit: none would mean no scope, and two a scope left over from the task before.
    for _ in range(2):
        assert worker.call(read_twice, notice.pk) == [["first", "first"], 1]

    with pytest.raises(ValueError, match="The task failed"):
        worker.call(read_twice, notice.pk, then_fail=True)
    notice.text = "second"
    notice.save()
    assert worker.call(read_twice, notice.pk) == [["second", "second"], 1]
