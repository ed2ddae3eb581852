"""The five promises against a plain model: the list of states that the table has been in."""

import os
import random
from collections import Counter
from contextlib import suppress

import pytest
from django.db import IntegrityError, OperationalError, connection, transaction
from django.db.models import Exists, OuterRef
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from django_cachecontract import scope, tallies, tenant
from django_cachecontract.contracts import registry
from django_cachecontract.freshness.database import open_database
from django_cachecontract.queries import cached_queries
from tests.app.models.faults import TERMS, Ticket
from tests.faults.simulation import Killed, SimulatedProcess, Simulation
from tests.harness import wait_until
from tests.harness.crowds import configure
from tests.harness.factories import ShopFactory

SEED = int(os.environ.get("CACHECONTRACT_SEED", 1))
EXAMPLES = int(os.environ.get("CACHECONTRACT_EXAMPLES", 10))
MAX_STALE = 1
QUERIES = "app.Ticket.queries"
SHOPS, LANES, IDS = (1, 2), (0, 1), (1, 2, 3)
#: A row is (id, shop, lane, text), and no text occurs twice. A question is (shop, column, value).
ID, LANE = 0, 2
QUESTIONS = [(shop, ID, n) for shop in SHOPS for n in IDS]
QUESTIONS += [(shop, LANE, n) for shop in SHOPS for n in LANES]

processes = st.integers(0, 2)
places = st.sampled_from([None, *((shop, lane) for shop in SHOPS for lane in LANES)])
seconds = st.sampled_from([0.3, 0.6, 1.1])
LOSSES = ["flush", "restore", "evict", "garbage"]
#: What happens in the middle of a step, at which of its I/O points.
intrusions = st.none() | st.tuples(
    st.integers(0, 11),
    st.sampled_from(
        ["die", "pause", "write", "lost write", "lost write and pause", "drain", "read", *LOSSES]
    ),
)


def answer(rows, question):
    shop, column, value = question
    return sorted(row for row in rows if row[1] == shop and row[column] == value)


def by_orm():
    return list(Ticket.objects.values_list("pk", "shop", "lane", "text"))


def by_contracts(question):
    shop, column, value = question
    with tenant(shop):
        if column == ID:
            found = Ticket.cached.by_id.get_many([value]).values()
        else:
            found = Ticket.cached.in_lane.get(value)
    return sorted((row.pk, row.shop_id, row.lane, row.text) for row in found)


def by_queries(question):
    shop, column, value = question
    with cached_queries():
        if column == ID:
            found = []
            with suppress(Ticket.DoesNotExist):
                found = [Ticket.objects.get(shop=shop, pk=value)]
        else:  # The subquery is watched by the ids that a second statement finds.
            same_row = Ticket.objects.filter(pk=OuterRef("pk"), lane=value)
            found = list(Ticket.objects.filter(Exists(same_row), shop=shop))
    return sorted((row.pk, row.shop_id, row.lane, row.text) for row in found)


class Worker(SimulatedProcess):
    def __init__(self, simulation):
        super().__init__(simulation)
        self.scope = self.atomic = None
        #: For each question, the oldest state that the open scope may be given: because of
        #: deliveries before it began, and because of its own writes.
        self.floors, self.own_floors = {}, {}
        #: The open transaction's writes: the id, the row before and the row after.
        self.writes = []


class Promises(RuleBasedStateMachine):
    def __init__(self, stack, raw, seen, by_cache):
        super().__init__()
        self.by_cache = by_cache
        self.raw, self.seen, self.vendor = raw, seen, stack.vendor
        self.redis = stack.redis and stack.redis.client()
        self.snapshot, self.losses = {}, 0
        if self.redis:
            self.redis.flushall()
        for table in ("app_ticket", "cachecontract_outbox"):
            raw.execute(f"DELETE FROM {table}")
        raw.execute("UPDATE cachecontract_log SET pruned_through = last_batch")
        raw.execute(
            "INSERT INTO app_ticket (id, shop_id, lane, code, text) VALUES (1, 1, 0, '', '')"
        )
        contracts = [Ticket.cached.by_id.contract, Ticket.cached.in_lane.contract]
        if by_cache is by_queries:
            contracts = [registry.find(QUERIES)]
        self.simulation = Simulation(contracts)
        self.workers = [Worker(self.simulation) for _ in range(4)]  # The last one only intrudes.
        self.texts = map(str, range(10**6))
        #: Each state of the table, and when it was first seen.
        self.states, self.times = [], []
        #: For each question, the oldest state that a new scope may be given.
        self.floors = {}
        self.observe()

    def teardown(self):
        for worker in self.workers:
            worker.bury()
        self.simulation.close()

    # The model

    def observe(self):
        rows = set(self.raw.execute("SELECT id, shop_id, lane, text FROM app_ticket"))
        if [rows] != self.states[-1:]:
            self.states.append(rows)
            self.times.append(self.simulation.now())

    def check_read(self, worker, question):
        began = self.simulation.now()
        floors = worker.floors if worker.scope else self.floors
        fresh, losses = floors.get(question, 0), self.losses
        own = [row for _, *rows in worker.writes for row in rows if row]
        before = self.quietly(by_orm) if answer(own, question) else None
        found = self.by_cache(question)  # Harmless: whatever has failed, this doesn't.
        assert all(row[1] == question[0] for row in found), "Isolation"
        # Looking first would hide what happens when ours is a transaction's first statement.
        if worker.atomic and found == answer(self.quietly(by_orm), question):
            return
        if before is not None:
            assert found == answer(before, question), "Own writes, inside the transaction"
            return
        self.observe()
        matches = [i for i, rows in enumerate(self.states) if answer(rows, question) == found]
        assert matches, "Own writes: this was never committed"
        assert matches[-1] >= worker.own_floors.get(question, 0), "Own writes"
        assert matches[-1] >= fresh or losses != self.losses, "Fresh"
        if replaced := self.times[matches[-1] + 1 :]:
            self.seen["replaced values"] += 1
            assert began - replaced[0] <= MAX_STALE, "Bounded"

    def write_row(self, worker, pk, place):
        def find():
            return next((row for row in self.quietly(by_orm) if row[ID] == pk), None)

        before, after = find(), place and (pk, *place, next(self.texts))
        if not after:
            Ticket.objects.filter(pk=pk).delete()
        elif before:
            Ticket.objects.filter(pk=pk).update(shop=after[1], lane=after[2], text=after[3])
        else:
            Ticket.objects.create(pk=pk, shop_id=after[1], lane=after[2], text=after[3])
        worker.writes.append((pk, before, after))

    def committing(self, worker, commit):
        """Run something that commits the worker's writes, and note who must now see them."""
        start, deliveries, losses = len(self.states) - 1, worker.deliveries, self.losses
        commit()
        self.observe()
        final = {pk: after for pk, _, after in worker.writes}
        touched = [row for _, *rows in worker.writes for row in rows if row]
        index = next(
            i
            for i in range(start, len(self.states))
            if {row for row in self.states[i] if row[ID] in final} == set(final.values()) - {None}
        )
        worker.writes = []
        floors = {
            q: index
            for q in QUESTIONS
            if index > start
            and answer(touched, q)
            and answer(self.states[index - 1], q) != answer(self.states[index], q)
        }
        delivered = not self.redis or (worker.deliveries > deliveries and losses == self.losses)
        for known in [worker.own_floors, self.floors] if delivered else [worker.own_floors]:
            known.update({q: max(index, known.get(q, 0)) for q in floors})

    # Running a step

    def quietly(self, function):
        at_io, self.simulation.at_io = self.simulation.at_io, lambda: None
        try:
            return function()
        finally:
            self.simulation.at_io = at_io

    def step(self, index, action, intrusion=None, spare=IDS[0]):
        worker, countdown = self.workers[index], [intrusion[0] if intrusion else -1]

        def at_io():
            self.observe()
            countdown[0] -= 1
            if countdown[0] == -1:
                self.intrude(worker, intrusion[1], spare)

        outer, self.simulation.at_io = self.simulation.at_io, at_io
        try:
            with suppress(Killed):
                self.simulation.run(worker, self.as_worker, worker, action)
        finally:
            self.simulation.at_io = outer
        if worker.is_dead:
            worker.bury()
            self.workers[index] = Worker(self.simulation)
        self.observe()

    def as_worker(self, worker, action):
        if connection.connection is None:
            self.quietly(connection.ensure_connection)
        try:
            action(worker)
        except (OperationalError, IntegrityError) as error:
            # In one thread, nobody can wait for a lock, and an old snapshot hides a taken id. The
            # ORM alone would fail in the same way.
            if not getattr(action, "writes", False) or not any(
                word in str(error) for word in ("lock", "serialize", "app_ticket_pkey")
            ):
                raise
            worker.writes = []
            if worker.atomic:
                self.finish(worker, commit=False)

    def intrude(self, worker, what, spare):
        if what == "die":
            worker.is_dead = True
        elif what in LOSSES:
            self.redis_loses(what, len(self.states))
        elif what == "drain":
            self.drain(3, None)
        elif what == "read":
            self.read(3, QUESTIONS, None)
        elif "write" in what:
            self.workers[3].loses = "requests" if "lost" in what else None
            self.write(3, spare, (1, len(self.states) % 2), None)
        if "pause" in what:
            self.simulation.sleep(1.1)

    def finish(self, worker, *, commit):
        atomic, worker.atomic = worker.atomic, None
        if commit:
            self.committing(worker, lambda: atomic.__exit__(None, None, None))
        else:
            transaction.set_rollback(True)
            atomic.__exit__(None, None, None)
            worker.writes = []

    # Rules

    @initialize()
    def warm_up(self):
        self.everybody_reads()
        self.redis_saves()

    @rule(index=processes, questions=st.permutations(QUESTIONS), intrusion=intrusions)
    def read(self, index, questions, intrusion):
        def action(worker):
            for question in questions:
                self.check_read(worker, question)

        spare = questions[0][2] if questions[0][1] == ID else IDS[0]
        self.step(index, action, intrusion, spare)

    @rule()
    def everybody_reads(self):
        for index in range(3):
            self.read(index, QUESTIONS, None)

    @rule(index=processes, pk=st.sampled_from(IDS), place=places, intrusion=intrusions)
    def write(self, index, pk, place, intrusion):
        def action(worker):
            if worker.atomic:
                self.write_row(worker, pk, place)
            else:
                self.committing(worker, lambda: self.write_row(worker, pk, place))

        action.writes = True
        self.step(index, action, intrusion, spare=pk % len(IDS) + 1)

    @rule(pk=st.sampled_from(IDS), place=places, wait=seconds)
    def write_with_no_delivery_and_wait(self, pk, place, wait):
        self.workers[3].loses = "requests"
        self.write(3, pk, place, None)
        self.wait(wait)
        self.everybody_reads()

    @rule(index=processes, pk=st.sampled_from(IDS), place=places, wait=seconds)
    def write_while_cut_off_and_read_when_back(self, index, pk, place, wait):
        if not self.workers[index].scope:
            self.begin_or_end_a_scope(index)
        self.read(index, QUESTIONS, None)
        self.network_changes(index, "requests")
        self.write(index, pk, place, None)
        self.network_changes(index, None)
        self.wait(wait)
        self.read(index, QUESTIONS, None)

    @rule(index=processes, pk=st.sampled_from(IDS), place=places)
    def a_scope_begins_inside_an_old_snapshot(self, index, pk, place):
        if not self.workers[index].atomic:
            self.begin_or_end_a_transaction(index, "REPEATABLE READ", True, None)
        self.step(index, lambda worker: by_orm())
        self.write(3, pk, place, None)
        self.begin_or_end_a_scope(index)
        self.read(index, QUESTIONS, None)
        self.begin_or_end_a_transaction(index, "REPEATABLE READ", True, None)
        self.everybody_reads()

    @rule(index=processes, pk=st.sampled_from(IDS), place=places)
    def write_and_undo_to_a_savepoint(self, index, pk, place):
        def action(worker):
            kept = list(worker.writes)
            with transaction.atomic():
                self.write_row(worker, pk, place)
                for question in QUESTIONS:
                    worker.atomic, outer = worker.atomic or True, worker.atomic
                    self.check_read(worker, question)
                    worker.atomic = outer
                transaction.set_rollback(True)
            worker.writes = kept

        action.writes = True
        self.step(index, action)

    @rule(
        index=processes,
        level=st.sampled_from(["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"]),
        commit=st.booleans(),
        intrusion=st.none() | st.tuples(st.integers(0, 2), st.sampled_from(["die", *LOSSES])),
    )
    def begin_or_end_a_transaction(self, index, level, commit, intrusion):
        def action(worker):
            if worker.atomic:
                return self.finish(worker, commit=commit)
            worker.atomic = transaction.atomic()
            self.quietly(worker.atomic.__enter__)
            if self.vendor == "postgres":
                connection.cursor().execute(f"SET TRANSACTION ISOLATION LEVEL {level}")

        action.writes = True
        self.step(index, action, intrusion)

    @rule(index=processes)
    def begin_or_end_a_scope(self, index):
        def action(worker):
            if worker.scope:
                worker.scope = worker.scope.__exit__()
            else:
                worker.scope, worker.floors = scope(), dict(self.floors)
                worker.scope.__enter__()

        self.step(index, action)

    @rule(index=processes, intrusion=intrusions)
    def drain(self, index, intrusion):
        def action(worker):
            if not worker.atomic:
                database, current = open_database("default")
                database.drain(current)

        action.writes = True
        self.step(index, action, intrusion)

    @rule()
    def outbox_rows_pass_their_retention(self):
        if self.vendor != "sqlite" or not any(worker.atomic for worker in self.workers):
            past = (
                "UPDATE cachecontract_outbox SET numbered = '2000-01-01' WHERE numbered IS NOT NULL"
            )
            self.raw.execute(past)
            self.drain(3, None)

    @rule(wait=seconds)
    def wait(self, wait):
        self.simulation.sleep(wait)

    @rule(index=processes, loses=st.sampled_from([None, None, "requests", "replies"]))
    def network_changes(self, index, loses):
        self.workers[index].loses = loses

    @rule()
    def redis_saves(self):
        if self.redis:
            self.snapshot = {key: self.redis.dump(key) for key in self.redis.scan_iter(count=999)}

    @rule(how=st.sampled_from(LOSSES), choice=st.integers(0, 255))
    def redis_loses(self, how, choice):
        if not self.redis:
            return
        self.losses += 1
        for floors in (self.floors, *(worker.floors for worker in self.workers)):
            floors.clear()
        chance = random.Random(choice)
        for key in sorted(self.redis.keys()):
            if how in ("flush", "restore") or chance.random() < 0.4:
                self.redis.set(key, "garbage") if how == "garbage" else self.redis.delete(key)
        for key, dump in self.snapshot.items() if how == "restore" else ():
            if dump:
                self.redis.restore(key, 0, dump)


@pytest.mark.stacks("sqlite-embedded", "sqlite-redis", "postgres-embedded", "postgres-redis")
def test_the_promises_hold_in_any_order_of_events(stack):
    check_promises(stack, by_contracts, Ticket.cached.by_id.contract.label)


@pytest.mark.stacks("sqlite-embedded", "postgres-redis")
def test_they_hold_for_cached_queries_too(stack):
    configure(stack, QUERIES={"app.Ticket": TERMS})
    wait_until(lambda: [by_queries(each) for each in QUESTIONS] and tallies.of(QUERIES).process)
    check_promises(stack, by_queries, QUERIES, EXAMPLES // 2)


def check_promises(stack, by_cache, label, examples=EXAMPLES):
    for pk in SHOPS:
        ShopFactory(pk=pk)
    raw, seen = stack.raw_connection(), Counter()
    if stack.vendor == "sqlite":
        stack.connect("default", OPTIONS={"timeout": 0})
        raw.execute("PRAGMA journal_mode = WAL")
    else:
        stack.connect("default", OPTIONS={"options": "-c lock_timeout=20ms"})
    patiently = settings(
        max_examples=examples,
        stateful_step_count=50,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )

    machine = seed(SEED)(lambda: Promises(stack, raw, seen, by_cache))
    run_state_machine_as_test(machine, settings=patiently)

    counts = tallies.of(label)
    assert counts.process > counts.miss + counts.bypass
    assert seen["replaced values"]
