"""Puts a network's delay between the benchmark and one of its servers, on loopback."""

import socket
import time
from contextlib import ExitStack, contextmanager, suppress
from queue import SimpleQueue
from threading import Thread

CHUNK = 2**18


@contextmanager
def delayed(server, url, seconds):
    """Yield `url`, changed so that each round trip to the server takes at least `seconds` more."""
    if not seconds:
        yield url
        return
    with socket.create_server((server.host, 0), backlog=512) as listener:
        _start(_accept, listener, (server.host, server.port), seconds)
        yield url.replace(f":{server.port}/", f":{listener.getsockname()[1]}/")
        with suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)  # Wakes accept().


def _start(function, *args):
    thread = Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


def _accept(listener, address, seconds):
    with suppress(OSError):
        while True:
            _start(_relay, listener.accept()[0], address, seconds)


def _relay(client, address, seconds):
    """Only requests wait. A queue holds them, so that a long one isn't delayed chunk by chunk."""
    with ExitStack() as stack, suppress(OSError):
        stack.enter_context(client)
        server = stack.enter_context(socket.create_connection(address))
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        requests = SimpleQueue()

        def due_chunk():
            due, chunk = requests.get()
            time.sleep(max(0, due - time.monotonic()))
            return chunk

        pumps = [
            _start(_pump, due_chunk, server),
            _start(_pump, lambda: server.recv(CHUNK), client),
        ]
        with suppress(OSError):
            while chunk := client.recv(CHUNK):
                requests.put((time.monotonic() + seconds, chunk))
        requests.put((0, b""))
        for pump in pumps:
            pump.join()


def _pump(receive, destination):
    with suppress(OSError):
        while chunk := receive():
            destination.sendall(chunk)
    with suppress(OSError):
        destination.shutdown(socket.SHUT_WR)
