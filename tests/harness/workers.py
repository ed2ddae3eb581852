"""A real prefork Celery worker, with beat, running the shop's Celery app."""

import os
import signal
import sys
from contextlib import suppress

from tests.harness.inheritance import child_environment
from tests.harness.servers import ROOT, Server
from tests.harness.waiting import PATIENCE


class CeleryWorker(Server):
    ready_line = " ready."
    stop_signal = signal.SIGKILL

    def __init__(self, broker, *, beat=True, include=(), concurrency=1, settings=None):
        self.broker = broker
        self.options = [f"--concurrency={concurrency}", *(["--beat"] if beat else [])]
        self.settings = {
            "CELERY_BROKER_URL": broker.url,
            "CELERY_RESULT_BACKEND": broker.url,
            "CELERY_IMPORTS": list(include),
            **(settings or {}),
        }

    def prepare(self):
        environment = os.environ | child_environment(self.settings) | {"PYTHONPATH": str(ROOT)}
        self.popen_options |= {"env": environment, "start_new_session": True}

    def command(self):
        return [
            *(sys.executable, "-m", "celery", "--app=testproject", "worker", "--loglevel=INFO"),
            *("--without-mingle", "--without-gossip", "--without-heartbeat", *self.options),
        ]

    def send_signal(self, number):
        # The whole group, since beat and the pool are children.
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def call(self, task, /, *args, **kwargs):
        """Run a task, or a task's name, in the worker and return its result."""
        from celery import Celery

        with Celery(set_as_current=False, fixups=[]) as client:
            client.conf.update(broker_write_url=self.broker.url, result_backend=self.broker.url)
            sent = client.send_task(getattr(task, "name", task), args, kwargs)
            return sent.get(timeout=PATIENCE)
