from django.apps import AppConfig


class CacheContractConfig(AppConfig):
    name = "django_cachecontract"
    label = "cachecontract"
    verbose_name = "Cache contracts"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from . import advisor, checks, middleware, monitoring, operations, receivers  # noqa: F401
        from .counters import startup as counters
        from .events import startup as events
        from .http import checks as http_checks  # noqa: F401

        receivers.connect(self)
        for edge in (middleware, monitoring, operations, advisor, counters, events):
            edge.ready()
