"""Database triggers that put outside writers' changes in the outbox."""

from .installation import Survey, after_migrate, before_migrate, install, survey, uninstall

__all__ = ["Survey", "after_migrate", "before_migrate", "install", "survey", "uninstall"]
