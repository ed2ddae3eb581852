from django.apps import AppConfig


class CacheContractConfig(AppConfig):
    name = "django_cachecontract"
    label = "cachecontract"
    verbose_name = "Cache contracts"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from . import checks, http, monitoring, operations, receivers  # noqa: F401

        receivers.connect(self)
        for edge in (http, monitoring, operations):
            edge.ready()
