"""Compares the advisor's prediction with the hit rate that follows, on the demo or a real site.

Run `python -m trials.advice demo` from the checkout. For `pretalx` or `wagtail`, first run that
site's trial, then use its environment, with TRIAL_SYSTEM=cachecontract and TRIAL_FOLDER set.
"""

import os
import random
import sys
import time
from collections import Counter
from importlib import import_module

import django
from django.conf import settings
from django.core.management import call_command
from django.test import override_settings

PAGES_PER_WRITE = 20


def demo():
    from testproject.shop.demo.seed import seed
    from testproject.shop.demo.traffic import Traffic

    traffic = Traffic(seed())
    call_command("cachecontract", "publish", verbosity=0)

    def play(pages):
        for _ in range(pages // PAGES_PER_WRITE):
            for url in traffic.choose_pages(PAGES_PER_WRITE):
                traffic.view(url)
            traffic.write()

    return play


def real_site(name):
    site, rng = import_module(f"trials.sites.{name}_site"), random.Random(0)
    with site.writing():
        client, paths = site.visitor(), site.pages()
    writes = [*site.COUNTED.values(), *list(site.VISIBLE.values())[:4]]

    def play(pages):
        for _ in range(pages // PAGES_PER_WRITE):
            for path in rng.choices(paths, k=PAGES_PER_WRITE):
                assert client.get(path).status_code == 200
            with site.writing():
                rng.choice(writes)()

    return play


def main(name, pages="400"):
    module = "testproject.settings" if name == "demo" else f"trials.sites.{name}_settings"
    os.environ["DJANGO_SETTINGS_MODULE"] = module
    terms = {key: value for key, value in settings.CACHECONTRACT.items() if key != "QUERIES"}
    settings.CACHECONTRACT = terms
    django.setup()
    from django_cachecontract import tallies
    from django_cachecontract.advisor import advice, recordings, report

    call_command("migrate", verbosity=0)
    play = demo() if name == "demo" else real_site(name)
    recording = recordings.start(recordings.MAX_SECONDS)
    time.sleep(recordings.ASK_INTERVAL)
    play(int(pages))
    time.sleep(recordings.GRACE)
    found = advice.advise(recording)
    recordings.start(0.001)
    print("\n".join(report.as_text(found)))

    exec(found.settings, pasted := {})
    with override_settings(CACHECONTRACT=terms | {"QUERIES": pasted["CACHECONTRACT"]["QUERIES"]}):
        call_command("migrate", verbosity=0)  # Lists the new watches.
        play(int(pages))
        own = [each for label, each in tallies.by_contract.items() if label.endswith(".queries")]
        counts = sum((each.as_counter() for each in own), Counter())
    print({name: count for name, count in counts.items() if name.startswith(("miss:", "bypass:"))})
    hits = counts["memo"] + counts["process"] + counts["redis"]
    reads = hits + counts["miss"] + counts["bypass"]
    print(f"\nPredicted {found.hit_rate:.1%}. Then {hits / reads:.1%} of {reads:,} reads hit.")


if __name__ == "__main__":
    main(*sys.argv[1:])
