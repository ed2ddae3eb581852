"""A process that runs Django with one system's settings, and the handle that drives it."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import django
from django.utils.module_loading import import_string


class Worker(ProcessPoolExecutor):
    """Inherits the environment, so a `Worker()` made in a worker shares its system and servers."""

    def __init__(self, **environment):
        super().__init__(1, multiprocessing.get_context("spawn"), _set_up, (environment,))

    def begin(self, function, *args):
        # Functions go by name: only a worker can import the store's models.
        return self.submit(_call, function, *args)

    def call(self, function, *args):
        return self.begin(function, *args).result()


def _set_up(environment):
    os.environ.update(environment, DJANGO_SETTINGS_MODULE=f"{__package__}.settings")
    if checkout := os.environ.get("BENCHMARK_CHECKOUT"):
        sys.path.insert(0, checkout)
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # For the web servers.
    django.setup()


def _call(function, *args):
    return import_string(f"{__package__}.{function}")(*args)
