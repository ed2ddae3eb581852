import time

import pytest
from django.contrib.auth.models import Permission, User

from django_cachecontract.monitoring import periods
from django_cachecontract.signals import alert_cleared, alert_raised


@pytest.fixture
def skip_ahead(monkeypatch):
    """Moves the clock of the statistics on by so many seconds."""
    skipped = []
    monkeypatch.setattr(periods, "now", lambda: time.time() + sum(skipped))
    return skipped.append


@pytest.fixture
def announced():
    """Each alert signal, as ("raised" or "cleared", kind)."""
    heard = []

    def hear(signal, alert, **kwargs):
        heard.append(("raised" if signal is alert_raised else "cleared", alert.kind))

    alert_raised.connect(hear)
    alert_cleared.connect(hear)
    yield heard
    alert_raised.disconnect(hear)
    alert_cleared.disconnect(hear)


@pytest.fixture
def staff(stack, client):
    """Logs the client in as a member of staff with these permissions."""

    def log_in(*codenames):
        user = User.objects.create(username=f"staff{User.objects.count()}", is_staff=True)
        user.user_permissions.set(Permission.objects.filter(codename__in=codenames))
        client.force_login(user)
        return client

    return log_in


@pytest.fixture
def operator(staff):
    return staff("view_dashboard", "control_cache")
