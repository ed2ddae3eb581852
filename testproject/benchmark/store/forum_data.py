"""The forum's first rows, and what its pages should show, by raw SQL that no system caches."""

from django.db import connection

from .forum import POSTS_PER_PAGE, THREADS_PER_PAGE

SITES = range(1, 21)
#: A row's id is its site's times this, plus its number within the site.
SPAN = 100
MEMBERS, BOARDS, THREADS = 40, 2, 40

_EACH = "FROM generate_series(1, 20) s, generate_series(0, {} - 1) n".format
_ROWS = f"""
INSERT INTO store_site SELECT s, 'site-' || s, 'Site ' || s FROM generate_series(1, 20) s;
INSERT INTO store_member (id, site_id, name, signature, joined, visits)
SELECT s * {SPAN} + n, s, 'Member ' || s || '.' || n, md5(n::text), now(), 0 {_EACH(MEMBERS)};
INSERT INTO store_board (id, site_id, name) SELECT s * {SPAN} + n, s, 'Board ' || n {_EACH(BOARDS)};
INSERT INTO store_tag (id, site_id, name) SELECT s * {SPAN} + n, s, 'Tag ' || n {_EACH(8)};
INSERT INTO store_thread (id, board_id, author_id, title, replies, is_open, bumped)
SELECT s * {SPAN} + n, s * {SPAN} + mod(n, {BOARDS}), s * {SPAN} + mod(n * 7, {MEMBERS}),
       'Thread ' || s || '.' || n, 5, true, now() - n * interval '1 hour' {_EACH(THREADS)};
INSERT INTO store_thread_tags (thread_id, tag_id)
SELECT s * {SPAN} + n, s * {SPAN} + mod(n + k, 8) {_EACH(THREADS)}, generate_series(0, 1) k;
INSERT INTO store_post (thread_id, author_id, text, created)
SELECT s * {SPAN} + n, s * {SPAN} + mod(n + k * 3, {MEMBERS}), repeat(md5(k::text), 4), now()
{_EACH(THREADS)}, generate_series(0, 5) k
"""
_BOARD = """
SELECT s.name, b.name, count(*) OVER (), t.title, t.replies, m.name, ARRAY(
    SELECT g.name FROM store_thread_tags x JOIN store_tag g ON g.id = x.tag_id
    WHERE x.thread_id = t.id ORDER BY 1)
FROM store_thread t JOIN store_board b ON b.id = t.board_id JOIN store_site s ON s.id = b.site_id
JOIN store_member m ON m.id = t.author_id
WHERE b.id = %s ORDER BY t.bumped DESC, t.id DESC LIMIT %s OFFSET %s
"""
_THREAD = """
SELECT s.name, b.name, count(*) OVER (), p.text, m.name
FROM store_post p JOIN store_thread t ON t.id = p.thread_id JOIN store_board b ON b.id = t.board_id
JOIN store_site s ON s.id = b.site_id JOIN store_member m ON m.id = p.author_id
WHERE t.id = %s ORDER BY p.id DESC LIMIT %s OFFSET %s
"""


def create():
    with connection.cursor() as cursor:
        for statement in _ROWS.split(";"):
            cursor.execute(statement)
        cursor.execute("SELECT setval('store_member_id_seq', 1000000)")


def ids(site, count):
    return range(site * SPAN, site * SPAN + count)


def rows(sql, *params):
    with connection.cursor() as cursor:
        cursor.execute(sql, params)
        return cursor.fetchall()


def _page(sql, pk, size, number):
    found = rows(sql, pk, size, size * (number - 1))
    return *found[0][:3], [row[3:] for row in found]


def board_page(slug, pk, number):
    return _page(_BOARD, pk, THREADS_PER_PAGE, number)


def thread_page(slug, pk, number):
    return _page(_THREAD, pk, POSTS_PER_PAGE, number)
