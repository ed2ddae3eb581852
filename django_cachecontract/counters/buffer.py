"""The adds of a counter with ``max_loss``, while they wait in Redis.

Adds go into the open buffer, whose id is higher than any before it. To save it, a process seals it,
which ends its changes, and then in one transaction writes its amounts as steps and records its id.
A buffer whose id is recorded is dropped unread. So no amount is counted twice: not by two savers,
not after a crash, and not when an old snapshot brings a buffer back. The latest ids are recorded
one by one, because in a failover two servers take adds, and their buffers arrive in any order.

Redis refuses an add once the oldest unsaved one is ``max_loss`` old, and the add becomes a step.
So whatever else has stopped, Redis never holds more than that many seconds of adds.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from django import db

from ..backends.connection_state import ConnectionState
from ..backends.redis.breaker import RedisUnavailable
from ..backends.redis.client import RedisClient, Script, redis_client
from ..conf import on_reset
from ..freshness.database import Database
from ..models.counters import CounterProgress
from . import steps
from .contract import CounterContract

logger = logging.getLogger("django_cachecontract")

_SCRIPT = Script(Path(__file__).with_suffix(".lua").read_bytes())
#: By alias and counter, with the database's identity when it was looked up.
_known: dict[tuple[str, str], tuple[str | None, Buffer]] = {}
on_reset(_known.clear)


class Buffer:
    def __init__(self, redis: RedisClient, state: ConnectionState, progress: CounterProgress):
        self._redis, self._label, self._nonce = redis, progress.counter, progress.nonce
        # Not the database's identity, which a restart changes: the adds must outlast that.
        tag = steps.digest(progress.nonce, _database_name(state))
        self._keys = [
            f"{redis.key_prefix}cc-count:{{{tag}}}:{part}" for part in ("open", "sealed", "last")
        ]

    @staticmethod
    def of(
        database: Database, state: ConnectionState, label: str, nonce: str | None = None
    ) -> Buffer | None:
        """None without Redis. Given the stored ``nonce``, it notices a replaced database."""
        if (redis := redis_client()) is None:
            return None
        identity, buffer = _known.get((database.alias, label), (None, None))
        if buffer and identity == database.identity and nonce in (None, buffer._nonce):
            return buffer
        if state.is_open:  # A row that is made here could be rolled back.
            with state.untracked():
                progress = CounterProgress.objects.using(database.alias).filter(pk=label).first()
        else:
            progress = steps.progress_of(state, label)
        if progress is None:
            return None
        buffer = Buffer(redis, state, progress)
        _known[database.alias, label] = database.identity, buffer
        return buffer

    def add(
        self,
        database: Database,
        state: ConnectionState,
        contract: CounterContract,
        address: str,
        units: int,
    ) -> bool:
        """Outside any transaction. False if the amount is surely not in Redis."""
        arguments = ["add", address, units, int(contract.max_loss * 1e6)]
        try:
            taken, is_due = self._redis.run_once(_SCRIPT, self._keys, arguments)
        except RedisUnavailable as error:
            if error.may_have_run:  # Writing a step as well could count it twice.
                logger.warning("Redis didn't answer an add to %s, which may be lost.", self._label)
            return error.may_have_run
        if is_due:
            try:
                self.save(database, state)
            except db.Error:  # The add itself is done, and must not seem to have failed.
                logger.warning("The adds to %s can't be saved yet.", self._label, exc_info=True)
        return bool(taken)

    def save(self, database: Database, state: ConnectionState) -> None:
        """Turn what Redis holds into steps, unless Redis or the lock is out of reach."""
        with suppress(RedisUnavailable):
            for _ in range(2):  # A saver that died may have left one sealed.
                reply = self._redis.run(_SCRIPT, self._keys, ["seal"])
                fields = dict(
                    zip(map(bytes.decode, reply[::2]), map(int, reply[1::2]), strict=True)
                )
                if not fields or (highest := self._store(database, state, fields)) is None:
                    return
                self._redis.run(_SCRIPT, self._keys, ["drop", fields[".id"], highest])

    def _store(
        self, database: Database, state: ConnectionState, fields: dict[str, int]
    ) -> int | None:
        def store(progress: CounterProgress) -> int:
            saved = steps.Saved(progress.saved_through, progress.saved_lately)
            if progress.nonce != self._nonce:  # These adds were for a database that is gone.
                _known.pop((database.alias, self._label), None)
            elif not saved.includes(fields[".id"]):
                amounts = [item for item in fields.items() if not item[0].startswith(".")]
                steps.append(database, state, self._label, amounts)
                progress.saved_through, progress.saved_lately = saved = saved.plus(fields[".id"])
            return saved.highest

        steps.progress_of(state, self._label)
        return steps.exclusively(state, self._label, store)

    def read(self, addresses: Sequence[str]) -> dict[int, list[int]]:
        """By buffer id, the amount for each address. Nothing while Redis is out of reach."""
        try:
            buffers = self._redis.run(_SCRIPT, self._keys, ["read", *addresses])
        except RedisUnavailable:
            return {}
        return {int(id): [int(units or 0) for units in rest] for id, *rest in buffers if id}

    def measure(self) -> tuple[int, float]:
        """How many rows have an amount waiting, and the age of the oldest add in seconds."""
        try:
            rows, microseconds = self._redis.run(_SCRIPT, self._keys, ["measure"])
        except RedisUnavailable:
            return 0, 0
        return rows, microseconds / 1e6


def _database_name(state: ConnectionState) -> str:
    """The same by every route to the database, and different for a copy beside it."""
    if state.connection.vendor == "sqlite":
        return os.path.realpath(str(state.connection.settings_dict["NAME"]))
    function = "DATABASE" if state.connection.vendor == "mysql" else "current_database"
    return str(state.query(f"SELECT {function}()")[0][0])
