"""What operators and scheduled tasks ask for."""

from django.apps import apps
from django.db.models.signals import post_migrate, pre_migrate

from ..signals import idle


def ready() -> None:
    from . import audit, checks, refreshing, triggers  # noqa: F401

    app = apps.get_app_config("cachecontract")
    pre_migrate.connect(triggers.before_migrate, sender=app)
    post_migrate.connect(triggers.after_migrate, sender=app)
    idle.connect(audit.answer_requests)
    idle.connect(refreshing.note_hot_entries)
