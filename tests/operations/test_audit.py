import logging
import pickle
from unittest import mock

import pytest
from django.core.management import CommandError
from django.db import connection

from django_cachecontract.monitoring import storage
from django_cachecontract.operations import audit
from django_cachecontract.operations.differences import VALUE, differences
from tests.app.models.operations import Author, Essay
from tests.harness import ProcessDied, die, wait_until
from tests.harness.factories import ShopFactory
from tests.operations.helpers import between_requests, command, read, warm

with_redis = pytest.mark.stacks("sqlite-redis", "postgres-redis", "mariadb-redis")


@pytest.fixture
def essay(stack):
    return Essay.objects.create(shop=ShopFactory(), author=Author.objects.create(name="old"))


def outside(stack, sql):
    stack.raw_connection().cursor().execute(sql)


def audit_now(*arguments):
    return command("audit", "--wait", 0, *arguments)


def found():
    return {
        label.removeprefix("app.Essay."): (result.checked, result.wrong, *result.fields)
        for label, result in storage.latest_audits().items()
        if result.checked
    }


@with_redis
def test_a_fresh_process_finds_and_repairs_every_kind_of_entry(stack, essay, caplog):
    reads = [
        ("app.Essay.by_id", essay.shop_id, essay.pk),
        ("app.Essay.signed", essay.shop_id, essay.pk),
        ("app.Essay.prompt", essay.shop_id, essay.pk + 1),
        ("app.Essay.on_topic", essay.shop_id, "topic"),
        ("app.Essay.on_topic", essay.shop_id, "no such topic"),
        ("app.Essay.length", essay.shop_id, "topic"),
        ("app.Essay.first", essay.shop_id, "topic"),
    ]
    reader = stack.process()
    before = [reader.call(warm, *each) for each in reads]
    assert "app.Essay.on_topic: 2 checked, 0 wrong" in audit_now()

    outside(stack, "UPDATE app_essay SET text = 'private'")
    outside(stack, "UPDATE app_author SET name = 'private'")
    outside(
        stack,
        "INSERT INTO app_essay (id, shop_id, topic, text, pages) "
        f"VALUES ({essay.pk + 1}, {essay.shop_id}, 'topic', '', 1)",
    )
    assert [reader.call(read, *each)[0] for each in reads] == before
    with pytest.raises(CommandError, match="differed from the database: 6"):
        audit_now()

    assert found() == {
        "by_id": (1, 1, "text"),
        "signed": (1, 1, "Author.name", "text"),
        "prompt": (1, 1, "(rows)"),
        "on_topic": (2, 1, "(rows)"),
        "length": (1, 1, "(value)"),
        "first": (1, 1, "(value)"),
    }
    after = [reader.call(read, *each)[0] for each in reads]
    assert [old == new for old, new in zip(before, after, strict=True)].count(True) == 1
    assert after[0]["text"] == "private"
    assert "declare outside_writers" in caplog.text
    assert "private" not in caplog.text
    assert "app.Essay.by_id: 1 checked, 0 wrong" in audit_now("app.essay.by_id")


def serve_until_right(*arguments):
    def request():
        value = read(*arguments)[0]
        between_requests()
        return value["text"] == "new"

    wait_until(request)


@pytest.mark.stacks("sqlite-embedded", "postgres-embedded", "postgres-redis")
def test_processes_audit_their_own_memory_when_asked(stack, essay):
    reader, arguments = stack.process(), ("app.Essay.by_id", essay.shop_id, essay.pk)
    command("drain")  # Nothing is reported while a waiting change could explain it.
    reader.call(warm, *arguments)
    reader.call(between_requests)
    if stack.redis:
        client = stack.redis.client()
        client.delete(*client.keys("*app.Essay.by_id*"))
    outside(stack, "UPDATE app_essay SET text = 'new'")
    assert reader.call(read, *arguments)[0]["text"] == "text"

    reader.start(serve_until_right, *arguments)
    with mock.patch("django_cachecontract.clock.sleep", lambda seconds: reader.result()):
        with pytest.raises(CommandError, match="differed"):
            command("audit")
    assert found() == {"by_id": (1, 1, "text")}

    assert reader.call(queries_between_requests, *arguments) == []
    assert found() == {"by_id": (1, 1, "text")}


def queries_between_requests(*arguments):
    warm(*arguments)
    audit.answer_requests()
    seen = []
    with connection.execute_wrapper(lambda execute, sql, *more: seen.append(sql)):
        audit.answer_requests()
    return seen


def write_and_die_before_delivery():
    with mock.patch("django_cachecontract.capture.delivery.deliver", die):
        Essay.objects.update(text="new")


def test_a_write_that_commits_during_the_audit_is_not_reported(stack, essay):
    warm("app.Essay.by_id", essay.shop_id, essay.pk)
    writer, load = stack.process(), audit._load

    def load_after_an_undelivered_write(*arguments):
        if writer.exitcode is None:
            with pytest.raises(ProcessDied):
                writer.call(write_and_die_before_delivery)
        return load(*arguments)

    with mock.patch.object(audit, "_load", load_after_an_undelivered_write):
        assert audit.run("app.Essay.by_id")["app.Essay.by_id"].wrong == 0
    assert Essay.objects.get().text == "new"


def keep_writing(shop, pk):
    for count in range(10**9):
        Essay.objects.filter(pk=pk).update(pages=count)
        read("app.Essay.by_id", shop, pk)


@pytest.mark.stacks("postgres-redis", "postgres-embedded")
def test_a_busy_writer_is_never_reported(stack, essay):
    writer = stack.process()
    writer.start(keep_writing, essay.shop_id, essay.pk)
    wait_until(lambda: Essay.objects.get().pages > 5)
    for _ in range(30):
        read("app.Essay.by_id", essay.shop_id, essay.pk)
        assert audit.run("app.Essay.by_id")["app.Essay.by_id"].wrong == 0
    assert not writer.done()


@pytest.mark.stacks("postgres-redis")
def test_the_sample_is_bounded_and_other_bytes_are_ignored(stack, essay, caplog):
    for pk in range(30):
        read("app.Essay.by_id", essay.shop_id, essay.pk + pk)
    stack.forget()
    assert "app.Essay.by_id: 7 checked" in audit_now("--sample", 7)

    client = stack.redis.client()
    for key in client.keys("*app.Essay.by_id*"):
        client.set(key, client.get(key)[:-1] + b"?", keepttl=True)
    assert "No live entry" in audit_now()
    stack.redis.kill()
    assert "Redis is out of reach" in audit_now()
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


class Plain:
    def __init__(self, value):
        self.value, self.itself = value, self


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, set()),
        ([float("nan"), {"a": 1, "b": 2}], [float("nan"), {"b": 2, "a": 1}], set()),
        (Plain({"a": 1, "b": 2}), Plain({"b": 2, "a": 1}), set()),
        (Plain(1), Plain(2), {VALUE}),
        ([Author(pk=1, name="a")], [Author(pk=1, name="b")], {VALUE}),
        ([1], [1, 2], {VALUE}),
    ],
)
def test_computed_values_are_compared_by_content(one, other, expected):
    source = mock.Mock(is_transparent=False)
    assert differences(source, pickle.dumps(one), pickle.dumps(other)) == expected
