import secrets
import time
from contextlib import suppress

from django.conf import settings
from django.contrib.auth import get_user_model
from django.contrib.staticfiles.handlers import StaticFilesHandler
from django.core.management import BaseCommand, CommandError, call_command
from django.core.servers import basehttp
from django.db import OperationalError, connection
from django.urls import reverse

from django_cachecontract.freshness.listing import LISTING_DELAY
from testproject.shop.demo.measurement import Measurement
from testproject.shop.demo.seed import seed
from testproject.shop.demo.traffic import Traffic
from testproject.shop.demo.visitors import visitors

USERNAME = "demo"


class Command(BaseCommand):
    help = "Seed the example shops, play traffic, report what the cache did, and serve the site."
    # Some checks query the database, so they wait until it is known to answer.
    requires_system_checks = []

    def add_arguments(self, parser):
        parser.add_argument("--no-serve", action="store_true", help="Exit after the report.")
        parser.add_argument("--pages", type=int, default=3000, help="Page views to play (3000).")
        parser.add_argument("--host", default="127.0.0.1", help="Address to serve on (127.0.0.1).")
        parser.add_argument("--port", type=int, default=8000, help="0 takes a free one (8000).")

    def handle(self, *, no_serve, pages, host, port, **options):
        if pages < 1:
            raise CommandError("--pages must be at least 1.")
        if not 0 <= port <= 65535:
            raise CommandError("--port must be between 0 and 65535.")
        try:
            connection.ensure_connection()
        except OperationalError as error:
            raise CommandError(f"Cannot open the database. Check DATABASE_URL.\n{error}") from error
        self.check()

        mode = "with Redis" if settings.REDIS_URL else "in embedded mode"
        self.stdout.write(f"Setting up the shops on {connection.display_name}, {mode}.")
        call_command("migrate", verbosity=0)
        traffic = Traffic(seed())
        # A new contract serves from cache only once every writer has had time to learn of it.
        time.sleep(LISTING_DELAY)
        call_command("cachecontract", "publish", verbosity=0)  # Builds the search index.

        measurement = Measurement()
        measurement.play(traffic, pages)
        self.stdout.write(f"\n{measurement.report()}\n")
        if not no_serve:
            self.serve(host, port)

    def serve(self, host, port):
        application = StaticFilesHandler(basehttp.get_internal_wsgi_application())
        try:
            with suppress(KeyboardInterrupt), visitors():
                basehttp.run(host, port, application, threading=True, on_bind=self.announce)
        except OSError as error:
            raise CommandError(
                f"Cannot serve on {host}:{port}: {error.strerror}. Try --port 0."
            ) from error

    def announce(self, port):
        password = secrets.token_urlsafe(12)
        user, _ = get_user_model().objects.update_or_create(
            username=USERNAME, defaults={"is_active": True, "is_staff": True, "is_superuser": True}
        )
        user.set_password(password)
        user.save()
        site = f"http://127.0.0.1:{port}"
        self.stdout.write(
            f"\nShops     {site}/\n"
            f"Admin     {site}{reverse('admin:index')}\n"
            f"Cache     {site}{reverse('admin:cachecontract_monitor_changelist')}\n"
            f"Username  {USERNAME}\n"
            f"Password  {password}\n"
            "\nSimulated visitors keep coming, so the charts fill. Press Ctrl-C to stop."
        )
        self.stdout.flush()
