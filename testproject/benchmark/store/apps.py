from django.apps import AppConfig
from django.conf import settings
from django.utils.module_loading import import_string


class StoreConfig(AppConfig):
    name = "testproject.benchmark.store"

    def ready(self):
        self.client = import_string(f"testproject.benchmark.clients.{settings.SYSTEM.client}")()
