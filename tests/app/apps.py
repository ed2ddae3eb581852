from django.apps import AppConfig


class TestAppConfig(AppConfig):
    name = "tests.app"
    label = "app"

    def ready(self):
        from tests.app.models.catalog import register_subquery_contract

        register_subquery_contract()
