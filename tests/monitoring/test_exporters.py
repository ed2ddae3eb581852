import re
import subprocess

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client.parser import text_string_to_metric_families

from django_cachecontract.monitoring import health, statistics
from django_cachecontract.reads import events
from django_cachecontract.signals import alert_raised
from tests.app.models.counted import Genre
from tests.events.conftest import listen, no_subscribers  # noqa: F401
from tests.harness import find_program
from tests.monitoring.helpers import LABEL, OWNER, add_sample, failing, make_gauge, read
from tests.monitoring.urls import MANUAL, example

pytestmark = [pytest.mark.stacks("sqlite-redis"), pytest.mark.urls("tests.monitoring.urls")]


def scrape(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def total_reads(samples):
    return sum(s.value for s in samples if s.name == "cachecontract_reads_total")


def read_and_flush(gauge, times):
    read(gauge, times)
    assert statistics.flush(30)


def test_metrics_add_up_over_workers_and_outlive_pruning(stack, client, skip_ahead):
    gauge = make_gauge()
    for times in (3, 4):
        stack.process().call(read_and_flush, gauge, times)
    samples = scrape(client)
    by_outcome = {
        s.labels["outcome"]: s.value
        for s in samples
        if s.name == "cachecontract_reads_total" and s.labels["contract"] == LABEL and s.value
    }
    assert by_outcome == {"miss": 1, "redis": 1, "process": 5}
    assert {name for sample in samples for name in sample.labels} <= {
        "contract", "owner", "outcome", "reason", "event", "database", "kind", "level", "subject",
        "counter", "subscriber",
    }  # fmt: skip

    skip_ahead(3 * 86_400)
    health.check()
    assert total_reads(scrape(client)) == 7


def test_with_the_database_down_metrics_say_so_and_no_counter_falls(stack, client):
    with failing():
        samples = scrape(client)
    assert [s.value for s in samples if s.name == "cachecontract_healthy"] == [0]
    assert not [s for s in samples if s.name.endswith("_total")]


def test_the_manual_names_every_metric_and_no_other(stack, client, listen):  # noqa: F811
    listen(Genre)
    read(make_gauge())
    add_sample({"stale": 1, "stale:error": 1, "throttled": 1})
    assert set(re.findall(r"\bcachecontract_[a-z_]+", MANUAL)) == {s.name for s in scrape(client)}


def test_prometheus_takes_the_metrics_and_the_manuals_rules(stack, client, tmp_path):
    promtool, rules = find_program("promtool"), tmp_path / "rules.yml"
    rules.write_text(re.search(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)[1])
    checked = subprocess.run([promtool, "check", "rules", rules], capture_output=True, text=True)
    assert "SUCCESS: 3 rules found" in checked.stdout
    read(make_gauge())
    subprocess.run([promtool, "check", "metrics"], input=client.get("/metrics").content, check=True)


@pytest.mark.filterwarnings("ignore:.*default mailer")
def test_the_manuals_receiver_hears_an_alert(stack, mailoutbox):
    add_sample({"stale": 1, "stale:error": 1})
    names = example("@receiver")
    try:
        health.check()
    finally:
        alert_raised.disconnect(names["call_the_owner"])
    assert [OWNER in mail.body for mail in mailoutbox] == [True]


def test_tracing_makes_a_span_for_each_read(stack, settings):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    gauge, usual = make_gauge(), settings.CACHECONTRACT
    settings.CACHECONTRACT = usual | example("TRACING")["CACHECONTRACT"]
    with provider.get_tracer("tests").start_as_current_span("request") as request:
        read(gauge, 2)
    settings.CACHECONTRACT = usual
    read(gauge)

    miss, hit, _ = exporter.get_finished_spans()
    assert not events.listeners
    assert (miss.name, miss.parent.span_id) == (f"cachecontract {LABEL}", request.context.span_id)
    assert request.start_time < miss.start_time < miss.end_time
    assert miss.attributes["cachecontract.reasons"] == ("cold",)
    assert {name.partition(".")[2] for name in hit.attributes} == {
        "contract", "owner", "age", "reasons", "process"
    }  # fmt: skip
    assert gauge.serial not in miss.to_json()
