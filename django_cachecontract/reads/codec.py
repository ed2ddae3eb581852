"""An entry's bytes in Redis.

    position (12) | count (2) | names (8 each) | signature (16) | pickle

The ledger's script reads the first three. The signature covers everything and the key too, so
nothing is unpickled that this project didn't store under this very key.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from functools import cache
from hashlib import blake2b
from hmac import compare_digest
from typing import Any

from django.utils.crypto import salted_hmac

from ..backends.redis.ledger import split_keys
from ..conf import on_reset
from ..planning.dependency_keys import DEPENDENCY_KEY_BYTES

FORMAT = "1"
MAX_DEPENDENCY_KEYS = 2_000
_POSITION, _SIGNATURE = 12, 16


@cache
def _keyed_hash() -> blake2b:
    secret = salted_hmac("django_cachecontract", FORMAT, algorithm="sha256").digest()
    return blake2b(key=secret, digest_size=_SIGNATURE)


on_reset(_keyed_hash.cache_clear)


def digest(data: bytes) -> bytes:
    """Keyed, so that it can neither be forged nor be used to guess a short value."""
    hashed = _keyed_hash().copy()
    hashed.update(data)
    return hashed.digest()


def serialise(raw: Any, load_seconds: float, origin: Any = None) -> bytes:
    """``origin`` is the tenant and the key, for a process that finds the entry by scanning."""
    return pickle.dumps((raw, load_seconds, origin), 5)


def seal(key: bytes, position: bytes, names: Sequence[bytes], body: bytes) -> bytes:
    header = position + len(names).to_bytes(2) + b"".join(names)
    return header + digest(key + header + body) + body


def dependency_keys_in(blob: bytes) -> list[bytes]:
    count = int.from_bytes(blob[_POSITION : _POSITION + 2])
    return split_keys(blob[_POSITION + 2 : _POSITION + 2 + count * DEPENDENCY_KEY_BYTES])


def unseal(key: bytes, blob: bytes) -> tuple[list[bytes], Any, float] | None:
    """The names, the raw value and the load time. None for bytes that we can't vouch for."""
    opened = _open(key, blob)
    return opened and opened[:3]


def unseal_origin(key: bytes, blob: bytes) -> tuple[list[bytes], Any, Any] | None:
    """The names, the raw value and the origin."""
    opened = _open(key, blob)
    return opened and (opened[0], opened[1], opened[3])


def _open(key: bytes, blob: bytes) -> tuple[list[bytes], Any, float, Any] | None:
    names = dependency_keys_in(blob)
    end = _POSITION + 2 + len(names) * DEPENDENCY_KEY_BYTES
    body = blob[end + _SIGNATURE :]
    if not compare_digest(blob[end : end + _SIGNATURE], digest(key + blob[:end] + body)):
        return None
    try:
        raw, load_seconds, origin = pickle.loads(body)
    except Exception:  # Another release's classes.
        return None
    return names, raw, load_seconds, origin
