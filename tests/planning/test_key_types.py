"""Keys that aren't one integer: each database spells them in its own way."""

from datetime import date
from functools import partial
from uuid import UUID

import pytest
from django.db.models import F

from tests.app.models.forum import Mailing, Newsletter
from tests.harness import wait_until
from tests.harness.crowds import configure
from tests.planning.forum import from_cache, plain

letters, mailings = Newsletter.objects, Mailing.objects
ID, DAY = UUID(int=0xABC), date(2030, 1, 2)
READS = {
    "a UUID": letters.filter(pk=ID),
    "a UUID as text": letters.filter(pk=str(ID).upper()),
    "a date": letters.filter(day=DAY),
    "a date as text": letters.filter(day__in=["2030-1-2"]),
    "a pair": mailings.filter(pk=(1, 2)),
    "some pairs": mailings.filter(pk__in=[(1, 2), (5, 6)]),
    "a join by a UUID": mailings.filter(pk=(1, 2)).values("letter", "letter__subject"),
    "a join by a date": mailings.filter(pk=(1, 2)).values("resent", "resent__subject"),
    "a join that is probed": mailings.filter(letter=ID).values("resent__subject"),
    "a chain of probes": letters.filter(day=DAY).values("mailings__resent__subject"),
}


@pytest.mark.stacks("sqlite-embedded", "postgres-redis", "mariadb-redis")
def test_a_write_reaches_the_queries_of_its_own_key_and_no_others(stack):
    terms = {"owner": "forum", "max_stale": 60}
    configure(stack, QUERIES={"app.Newsletter": terms, "app.Mailing": terms})
    wait_until(lambda: from_cache(mailings.filter(letter__subject="").exists)[1])
    ours = letters.create(pk=ID, day=DAY)
    other = letters.create(pk=UUID(int=1), day=date(2030, 2, 1))
    mailings.create(batch=1, number=2, letter=ours, resent=ours)
    mailings.create(batch=2, number=1, letter=other, resent=other)
    reads = {name: partial(lambda rows: plain(list(rows.all())), r) for name, r in READS.items()}
    before = {name: from_cache(read)[0] for name, read in reads.items()}

    letters.filter(pk=other.pk).update(subject="new")
    mailings.filter(pk=(2, 1)).update(opened=F("opened") + 1)
    assert [name for name, read in reads.items() if not from_cache(read)[1]] == []

    letters.filter(pk=ID).update(subject="new")
    mailings.filter(pk=(1, 2)).update(opened=F("opened") + 1)
    for name, read in reads.items():
        assert from_cache(read)[0] == read() != before[name], name
