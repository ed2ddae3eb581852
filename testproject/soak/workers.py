"""What the readers and writers do until they are killed."""

import os
import random
import signal
import time
import traceback
from contextlib import nullcontext
from functools import partial

from django.db import transaction
from django.db.models import F

from django_cachecontract import scope, tallies, tenant
from django_cachecontract.capture import delivery
from django_cachecontract.queries import cached_queries

from .records import LAYOUT, NUMBERS, TENANTS, UNCOMMITTED
from .site.models import Counter

#: Asks a writer to die between its next commit and that commit's delivery.
CRASH = signal.SIGUSR1


def work(role, directory, seed):
    """Repeat a role's unit of work. Whatever it raises counts as a failed read or write."""
    supervisor, chance = os.getppid(), random.Random(seed)
    with (directory / f"{seed}.reads").open("wb", buffering=0) as records:
        while os.getppid() == supervisor:
            try:
                role(chance, records)
            except Exception:
                (directory / f"{seed}-{time.time_ns()}.failure").write_text(traceback.format_exc())
                time.sleep(0.1)


def reader(chance, records):
    is_long = chance.random() < 0.0002  # A scope that outlives its proof.
    with scope(), transaction.atomic() if chance.random() < 0.05 else nullcontext():
        for _ in range(300 if is_long else chance.randint(1, 20)):
            _read(chance, records, chance.choice(TENANTS), chance.choice(NUMBERS))
            if is_long:
                time.sleep(0.005)
    time.sleep(0.001)


def writer(chance, records):
    owner, number, kind = chance.choice(TENANTS), chance.choice(NUMBERS), chance.random()
    rows = Counter.objects.filter(tenant=owner, number=number)
    with scope():
        _read(chance, records, owner, number)
        if kind < 0.1:
            with transaction.atomic():
                rows.update(version=UNCOMMITTED)
                with tenant(owner):
                    assert Counter.cached.by_number.get(number).version == UNCOMMITTED
                transaction.set_rollback(True)
        elif kind < 0.5:
            with transaction.atomic():
                row = rows.select_for_update().get()
                row.version += 1
                row.save()
            _read(chance, records, owner, number, written=row.version)
        else:
            before = rows.get().version
            rows.update(version=F("version") + 1)
            _read(chance, records, owner, number, written=before + 1)
    time.sleep(chance.uniform(0, 0.06))


def _read(chance, records, owner, number, written=0):
    if chance.random() < 0.35:
        label, read = f"{Counter._meta.label}.queries", partial(_query, chance, owner, number)
    else:
        cached = Counter.cached.by_number if chance.random() < 0.7 else Counter.cached.numbered
        label, read = cached.contract.label, partial(cached.get, number)
    counts = tallies.of(label)
    with tenant(owner):
        before, began = counts.miss + counts.bypass, time.time()
        found = read()
    [row] = found if isinstance(found, list) else [found]
    answer = (
        row.tenant_id,
        row.number,
        row.version,
        written,
        counts.miss + counts.bypass == before,
    )
    records.write(LAYOUT.pack(began, owner, number, *answer))


@cached_queries()
def _query(chance, owner, number):
    if chance.random() < 0.5:
        return Counter.objects.get(tenant=owner, number=number)
    return list(Counter.objects.filter(tenant=owner, number=number).select_related("tenant"))


def crash_at_next_delivery(*signal_and_frame):
    delivery.deliver = lambda *args: os.kill(os.getpid(), signal.SIGKILL)
