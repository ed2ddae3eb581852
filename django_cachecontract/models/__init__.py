from . import actions, audits, consumers, counters, edge, recordings, statistics  # noqa: F401
from .bookkeeping import ListedWatch, Log, Outbox, Switch

__all__ = ["ListedWatch", "Log", "Outbox", "Switch"]
