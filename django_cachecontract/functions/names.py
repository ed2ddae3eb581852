"""Keeps each name to one function or fragment, so that none runs under another's terms."""

from __future__ import annotations

#: What each label belongs to.
_holders: dict[str, str] = {}


def claim(label: object, holder: str) -> str:
    """The same holder may claim again, as when its module is reloaded."""
    if not (isinstance(label, str) and label.isprintable() and label.strip()):
        raise TypeError(f"{holder} needs text as its name, not {label!r}.")
    if _holders.setdefault(label, holder) != holder:
        raise TypeError(f"{holder} can't be named {label!r}, since {_holders[label]} is.")
    return label
