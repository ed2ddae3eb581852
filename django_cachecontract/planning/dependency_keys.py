"""How entries and writes find each other.

An entry lists the *dependency keys* of what it was read from, and a change is turned into the
dependency keys that it affects. They are digests of tables, columns and values, never of contracts,
so that releases with different contracts invalidate for each other.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from hashlib import blake2b

DependencyKey = bytes
DEPENDENCY_KEY_BYTES = 8
Value = str | None
_PURGE = b"\0\0"
#: Never updated. Copying it is quicker than making another.
_HASHER = blake2b(digest_size=DEPENDENCY_KEY_BYTES)


def digest_of(*parts: Value) -> bytes:
    return blake2b(ascii(parts).encode(), digest_size=DEPENDENCY_KEY_BYTES).digest()


def digests_of(first: str, rows: Iterable[Sequence[Value]]) -> list[bytes]:
    """``digest_of(first, *row)`` for each row, in about half the time."""
    digests, width, template = [], -1, b""
    for row in rows:
        if len(row) != width:
            width, template = len(row), _template(first, len(row))
        hasher = _HASHER.copy()
        hasher.update(template % tuple(row))
        digests.append(hasher.digest())
    return digests


@lru_cache(maxsize=10_000)
def _template(first: str, width: int) -> bytes:
    """A format that spells the tuple as ``ascii()`` does."""
    rest = ", %a" * width or ","
    return f"({ascii(first).replace('%', '%%')}{rest})".encode()


#: Every entry depends on this key.
EVERYTHING = digest_of("everything")
#: Tells each process to read the switches again.
SWITCHES = digest_of("switches")
#: Tells each process to let go of its entries' bytes, rather than only distrust them.
ERASE = digest_of("erase")


def canonical(value: object) -> Value:
    """One spelling of a column's value, from a driver, a query parameter or JSON."""
    if value is None:
        return None
    return str(int(value)) if isinstance(value, bool) else str(value)


def purge_key(contract: str | None = None, tenant: object = None, key: object = None) -> bytes:
    """The dependency key of a contract, a tenant, both, or one of the contract's own keys."""
    parts = map(str, key) if isinstance(key, tuple) else ()
    whole = digest_of(
        "purge", contract, canonical(tenant), "key" if key is not None else "", *parts
    )
    return _PURGE + whole[len(_PURGE) :]


def is_purge(key: DependencyKey) -> bool:
    """After a change to such a key, no stale value may be served."""
    return key.startswith(_PURGE) or key == EVERYTHING
