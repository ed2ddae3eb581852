"""Database triggers that put outside writers' changes in the outbox."""

from .installation import TriggerSurvey, after_migrate, before_migrate, install, survey, uninstall

__all__ = ["TriggerSurvey", "after_migrate", "before_migrate", "install", "survey", "uninstall"]
