"""A recording across real processes, and what is advised from it."""

import json
import threading
from unittest import mock

import pytest
from django.core.management import CommandError
from django.db import connection
from django.test import Client

from django_cachecontract import tallies
from django_cachecontract.advisor import advice, observer, recordings, report
from django_cachecontract.compat.statements import statement_listeners
from django_cachecontract.contracts.model_contract import ModelContract
from django_cachecontract.models.recordings import Recording, RecordingPart
from django_cachecontract.operations.controls import purge
from tests.advisor import site
from tests.app.models.library import Novel, Writer
from tests.harness import wait_until
from tests.harness.factories import ShopFactory
from tests.monitoring.conftest import staff  # noqa: F401
from tests.monitoring.helpers import OVERVIEW
from tests.monitoring.test_admin import text_of
from tests.operations.helpers import command

pytestmark = pytest.mark.stacks("sqlite-redis")
SITE = {"ROOT_URLCONF": "tests.advisor.site", "CACHECONTRACT": {}}


@pytest.fixture
def rows(stack):
    shops = [ShopFactory() for _ in range(3)]
    writers = [Writer.objects.create(name=str(n)) for n in range(10)]
    novels = Novel.objects.bulk_create(
        Novel(shop=shops[n % 3], writer=writers[n % 10], title="t") for n in range(60)
    )
    return [each.pk for each in novels], [each.pk for each in shops]


def store_now():
    recordings._participant().store_when_quiet()


def record(stack, rows, count=60, processes=2, **more):
    recording = recordings.start(600)
    for seed in range(processes):
        worker = stack.process(settings=SITE)
        worker.call(site.browse, *rows, count, seed, **more)
        worker.call(store_now)
    return advice.advise(recording)


@pytest.mark.stacks("sqlite-redis", "postgres-embedded")
def test_it_says_what_to_cache_and_what_not_to(stack, rows):
    found = record(stack, rows)
    assert found.processes == 2
    assert [each.model for each in found.cache] == ["app.Writer", "app.Novel"]
    novel = found.cache[1]
    assert novel.views[:2] == ["novel", "shelf"]
    assert 0 < novel.writes < 30 and novel.reads_per_write == novel.reads / novel.writes
    assert 0 < novel.write_cost < novel.seconds_saved and 0.5 < novel.hit_rate < 0.95
    objections = {each.model: each.objection for each in found.leave}
    assert objections.keys() == {"app.Visit", "app.Search", "auth.User"}
    assert objections["app.Visit"].startswith("Written too often")
    assert objections["app.Search"].startswith("Never repeated")
    assert objections["auth.User"].startswith("Sensitive")

    stored = "".join(RecordingPart.objects.values_list("traffic", flat=True))
    assert "app.Novel" in stored and site.SECRET_TITLE not in stored


def test_it_finds_each_loop_and_offers_code_that_is_valid_once_decided(stack, rows):
    found = record(stack, rows, count=15, processes=1)
    forward, reverse = found.loops
    path, line = forward.place.split(":")
    with open(site.__file__) as source:
        assert path == "tests/advisor/site.py" and "# The loop." in list(source)[int(line) - 1]
    assert forward.fix == 'Add select_related("writer") to the query for the app.Novel rows.'
    assert (forward.view, forward.requests, forward.queries) == ("shelf", 15, 15 * 8)
    assert reverse.place == "a template:2" and 'prefetch_related("novels")' in reverse.fix

    exec(found.settings, pasted := {})
    assert pasted["CACHECONTRACT"]["QUERIES"].keys() == {each.model for each in found.cache}
    assert pasted["CACHECONTRACT"]["DEFAULTS"]["max_stale"] is None
    decided = found.contracts[0].replace("None", "5")
    exec(decided, pasted := {})
    assert ModelContract(Writer, *pasted["cache_contracts"]).label == "app.Writer.by_id"


def with_little_room(rows):
    with mock.patch.multiple(observer, MAX_SHAPES=4, MAX_KEYS=32):
        site.browse(*rows, 40, 0)
    return json.loads(recordings._participant().observer.as_json())


def test_memory_is_bounded(stack, rows):
    recordings.start(600)
    traffic = stack.process(settings=SITE).call(with_little_room, rows)
    assert len(traffic["shapes"]) == 4 and traffic["dropped_reads"] > 100
    assert sum(len(shape["keys"]) for shape in traffic["shapes"].values()) <= 32


def statements_of_requests(count):
    seen = []
    with connection.execute_wrapper(lambda run, sql, *more: (seen.append(sql), run(sql, *more))[1]):
        for _ in range(count):
            Client().get("/writers")
    return sum("cachecontract_recording" in sql for sql in seen), len(statement_listeners)


def test_with_no_recording_a_process_only_asks_now_and_then(stack, rows):
    worker = stack.process(settings=SITE)
    asked, listeners = worker.call(statements_of_requests, 20)
    assert 1 <= asked <= 3 and listeners == 0


def be_quick():
    recordings.ASK_INTERVAL = 0.05


def test_the_command_records_then_advises_and_processes_stop_by_themselves(stack, rows):
    worker, done = stack.process(settings=SITE), threading.Event()
    worker.call(be_quick)
    worker.call(site.browse, *rows, 1, 0)

    def use_the_site():
        while not done.is_set():
            worker.call(site.browse, *rows, 2, 0, edits=0)

    user = threading.Thread(target=use_the_site)
    user.start()
    try:
        output = command("suggest", "--seconds", 3)
    finally:
        done.set()
        user.join()
    assert '"app.Writer": {},' in output and 'select_related("writer")' in output
    assert json.loads(command("suggest", "--last", "--json"))["processes"] == 1
    assert worker.call(statements_of_requests, 1)[1] == 0


def test_a_process_that_goes_quiet_still_reports(stack, rows):
    recording = recordings.start(600)
    stack.process(settings=SITE).call(site.browse, *rows, 2, 0)
    wait_until(lambda: advice.advise(recording).reads)


def test_mistakes_are_named(stack):
    for arguments, message in [
        (["--last"], "Nothing has been recorded"),
        (["--seconds", "9999"], "from 1 to 3,600 seconds"),
        (["--seconds", "soon"], "positive whole number"),
    ]:
        with pytest.raises(CommandError, match=message):
            command("suggest", *arguments)


def test_the_admin_starts_a_recording_and_shows_its_advice(stack, rows, staff):  # noqa: F811
    url = f"{OVERVIEW}advisor/"
    assert staff("view_dashboard").post(url, {"minutes": 1}).status_code == 403
    client = staff("view_dashboard", "control_cache")
    assert "less than or equal to 60" in text_of(client.post(url, {"minutes": 61}))
    assert not Recording.objects.exists()
    assert "No process has reported" in text_of(client.post(url, {"minutes": 5}, follow=True))
    worker = stack.process(settings=SITE)
    worker.call(site.browse, *rows, 20, 0)
    worker.call(store_now)
    page = text_of(client.get(url))
    for expected in ("Recording", "N+1 at tests/advisor", "app.Search Never repeated", "QUERIES"):
        assert expected in page
    assert "Record traffic for 5 min by staff1" in text_of(client.get(OVERVIEW))


def hit_rate_of(rows, seed):
    wait_until(lambda: Client().get("/writers") and tallies.totals()["process"])
    purge()
    before = tallies.totals()
    site.browse(*rows, 150, seed, edits=0.3)
    counts = tallies.totals() - before
    hits = counts["memo"] + counts["process"] + counts["redis"]
    return hits / (hits + counts["miss"] + counts["bypass"])


def test_the_hit_rate_that_follows_is_the_one_predicted(stack, rows):
    found = record(stack, rows, count=150, processes=1, edits=0.3)
    exec(
        found.settings.replace('"owner": None', '"owner": "x"').replace("None", "30"), pasted := {}
    )
    stack.callback(command, "reset", "--unlist")
    worker = stack.process(settings=SITE | {"CACHECONTRACT": pasted["CACHECONTRACT"]})
    actual = worker.call(hit_rate_of, rows, seed=1)
    print(f"predicted {found.hit_rate:.1%}, actual {actual:.1%}")
    assert 0.7 < actual < 0.95 and abs(actual - found.hit_rate) < 0.05


def test_it_says_that_what_is_cached_already_is_left_out(stack, rows):
    said = " ".join(report.summary(record(stack, rows, count=2, processes=1)))
    assert "Reads that the cache already answers aren't counted." in said
