"""Separate Python processes that run a test's module-level functions on request."""

import multiprocessing
import os
import pickle
import signal
import traceback
from unittest import mock

import django

from tests.harness.inheritance import child_environment
from tests.harness.waiting import PATIENCE

# Processes are forked from a clean interpreter that has imported these and read no settings.
PRELOADED = [
    "celery.app.base",
    "celery.app.task",
    "django.contrib.admin",
    "django.core.management.commands.migrate",
    "django.db.backends.postgresql.base",
    "django.db.backends.sqlite3.base",
    "django.test",
    "msgspec",
    "pymysql",
    "pytest",
    "redis",
]


class ProcessDied(Exception):
    """The process ended before it answered."""


class Process:
    """Arguments, results and exceptions travel by pickle. Calls run in order, in one thread."""

    def __init__(self, *, settings=None, env=None):
        multiprocessing.set_forkserver_preload(PRELOADED)
        # Some variables, such as PYTHONHASHSEED, are read only as an interpreter starts.
        context = multiprocessing.get_context("spawn" if env else "forkserver")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, child_environment(settings)))
        with mock.patch.dict(os.environ, env or {}):
            self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.kill()
        self._pipe.close()

    def call(self, function, /, *args, **kwargs):
        self.start(function, *args, **kwargs)
        return self.result()

    def start(self, function, /, *args, **kwargs):
        self._pipe.send((function, args, kwargs))

    def done(self):
        """Whether `result()` would return or raise at once."""
        return self._pipe.poll()

    def result(self, timeout=PATIENCE):
        """Return, or raise, the outcome of the oldest call not yet collected."""
        if not self._pipe.poll(timeout):
            raise TimeoutError(f"Process {self.pid} gave no answer in {timeout} s.")
        try:
            value, error = self._pipe.recv()
        except (EOFError, ConnectionResetError):
            self._process.join(PATIENCE)
            raise ProcessDied(f"Process {self.pid} exited with {self.exitcode}.") from None
        if error:
            raise error
        return value

    @property
    def exitcode(self):
        return self._process.exitcode

    def kill(self):
        self._process.kill()
        self._process.join(PATIENCE)

    def pause(self):
        os.kill(self.pid, signal.SIGSTOP)

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)


def die(*args, **kwargs):
    """SIGKILL the calling process. Patch it over the step that a crash should come before."""
    os.kill(os.getpid(), signal.SIGKILL)


def _serve(pipe, environment):
    os.environ.update(environment)
    django.setup()
    while True:
        try:
            request = pipe.recv_bytes()
        except EOFError:
            return
        try:
            function, args, kwargs = pickle.loads(request)
            pipe.send((function(*args, **kwargs), None))
        except Exception as error:
            pipe.send((None, _portable(error)))


def _portable(error):
    trace = f"In process {os.getpid()}:\n{traceback.format_exc()}"
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(trace)
    error.add_note(trace)
    return error
