"""One held connection to Redis. Going through the client and its pool doubles a round trip."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from hiredis import pack_command
from redis.exceptions import ResponseError, TimeoutError

Command = tuple[bytes | str | int, ...]
#: Takes a reply that nobody waited for, or None if the command failed.
Callback = Callable[[Any], None]


class RedisConnection:
    def __init__(self, pool: Any) -> None:
        self._connection = pool.connection_class(**pool.connection_kwargs)
        self._connection.connect()
        self._owed: Callback | None = None

    def send(self, command: Command) -> None:
        packed = pack_command(command)  # type: ignore[arg-type]
        self._connection.send_packed_command([packed], check_health=False)

    def exchange(self, command: Command, later: Callback | None) -> Any:
        """With ``later``, don't wait: the line's next exchange passes the reply on."""
        self.send(command)
        if self._owed:
            self._settle()
        self._owed = later
        return None if later else self._connection.read_response()

    async def receive(self, timeout: float) -> Any:
        """The reply to ``send()``, without blocking the event loop."""
        if self._owed:
            await self._readable(timeout)
            self._settle()
        await self._readable(timeout)
        return self._connection.read_response()

    def close(self) -> None:
        self._connection.disconnect()
        if owed := self._owed:
            self._owed = None
            owed(None)

    def _settle(self) -> None:
        reply = None
        with suppress(ResponseError):
            reply = self._connection.read_response()
        owed, self._owed = self._owed, None
        assert owed
        owed(reply)

    async def _readable(self, timeout: float) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout
        # A part of a TLS record wakes the loop and gives nothing to read, so wait again.
        while not self._connection.can_read():
            if loop.time() >= deadline:
                raise TimeoutError("Timeout reading from socket")
            woken, socket = asyncio.Event(), self._connection._sock.fileno()
            loop.add_reader(socket, woken.set)
            timer = loop.call_later(deadline - loop.time(), woken.set)
            try:
                await woken.wait()
            finally:
                timer.cancel()
                loop.remove_reader(socket)
