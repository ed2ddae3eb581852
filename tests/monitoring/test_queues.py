"""Counters and subscribers in the admin, the commands, the alerts and the metrics."""

import json
import re
from contextlib import suppress
from io import StringIO

import pytest
from django.core.management import CommandError, call_command
from django.test import RequestFactory
from django.urls import reverse

from django_cachecontract.events import controls
from django_cachecontract.models import Outbox
from django_cachecontract.models.consumers import Subscription
from django_cachecontract.models.counters import CounterStep
from django_cachecontract.monitoring import health
from django_cachecontract.monitoring.prometheus import metrics
from tests.app.models.counted import Clip, Genre, Hashtag
from tests.counters.conftest import clip  # noqa: F401
from tests.counters.tools import add, column, fold
from tests.events.conftest import listen, no_subscribers  # noqa: F401

# ruff: noqa: F811
pytestmark = pytest.mark.stacks("sqlite-redis")
LONG_AGO = "2020-01-01T00:00Z"


def command(*arguments):
    with suppress(CommandError):
        call_command("cachecontract", *arguments, stdout=(out := StringIO()))
    return out.getvalue()


def alerts():
    return {(alert.kind, alert.subject, alert.owner) for alert in health.report().alerts}


def overview(client):
    return client.get(reverse("admin:cachecontract_monitor_changelist")).text


def press(client, action, name, **more):
    url = reverse("admin:cachecontract_monitor_control", args=[action])
    return client.post(url, {"name": name, **more}, follow=True)


def test_a_counters_backlog_is_shown_everywhere(clip):
    add(clip, times=3)
    assert not alerts()
    CounterStep.objects.update(created=LONG_AGO)
    assert alerts() == {("folding-stopped", "app.Clip.views", "tests")}
    assert re.search(r"app.Clip.views +default +tests +3 ", command("status"))
    by_label = {each["label"]: each for each in json.loads(command("status", "--json"))["counters"]}
    assert by_label["app.Clip.views"]["backlog"] == 3
    assert "| Backlog | 3 adds, the oldest for" in command("cards", "app.clip.views")
    assert "at most 600 s of adds" in command("cards", "app.Clip.plays", "--format", "json")
    sample = 'buffered_backlog{counter="app.Clip.views",database="default",owner="tests"} 3.0'
    assert sample in metrics(RequestFactory().get("/")).text
    fold()
    assert not alerts()


def test_amounts_that_were_set_aside(clip, operator):
    Clip.cached.views.add(clip.pk, -5)
    Hashtag.cached.uses.add("<b>", 2)
    fold()
    assert alerts() == {("amounts-set-aside", "app.Clip.views", "tests")}
    page = overview(operator)
    assert f"-5 for {clip.pk} of tenant {clip.shop_id}: the column" in page
    assert "| Set aside | 1 amount |" in command("cards", "app.Clip.views")
    assert "+2 for &lt;b&gt;: the row is deleted" in page

    Clip.objects.update(views=8)
    assert (
        "Retry the amounts that app.Clip.views" in press(operator, "retry", "app.clip.views").text
    )
    assert fold() == 0
    assert "Queued 1 amount." in press(operator, "retry", "app.Clip.views", confirmed="1").text
    fold()
    assert (column(clip), alerts()) == (3, set())
    assert "Discarded 1 amount." in command("drain", "--discard", "app.Hashtag.uses")
    assert not CounterStep.objects.exists()


def test_a_rows_controls_keep_the_period_and_the_sort(listen, operator):
    listen(Genre)
    page = operator.get(reverse("admin:cachecontract_monitor_changelist") + "?period=day&o=-reads")
    assert '/pause/?period=day&amp;o=-reads"' in page.text


def test_a_subscribers_state_and_controls(listen, staff):
    listener, operator = listen(Genre), staff("view_dashboard", "control_cache")
    Genre.objects.create()
    Outbox.objects.update(created=LONG_AGO)
    Subscription.objects.update(last_run=0)
    assert ("subscriber-stopped", "search", "tests") in alerts()
    listener.error = OSError("<i>down")
    for _ in range(3):
        assert ("subscriber-failing", "search", "tests") not in alerts()
        controls.resume("search")
        listener.events()
    assert ("subscriber-failing", "search", "tests") in alerts()
    assert "OSError: &lt;i&gt;down" in overview(operator)
    assert "search: OSError: <i>down" in command("status")
    assert "| Paused | no |\n| Last error | OSError: " in command("cards", "search")
    assert "changes to app.Genre" in command("cards", "search")

    assert "subscriber search is paused" in press(operator, "pause", "search", confirmed="1").text
    assert "| Paused | yes |" in command("cards", "search")
    assert not any(subject == "search" for _, subject, _ in alerts())
    assert "no subscriber" in press(operator, "pause", "other", confirmed="1").text
    listener.error = None
    for action in ("resume", "resend"):
        press(operator, action, "search", confirmed="1")
    assert listener.heard() == {(None, ...)}

    viewer = staff("view_dashboard")
    assert "Pause search" not in overview(viewer)
    assert press(viewer, "pause", "search", confirmed="1").status_code == 403
