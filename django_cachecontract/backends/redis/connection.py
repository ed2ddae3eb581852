"""One connection to Redis, held outside redis-py's pool.

A request for a warm row is little more than one round trip, and redis-py's pool and clients add
from a fifth to all of that again. The manual's page on Redis has the figures.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

import redis
from hiredis import pack_command

Command = tuple[Any, ...]
#: Takes a reply that nobody waited for, or None if the command failed.
Callback = Callable[[Any], None]


class RedisConnection:
    """After any exception but an error reply, replies may be unread: close it."""

    def __init__(self, pool: Any) -> None:
        self._connection = pool.connection_class(**pool.connection_kwargs)
        self._connection.connect()
        #: Takes the next reply, which is to an earlier command.
        self._owed: Callback | None = None

    def exchange(self, commands: Sequence[Command], later: Callback | None = None) -> list[Any]:
        """Send the commands together, and return their replies.

        With ``later``, send one command and don't wait. The next exchange passes its reply on.
        """
        self.send(commands)
        if self._owed:
            self._pass_on(self._read())
        if later:
            self._owed = later
            return [None]
        return _checked([self._read() for _ in commands])

    async def aexchange(self, commands: Sequence[Command], timeout: float) -> list[Any]:
        """``exchange()``, without blocking the event loop."""
        self.send(commands)
        if self._owed:
            self._pass_on(await self._aread(timeout))
        return _checked([await self._aread(timeout) for _ in commands])

    def check_open(self) -> None:
        """Raise ConnectionError if the server has closed the connection."""
        if self._owed:
            self._pass_on(self._read())
        if self._connection.can_read():
            raise redis.ConnectionError("The connection has something unasked for to read.")

    def close(self) -> None:
        self._connection.disconnect()
        self._pass_on(None)

    def send(self, commands: Sequence[Command]) -> None:
        packed = b"".join(map(pack_command, commands))
        self._connection.send_packed_command([packed], check_health=False)

    def _pass_on(self, reply: Any) -> None:
        owed, self._owed = self._owed, None
        if owed:
            owed(None if isinstance(reply, redis.ResponseError) else reply)

    def _read(self) -> Any:
        try:
            return self._connection.read_response()
        except redis.ResponseError as error:
            return error

    async def _aread(self, timeout: float) -> Any:
        # A redis.asyncio connection belongs to one event loop, and under WSGI each async view has
        # a new loop. Watching the socket lets every loop and thread share these connections.
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout
        # A part of a TLS record wakes the loop and gives nothing to read, so wait again.
        while not self._connection.can_read():
            if loop.time() >= deadline:
                raise redis.TimeoutError("Timeout reading from socket")
            woken, socket = asyncio.Event(), self._connection._sock.fileno()
            loop.add_reader(socket, woken.set)
            timer = loop.call_later(deadline - loop.time(), woken.set)
            try:
                await woken.wait()
            finally:
                timer.cancel()
                loop.remove_reader(socket)
        return self._read()


def _checked(replies: list[Any]) -> list[Any]:
    for reply in replies:
        if isinstance(reply, redis.ResponseError):
            raise reply
    return replies
