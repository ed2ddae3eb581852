"""An entry's bytes in Redis.

    position (12) | count (2) | dependency keys (8 each) | signature (16) | pickle

The ledger's script reads the first three. The signature covers everything and the key too, so
nothing is unpickled that this project didn't store under this very key. Keep the first three
as they are in any new format: a release erases other releases' entries by their dependency keys.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from functools import cache
from hashlib import blake2b
from hmac import compare_digest
from typing import Any

from django.utils.crypto import salted_hmac

from ..backends.redis.ledger import FORMAT, POSITION_BYTES, split_keys
from ..compat.interrupts import is_interruption
from ..conf import on_reset
from ..planning.dependency_keys import DEPENDENCY_KEY_BYTES

MAX_DEPENDENCY_KEYS = 2_000
_SIGNATURE, _KEYS_START = 16, POSITION_BYTES + 2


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


def seal(key: bytes, position: bytes, dependency_keys: Sequence[bytes], body: bytes) -> bytes:
    header = position + len(dependency_keys).to_bytes(2) + b"".join(dependency_keys)
    return header + digest(key + header + body) + body


def dependency_keys_in(blob: bytes) -> list[bytes]:
    count = int.from_bytes(blob[POSITION_BYTES:_KEYS_START])
    return split_keys(blob[_KEYS_START : _KEYS_START + count * DEPENDENCY_KEY_BYTES])


def unseal(key: bytes, blob: bytes) -> tuple[list[bytes], Any, float, Any] | None:
    """The dependency keys, then what ``serialise()`` was given. None unless we signed it."""
    dependency_keys = dependency_keys_in(blob)
    end = _KEYS_START + len(dependency_keys) * DEPENDENCY_KEY_BYTES
    body = blob[end + _SIGNATURE :]
    if not compare_digest(blob[end : end + _SIGNATURE], digest(key + blob[:end] + body)):
        return None
    try:
        raw, load_seconds, origin = pickle.loads(body)
    except Exception as error:  # It may need another release's classes.
        if is_interruption(error):
            raise
        return None
    return dependency_keys, raw, load_seconds, origin
