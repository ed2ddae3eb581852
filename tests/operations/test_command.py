"""The command line, the deployment checks and the manual's examples."""

import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from inspect import signature
from unittest import mock

import pytest
from celery import current_app
from django.conf import settings
from django.core.checks import run_checks
from django.core.management import CommandError
from django.test import override_settings

from django_cachecontract import CachedRow, tasks
from django_cachecontract.contracts import registry
from django_cachecontract.contracts.model_contract import ModelContract
from django_cachecontract.management.verbs import VERBS
from django_cachecontract.monitoring import statistics
from django_cachecontract.operations.cards import card
from django_cachecontract.operations.checks import check_refresh_ahead
from tests.app.models.operations import Essay
from tests.harness import ROOT
from tests.harness.factories import ProductFactory, ShopFactory
from tests.harness.inheritance import child_environment
from tests.operations.helpers import command, read, warm

ROW = "app.Essay.by_id"
on_sqlite = pytest.mark.stacks("sqlite-redis")


def manage(*arguments):
    line = [sys.executable, ROOT / "manage.py", "cachecontract", *arguments]
    environment = os.environ | child_environment()
    return subprocess.run(line, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("staus", "Did you mean 'status'"),
        *[
            (f"{verb} app.Essay.byid", f"Did you mean '{ROW}'")
            for verb in ("disable", "enable", "shadow", "purge", "audit", "cards")
        ],
        ("erase app.Esay 1", "Did you mean 'app.Essay'"),
        ("erase app.Essay", "a model and a primary key"),
        ("erase app.Essay one", "'one' can't be the id of app.Essay"),
        ("erase app.Essay 1 2", "has 1 value"),
        ("erase", "Name either a tenant"),
        ("purge", "or else give --all"),
        (f"purge {ROW} --all", "or else give --all"),
        ("purge --tenant acme", "primary key of its shop.Shop. 'acme' can't"),
        ("purge --tenant ''", "'' can't be one"),
        ("purge --tenant 1 --key 1", "name its contract"),
        (f"purge {ROW} --key 1", "name its tenant"),
        (f"purge {ROW} --tenant 1 --key 1 2", r"is keyed by \(id\)"),
        ("purge shop.Shop.by_slug --tenant 1", "is SHARED"),
        ("disable ''", "There is no contract"),
        (f"canary {ROW} --percent 0.5", "whole number from 0 to 100"),
        (f"canary {ROW} --percent 101", "whole number from 0 to 100"),
        ("audit app.Essay.translated", "can't be audited"),
        ("audit --sample 0", "positive whole number"),
        ("audit --wait soon", "number of seconds"),
        ("warm", "isn't django-redis"),
    ],
)
def test_a_mistake_is_named(db, line, message):
    with pytest.raises(CommandError, match=message):
        command(*shlex.split(line))


@on_sqlite
def test_exit_codes_and_output_in_a_shell(stack):
    essay = Essay.objects.create(shop=ShopFactory())
    warm(ROW, essay.shop_id, essay.pk)
    statistics.flush(10)
    healthy = manage("status", "--json", "--settings", "tests.settings")
    report = json.loads(healthy.stdout)
    assert (healthy.returncode, report["healthy"]) == (0, True)
    assert [each["hits"] for each in report["contracts"] if each["label"] == ROW] == [1]

    stack.raw_connection().execute("UPDATE app_essay SET pages = 2")
    audited = manage("audit", "--wait", "0")
    assert audited.returncode == 1
    assert re.match(f"{ROW}: 1 checked, 1 wrong in pages.*outside_writers", audited.stdout)
    unhealthy = manage("status")
    assert unhealthy.returncode == 1
    assert "Owner: logistics" in unhealthy.stdout

    unknown = manage("purgee")
    assert unknown.returncode == 2
    assert unknown.stderr.endswith("Did you mean 'purge'?\n")


@pytest.mark.stacks("sqlite-embedded")
def test_a_database_without_the_tables_is_named_as_the_cause(stack, tmp_path):
    stack.connect("default", NAME=str(tmp_path / "empty.sqlite3"))
    for verb in ("disable", "drain", "reset"):
        with pytest.raises(CommandError, match=r"manage\.py migrate"):
            command(verb)
    assert "not measured yet" in command("cards", ROW)


@pytest.mark.stacks("sqlite-embedded")
def test_cards_state_the_terms_and_what_was_measured(stack):
    essay = Essay.objects.create(shop=ShopFactory())
    for _ in range(6):
        read("app.Essay.signed", essay.shop_id, essay.pk)
    essay.save()
    cards = {each["label"]: each for each in json.loads(command("cards", "--format", "JSON"))}
    signed = cards["app.Essay.signed"]
    assert signed["reads_per_write"] == 3
    assert signed["invalidated_by"] == ["writes to app_author", "writes to app_essay"]
    assert (signed["max_stale"], signed["outside_bound"]) == (30, 300)
    assert cards["app.Parcel.by_id"]["outside_bound"] == 1
    assert cards["shop.Shop.directory"]["outside_bound"] == 360
    assert cards["shop.Order.by_reference"]["approval"] == "sensitive, approved by privacy team"
    assert (
        cards["app.Item.safe"]["source"] == "a list of app.Item, where NegatedExpression(a query)"
    )
    assert cards["app.Essay.translated"]["scope"] == "per tenant (shop), per locale"


def test_a_cards_text_stays_text_in_markdown(db):
    hostile = replace(card(ROW), owner="a | b\n<i>*c*")
    assert r"| Owner | a \| b \<i\>\*c\* |" in hostile.as_markdown().splitlines()


def test_refresh_ahead_on_a_contract_that_varies_gets_a_warning():
    terms = {"tenant": "shop", "owner": "x", "max_stale": 1, "refresh_ahead": True}
    varying = ModelContract(Essay, CachedRow(name="x", key="pk", vary="user", **terms))
    assert check_refresh_ahead() == []
    with mock.patch.dict(registry.contracts(), {varying.label: varying}):
        assert [each.id for each in check_refresh_ahead()] == ["cachecontract.W034"]


def deployment_warnings():
    found = run_checks(tags=["caches"], include_deployment_checks=True)
    return [each.msg for each in found if re.match(r"cachecontract\.W03", each.id)]


@on_sqlite
def test_deployment_checks_name_an_unsuitable_eviction_policy(stack):
    client = stack.redis.client()
    assert "no maxmemory" in "".join(deployment_warnings())
    client.config_set("maxmemory", "100mb")
    assert "noeviction" in "".join(deployment_warnings())
    client.config_set("maxmemory-policy", "allkeys-lru")
    assert ["max_loss" in each for each in deployment_warnings()] == [True]  # The app has one.
    with override_settings(CELERY_BROKER_URL=stack.redis.url), mock.patch.dict(os.environ):
        os.environ.pop("CELERY_BROKER_URL", None)
        assert "may evict tasks" in "".join(deployment_warnings())
        client.config_set("maxmemory-policy", "volatile-lru")
        assert deployment_warnings() == []
    stack.redis.kill()
    assert "can't be read" in "".join(deployment_warnings())


@pytest.mark.stacks("sqlite-redis", "sqlite-embedded")
def test_deployment_checks_name_each_missing_beat_entry(stack):
    def missing():
        return re.findall(r"tasks\.(\w+)", " ".join(deployment_warnings()))

    assert missing() == []
    with mock.patch.dict(current_app.conf.beat_schedule, clear=True):
        # The test project has a counter, which the drain folds even without Redis.
        assert missing() == ["drain_outbox", *["refresh_ahead"] * bool(stack.redis)]
        edge = {"BACKEND": "django_cachecontract.http.backends.Backend"}
        with override_settings(CACHECONTRACT={"EDGE": edge}):
            assert "purge_edge" in missing()


def examples(page, language):
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.mark.stacks("postgres-redis")
def test_every_command_in_the_manual_runs(stack):
    stack.callback(command, "triggers", "install")
    ProductFactory(pk=42, shop=ShopFactory(pk=7))
    blocks = examples("commands.md", "sh") + examples("outside-writers.md", "sh")
    lines = [shlex.split(line, comments=True) for line in "".join(blocks).splitlines()]
    ours = [line[3:] for line in lines if line[2] == "cachecontract"]
    assert {verb for verb, *_ in ours} == set(VERBS)
    for arguments in ours:
        assert command(*arguments, *(["--wait", 0] if arguments[0] == "audit" else []))


def test_the_manuals_card_and_schedule_are_the_real_ones(db):
    [shown] = examples("commands.md", "markdown")
    assert command("cards", "shop.Product.in_category") == shown
    schedule, sending = examples("celery.md", "python")
    exec(schedule, given := {})
    assert given["CELERY_BEAT_SCHEDULE"] == settings.CELERY_BEAT_SCHEDULE
    assert {e["task"] for e in settings.CELERY_BEAT_SCHEDULE.values()} < current_app.tasks.keys()
    with mock.patch.object(tasks.warm, "delay") as delay:
        exec(sending, {})
    assert signature(tasks.warm.run).bind(*delay.call_args.args, **delay.call_args.kwargs)


def test_the_manuals_outside_writer_is_a_valid_contract():
    [example] = examples("outside-writers.md", "python")
    with mock.patch("django_cachecontract.register") as register:
        exec(example, {})
    assert ModelContract(*register.call_args.args).outside_writers
