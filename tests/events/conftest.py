from unittest import mock

import pytest

from django_cachecontract.events import publishing, registry, subscriber


class Listener:
    """A subscriber that keeps what it is given, or raises ``error``."""

    def __init__(self, name, models, **terms):
        self.name, self.calls, self.error = name, [], None
        subscriber(name=name, models=models, owner="tests", **terms)(self)

    def __call__(self, events):
        self.calls.append(events)
        if self.error:
            raise self.error

    def events(self):
        self.calls.clear()
        publishing.catch_up(self.name)
        return [event for call in self.calls for event in call]

    def heard(self):
        """Each tenant and primary key. ``...`` stands for any row."""
        return {(event.tenant, pk) for event in self.events() for pk in event.pks or [...]}


@pytest.fixture
def no_subscribers():
    with mock.patch.dict(registry._declared, clear=True):
        registry.note_change()
        yield
    registry.note_change()


@pytest.fixture
def listen(stack, no_subscribers):
    def start(*models, name="search", **terms):
        listener = Listener(name, models, **terms)
        assert listener.heard() == {(None, ...)}
        return listener

    return start
