from . import audits, edge, statistics  # noqa: F401
from .bookkeeping import ListedWatch, Log, Outbox, Switch

__all__ = ["ListedWatch", "Log", "Outbox", "Switch"]
