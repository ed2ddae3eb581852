"""Raises at every line of the package in turn, as a signal handler or a gevent timeout could.

::

    for interruption in at_every_line():
        with interruption:      # Catches what it raised.
            do_the_thing()
        assert all_is_well(), interruption

The loop ends after the first run that reaches no line that it hasn't interrupted yet.
"""

import dis
import signal
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import django_cachecontract

PACKAGE = Path(django_cachecontract.__file__).parent


class SoftTimeLimit(Exception):
    """Like Celery's, which ``except Exception`` catches."""


class Timeout(BaseException):
    """Like gevent's, and Ctrl-C."""


def at_every_line(error=Timeout, *, within=("",), visits=1):
    """``within`` lists paths in the package. Each line is interrupted on its first ``visits``."""
    paths, done = tuple(f"{PACKAGE}/{path}" for path in within), set()
    while True:
        interruption = Interruption(error, paths, visits, done)
        yield interruption
        if interruption.place is None:
            assert done, "nothing was interrupted"
            return


class Interruption:
    def __init__(self, error, paths, visits, done):
        self._error, self._paths, self._visits, self._done = error, paths, visits, done
        self._seen = Counter()
        #: The file, line and visit at which it raised. None if it didn't.
        self.place = None
        #: Whether the exception came out of the block, and wasn't swallowed.
        self.escaped = False

    def __repr__(self):
        return f"<interrupted at {self.place}>"

    def __enter__(self):
        self._handler = signal.signal(signal.SIGUSR2, self._raise)
        self._tracer = sys.gettrace()
        sys.settrace(self._on_call)
        return self

    def __exit__(self, kind, error, traceback):
        sys.settrace(self._tracer)
        signal.signal(signal.SIGUSR2, self._handler)
        self.escaped = isinstance(error, self._error)
        return self.escaped

    def _raise(self, *signal_and_frame):
        raise self._error(self.place)

    def _on_call(self, frame, event, arg):
        return self._on_line if frame.f_code.co_filename.startswith(self._paths) else None

    def _on_line(self, frame, event, arg):
        if event == "line" and frame.f_lasti not in _unreachable(frame.f_code):
            line = (frame.f_code.co_filename.removeprefix(f"{PACKAGE}/"), frame.f_lineno)
            self._seen[line] += 1
            place = (*line, self._seen[line])
            if self.place is None and place[2] <= self._visits and place not in self._done:
                self._done.add(place)
                self.place = place
                self._raise()
        return self._on_line


@cache
def _unreachable(code):
    """Where a line starts but Python runs no signal handler, and no program could defend itself.

    These are ``try:``, and the step from the end of a ``with`` block to its ``__exit__``.
    """
    steps, found = list(dis.get_instructions(code)), set()
    for index, step in enumerate(steps):
        ahead = [each for each in steps[index : index + 6] if each.opname != "SWAP"][:3]
        leaves_with = all(each.opname == "LOAD_CONST" and each.argval is None for each in ahead)
        if leaves_with or step.opname in ("NOP", "PUSH_EXC_INFO", "WITH_EXCEPT_START"):
            found.add(step.offset)
    return found
