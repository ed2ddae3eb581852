"""An example project: one site that hosts many shops, each of them a tenant."""

from testproject.celery import app as celery_app

__all__ = ["celery_app"]
