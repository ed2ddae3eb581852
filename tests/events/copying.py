"""A subscriber for a real worker to import. It notes each genre that it hears of as a hashtag."""

from django_cachecontract.events import subscriber
from tests.app.models.counted import Genre, Hashtag


@subscriber(name="copying", models=[Genre], owner="tests")
def copy(events):
    for event in events:
        for pk in event.pks or [None]:
            Hashtag.objects.get_or_create(text=str(pk))
