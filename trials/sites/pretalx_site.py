"""pretalx with two events. An organiser of the first reads five of its pages."""

from datetime import timedelta
from io import StringIO

from django.core.management import call_command
from django.test import Client
from django_scopes import scopes_disabled
from pretalx.event.models import Event, Team
from pretalx.person.models import SpeakerProfile, User, UserApiToken
from pretalx.schedule.domain.release import freeze_schedule
from pretalx.schedule.domain.slot import move_slot

OURS, OTHER = "alpha", "beta"
READER = "reader@example.org"
#: Its queries need an event unless this is in force.
writing = scopes_disabled


def build():
    User.objects.create(email="admin@example.org", name="Admin", is_administrator=True)
    for seed, slug in enumerate([OURS, OTHER], 1):
        call_command("create_test_event", slug=slug, seed=str(seed), stdout=StringIO())
    reader = User.objects.create(email=READER, name="Reader")
    Team.objects.filter(pk=_team().pk).update(can_change_submissions=True)
    _team().members.add(reader)
    token = UserApiToken.objects.create(
        user=reader, name="trial", endpoints={"submissions": ["list"]}
    )
    token.limit_events.add(_event(OURS))


def visitor():
    client = Client(
        HTTP_HOST="localhost",
        HTTP_ACCEPT="text/html,application/json",
        HTTP_AUTHORIZATION=f"Token {UserApiToken.objects.get().token}",
    )
    client.force_login(User.objects.get(email=READER), "django.contrib.auth.backends.ModelBackend")
    return client


def pages():
    talk = _talk(OURS)
    return [
        f"/{OURS}/",
        f"/{OURS}/schedule/",
        f"/{OURS}/talk/{talk.code}/",
        f"/{OURS}/speaker/{_speaker(OURS).code}/",
        f"/api/events/{OURS}/submissions/",
    ]


def guarded_pages():
    return [f"/orga/event/{OURS}/submissions/", f"/orga/event/{OURS}/speakers/"]


def _event(slug):
    return Event.objects.get(slug=slug)


def _team():
    return Team.objects.filter(organiser=_event(OURS).organiser).order_by("pk").first()


def _slot(slug, schedule="current_schedule"):
    slots = getattr(_event(slug), schedule).talks.filter(submission__state="confirmed")
    return slots.filter(start__isnull=False).order_by("pk").first()


def _talk(slug):
    return _slot(slug).submission


def _speaker(slug):
    return SpeakerProfile.objects.filter(submissions=_talk(slug)).order_by("pk").first()


def _save(instance, **values):
    for name, value in values.items():
        setattr(instance, name, value)
    instance.save()


def _move(slug):
    slot = _slot(slug, "wip_schedule")
    move_slot(slot, slot.start + timedelta(minutes=5))


def _log_in(user):
    Client().force_login(user, "django.contrib.auth.backends.ModelBackend")


#: The published table has a column for each of these. They are all in the other event.
COUNTED = {
    "A user logs in": lambda: _log_in(_speaker(OTHER).user),
    "A talk is edited": lambda: _save(_talk(OTHER), title="Edited"),
    "A slot is moved": lambda: _move(OTHER),
}
#: Each of these must change a page.
VISIBLE = {
    "The talk is edited": lambda: _save(_talk(OURS), title="A new title"),
    "The speaker is edited": lambda: _save(_speaker(OURS), biography="A new biography"),
    "The room is renamed": lambda: _save(_slot(OURS).room, name="A new room"),
    "The track is renamed": lambda: _event(OURS).tracks.update(name="A new track"),
    "A speaker joins the talk": lambda: _talk(OURS).speakers.add(
        SpeakerProfile.objects.filter(event__slug=OURS).order_by("pk").last()
    ),
    "A schedule is released": lambda: (
        _move(OURS),
        freeze_schedule(_event(OURS).wip_schedule, "next", notify_speakers=False),
    ),
    "The landing page is edited": lambda: _save(_event(OURS), landing_page_text="New text"),
    "The reader leaves the team": lambda: _team().members.remove(User.objects.get(email=READER)),
    "The event is made private": lambda: _save(_event(OURS), is_public=False),
    "The reader joins the team": lambda: _team().members.add(User.objects.get(email=READER)),
    "The reader is deactivated": lambda: User.objects.filter(email=READER).update(is_active=False),
}
