"""A real worker, with beat and the shop's schedule."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest
from celery import shared_task
from django.conf import settings

from django_cachecontract import tallies, tenant
from tests.app.models.counted import Clip, Genre, Hashtag
from tests.app.models.notices import Notice
from tests.harness import ROOT, ProcessDied, die, loads, wait_until
from tests.harness.factories import ShopFactory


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


STORE_THE_SCHEDULE = """
import json, sys, django
from celery import Celery
from django.conf import settings
from django.core.management import call_command

settings.configure(
    INSTALLED_APPS=["django_celery_beat"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "beat.sqlite3"}},
)
django.setup()
call_command("migrate", verbosity=0)
from django_celery_beat.schedulers import DatabaseScheduler

app = Celery(broker="memory://")
app.conf.update(beat_schedule=json.loads(sys.argv[1]), result_expires=None)
entries = DatabaseScheduler(app).all_as_schedule()
print(json.dumps({name: entry.options.get("expires") for name, entry in entries.items()}))
"""


def documented_schedule():
    source = re.search(r"```python\n(.*?)```", (ROOT / "docs/celery.md").read_text(), re.DOTALL)
    exec(source[1], names := {})
    return names["CELERY_BEAT_SCHEDULE"]


def test_the_documented_schedule_expires_under_both_schedulers(tmp_path):
    schedule = documented_schedule()
    assert schedule == settings.CELERY_BEAT_SCHEDULE
    environment = {name: value for name, value in os.environ.items() if "DJANGO" not in name}
    stored = subprocess.check_output(
        [sys.executable, "-c", STORE_THE_SCHEDULE, json.dumps(schedule)],
        cwd=tmp_path,
        env=environment,
    )
    assert json.loads(stored) == {
        name: each["options"]["expires"] for name, each in schedule.items()
    }


@pytest.mark.stacks("postgres-redis")
def test_beat_folds_counters_and_calls_subscribers(stack):
    clip = Clip.objects.create(shop=ShopFactory())
    with tenant(clip.shop):
        Clip.cached.views.add(clip.pk, 2)
        Clip.cached.plays.add(clip.pk, 3)
    schedule = {name: documented_schedule()[name] for name in ("drain_outbox", "publish_events")}
    stack.celery(include=["tests.events.copying"], settings={"CELERY_BEAT_SCHEDULE": schedule})
    wait_until(lambda: Clip.objects.filter(views=2, plays=3), "a fold", interval=0.1)
    wait_until(lambda: Hashtag.objects.filter(text="None"), "the first event", interval=0.1)
    genre = Genre.objects.create()
    wait_until(lambda: Hashtag.objects.filter(text=genre.pk), "its event", interval=0.1)
