"""Processes that run the last release, for tests of upgrades and of running beside it."""

import inspect
import multiprocessing
import os
import subprocess
import sys
import tempfile
import textwrap
from functools import cache

from tests.harness.inheritance import child_environment
from tests.harness.processes import Process
from tests.harness.servers import ROOT

RELEASE = "a6bbdb2"
_SERVE = """
import sys
from multiprocessing.connection import Connection
from tests.harness.processes import _serve
_serve(Connection(int(sys.argv[1])), {})
"""
_CALL = "(exec(source, globals()), globals()[name](*args, **kwargs))[1]"


@cache
def checkout(commit=RELEASE, *paths):
    """A temporary directory that holds the commit, until this process ends."""
    directory = tempfile.TemporaryDirectory(prefix="cachecontract-release-")
    archive = subprocess.check_output(["git", "archive", commit, *paths], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", directory.name], input=archive, check=True)
    return directory


class ReleasedProcess(Process):
    """It has the release's package, shop and test models, and can't import today's tests.

    So a function travels as its source, and must import what it needs inside itself.
    """

    def __init__(self, *, settings=None):
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-c", _SERVE, str(theirs.fileno())],
            cwd=checkout().name,
            env=os.environ | child_environment(settings) | {"PYTHONPATH": checkout().name},
            pass_fds=[theirs.fileno()],
        )
        self._process.join = self._process.wait
        theirs.close()
        self.pid = self._process.pid

    def start(self, function, /, *args, **kwargs):
        source = textwrap.dedent(inspect.getsource(function))
        call = {"source": source, "name": function.__name__, "args": args, "kwargs": kwargs}
        super().start(eval, _CALL, call)

    @property
    def exitcode(self):
        return self._process.poll()
