"""Finds the busiest tenants and keys by looking through process memory, so a hit needn't."""

from __future__ import annotations

from collections import Counter, defaultdict
from time import thread_time
from typing import cast

from .. import clock
from ..backends.memory import memory
from ..contracts import registry
from ..contracts.model_contract import ModelContract
from ..planning.plans import Key
from ..reads import codec
from .figures import TOP, Figures

#: Surveys are spaced so that they take at most this share of a process's time.
TIME_SHARE = 0.002


def key_digest(label: str, key_id: Key) -> str:
    """Keyed, because a plain hash of a short key could be guessed."""
    return codec.digest(ascii((label, *map(str, key_id))).encode())[:6].hex()


def _digest_of_key(label: str, key: Key) -> str:
    contract = registry.contracts().get(label)
    is_keyed_by_columns = isinstance(contract, ModelContract)  # Other keys are digests already.
    return key_digest(label, contract.identify(key)[1] if contract and is_keyed_by_columns else key)


class Survey:
    def __init__(self) -> None:
        self.due = clock.NEVER
        #: The reads already reported, by a hash that tells an entry from its replacement.
        self._reported: dict[int, int] = {}

    def take(self) -> dict[str, Figures]:
        began, now = thread_time(), clock.now()
        held: Counter[str] = Counter()
        largest: Counter[str] = Counter()
        reads: defaultdict[str, Counter[tuple[Key, str]]] = defaultdict(Counter)
        reported = {}
        for partition, entry in memory().entries():
            label, identity = entry.label, hash((id(entry), entry.expires))
            reported[identity] = count = entry.hits + 1  # The read that brought it here is one.
            if (new := count - self._reported.get(identity, 0)) > 0:
                schema, tenant = cast(tuple[str | None, str | None], partition)
                reads[label][entry.key, tenant or schema or ""] += new
            if entry.expires > now:
                held[label] += 1
                if entry.size > largest[label]:
                    largest[label] = entry.size
        self._reported = reported

        found = {}
        for label, by_key in reads.items():
            tenants: Counter[str] = Counter()
            for (_, owner), count in by_key.items():
                if owner:
                    tenants[owner] += count
            found[label] = Figures(
                peaks={"keys": held[label], "largest": largest[label]},
                tenants=dict(tenants.most_common(TOP)),
                keys={
                    f"{_digest_of_key(label, key)} {owner}": count
                    for (key, owner), count in by_key.most_common(TOP)
                },
            )
        self.due = now + (thread_time() - began) / TIME_SHARE
        return found
