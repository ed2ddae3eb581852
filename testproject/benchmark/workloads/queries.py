"""Ordinary ORM code, the same for every system."""

from contextlib import contextmanager
from itertools import accumulate, cycle
from unittest import mock

from django.conf import settings
from django.db.backends.utils import CursorWrapper
from django.db.models.functions import Now
from django.utils import timezone

from ..store import data, forum, forum_data
from ..store.forum import Member, Post, Thread
from ..store.forum_data import BOARDS, MEMBERS, SITES, THREADS, ids, rows
from ..store.models import Note
from .bench import client, matching, request, warm
from .checks import require, until_cached


def sites(bench, count):
    return SITES[: 2 if bench.quick else count]


def warm_requests(bench, read, keys_by_site, count, check):
    bench.shops = list(keys_by_site)
    return bench.warm_requests(read, keys_by_site, count, check)


def equal_to(expected):
    def check(answers, keys):
        wanted = [expected[key] for key in keys]
        require(answers == wanted, f"Expected {wanted}, got {answers}.")

    return check


def gets(bench):
    members = {site: ids(site, MEMBERS) for site in sites(bench, 10)}
    check = matching(data.stored(Member))
    yield from warm_requests(bench, lambda _, pk: Member.objects.get(pk=pk), members, 20, check)


def foreign_keys(bench):
    threads, members = data.stored(Thread), data.stored(Member)
    check = matching({pk: members[thread.author_id] for pk, thread in threads.items()})

    def author(site, pk):
        threads[pk]._state.fields_cache.clear()
        return threads[pk].author

    keys = {site: ids(site, THREADS) for site in sites(bench, 10)}
    yield from warm_requests(bench, author, keys, 20, check)


def open_threads(board, least):
    return Thread.objects.filter(board_id=board, is_open=True, replies__gte=least)


def filtered(bench, read, sql, shape):
    """Requests of five queries, each with its own board or limit."""
    keys = {
        site: [(board, least) for board in ids(site, BOARDS) for least in range(4)]
        for site in sites(bench, 10)
    }
    where = "FROM store_thread WHERE board_id = %s AND is_open AND replies >= %s"
    expected = {key: shape(rows(sql.format(where), *key)) for own in keys.values() for key in own}
    return warm_requests(
        bench, lambda _, key: read(open_threads(*key)), keys, 5, equal_to(expected)
    )


def lists(bench):
    yield from filtered(
        bench,
        lambda threads: [(each.title,) for each in threads.order_by("-bumped", "-pk")[:20]],
        "SELECT title {} ORDER BY bumped DESC, id DESC LIMIT 20",
        list,
    )


def counts(bench):
    yield from filtered(bench, lambda t: t.count(), "SELECT count(*) {}", lambda found: found[0][0])


def pages_of(site):
    """Each page's name and arguments, in order of popularity."""
    slug = f"site-{site}"
    boards = [("board_page", slug, pk, number) for number in (1, 2) for pk in ids(site, BOARDS)]
    return boards + [("thread_page", slug, pk, 1) for pk in ids(site, THREADS)]


def show(site, page):
    return getattr(forum, page[0])(*page[1:])


def stored_page(page):
    return getattr(forum_data, page[0])(*page[1:])


def forum_pages(bench):
    pages = {site: pages_of(site)[:8] for site in sites(bench, 10)}
    check = equal_to({page: stored_page(page) for own in pages.values() for page in own})
    yield from warm_requests(bench, show, pages, 1, check)


def zipf(bench, items):
    weights = list(accumulate(1 / rank for rank in range(1, len(items) + 1)))
    return bench.random.choices(items, cum_weights=weights)[0]


@contextmanager
def counting_selects():
    """Count the SELECTs on the forum's tables, those that a system makes for itself included."""
    execute, seen = CursorWrapper._execute, []

    def counted(cursor, sql, *args):
        if sql.startswith("SELECT") and 'FROM "store_' in sql:
            seen.append(sql)
        return execute(cursor, sql, *args)

    with mock.patch.object(CursorWrapper, "_execute", counted):
        yield seen


def forum_with_writes(bench):
    """All warm at first. The writes are replies and members' visits, in turn."""
    pages = {site: pages_of(site)[: 6 if bench.quick else None] for site in sites(bench, 20)}
    wait_for_watches()
    warm(show, pages)
    requests, replying = 40 if bench.quick else 300, cycle([True, False])
    while True:
        with counting_selects() as selects:
            for number in range(requests):
                site = zipf(bench, list(pages))
                if number % 20 == 10:
                    write(bench, site, next(replying))
                    continue
                page = zipf(bench, pages[site])
                with bench.clock:
                    answers = request(show, site, [page])
                equal_to({page: stored_page(page)})(answers, [page])
            with bench.clock:
                client.background_work()
        yield bench.clock.lap(requests), 100 * len(selects) / requests


def write(bench, site, is_reply):
    member, thread = bench.random.choice(ids(site, MEMBERS)), zipf(bench, ids(site, THREADS))
    with bench.clock:
        forum.reply(thread, member) if is_reply else forum.visit(member)


def uncacheable(bench):
    board, note = ids(SITES[0], 1)[0], Note.objects.create(text="")
    size = THREADS // BOARDS
    reads = [
        (lambda: Thread.objects.filter(board_id=board, bumped__lte=Now()).count(), size),
        (lambda: Thread.objects.filter(board_id=board, bumped__lte=timezone.now()).count(), size),
        (lambda: Note.objects.get(pk=note.pk), note),
    ]
    wait_for_watches()
    for _ in range(150):  # It takes a hundred to see that a shape never repeats.
        with client.scope():
            reads[1][0]()
    while True:
        laps = []
        for read, expected in reads:
            with client.scope():
                while bench.running():
                    with bench.clock:
                        answer = read()
                    require(answer == expected, f"Expected {expected}, got {answer}.")
            laps.append(bench.clock.lap())
        yield tuple(laps)


def wait_for_watches():
    if settings.SYSTEM.caches_rows:
        until_cached(lambda: request(lambda *_: Post.objects.exists(), None, [None]))


def matched_writes(bench):
    site = SITES[-1]
    member = data.stored(Member)[ids(site, 1)[0]]
    visit = {"site_id": site, "name": "Guest", "signature": ""}
    writes = [
        member.save,
        lambda: member.save(update_fields=["visits"]),
        lambda: Member.objects.create(**visit),
    ]
    wait_for_watches()
    while True:
        laps = []
        for run in writes:
            while bench.running():
                member.visits += 1
                with bench.clock:
                    run()
            laps.append(bench.clock.lap())
        member.save()
        [seen] = request(lambda _, pk: Member.objects.get(pk=pk), site, [member.pk])
        require(seen.visits == member.visits, "A read missed a write.")
        yield tuple(laps)
