"""Says what is worth caching, from a recording of the site's own traffic.

``recordings`` starts one and gathers it from every process. In each process, ``observer`` turns
queries into ``traffic``. From that, ``prediction`` works out the hit rate that caching would have
had, and ``advice`` decides for each model.
"""

from celery.signals import task_postrun
from django.core.signals import request_finished
from django.db.backends.signals import connection_created


def ready() -> None:
    from . import recordings

    connection_created.connect(recordings.note_connection)
    request_finished.connect(recordings.take_part)
    task_postrun.connect(recordings.take_part)
