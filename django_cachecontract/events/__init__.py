"""Tells named functions of every committed change to their models."""

from .event import Event
from .registry import subscriber

__all__ = ["Event", "subscriber"]
