from customers.models import TERMS, Customer, Domain, Plan
from django.db import connection, transaction
from django.template import Context, Engine
from django.test import TransactionTestCase
from django_tenants.test.cases import TenantTestCase
from django_tenants.utils import schema_context

from django_cachecontract import cached
from django_cachecontract.testing import assert_hits, assert_misses
from notes.models import Note


@cached(**TERMS, depends=[Plan])
def plan_and_note():
    return Plan.objects.get().name, Note.cached.by_id.get(1).text


def in_each(read):
    found = []
    for schema in ("a", "b"):
        with schema_context(schema):
            found.append(read())
    return found


def note():
    return Note.cached.by_id.get(1).text


class Schemas(TransactionTestCase):
    def setUp(self):
        Plan.objects.create(pk=1, name="Free")
        for name in ("a", "b"):
            customer = Customer(schema_name=name)
            customer.save(verbosity=0)
            self.addCleanup(customer.delete, force_drop=True)
            Domain.objects.create(domain=f"{name}.test", tenant=customer)
            with schema_context(name):
                Note.objects.create(pk=1, text=name)
        self.addCleanup(connection.set_schema_to_public)

    def test_one_pk_in_two_schemas_is_two_entries(self):
        self.assertEqual(in_each(note), ["a", "b"])
        with assert_hits(2):
            self.assertEqual(in_each(note), ["a", "b"])
        with schema_context("b"):
            Note.objects.update(text="changed")
        self.assertEqual(in_each(note), ["a", "changed"])
        with transaction.atomic():
            self.assertEqual(in_each(note), ["a", "changed"])

    def test_a_shared_table_is_invalidated_from_any_schema(self):
        def plan():
            return Plan.cached.by_id.get(1).name

        with assert_misses(1):
            in_each(plan)
        for schema in ("public", "a", "b"):
            with schema_context(schema):
                Plan.objects.update(name=schema)
            self.assertEqual([plan(), *in_each(plan)], [schema] * 3)

    def test_computed_results_stay_in_their_schema(self):
        engine = Engine(libraries={"cc": "django_cachecontract.templatetags.cachecontract"})
        fragment = engine.from_string(
            '{% load cc %}{% cached "notes.part" tenant=SHARED owner="notes" max_stale=5 '
            'depends="Note" with p=p %}{{ p.first_note }}{% endcached %}'
        )
        Plan.first_note = lambda plan: Note.objects.get().text
        for _ in range(3):
            for read in (plan_and_note, lambda: Plan.cached.with_note.get(1)):
                self.assertEqual(in_each(read), [("Free", "a"), ("Free", "b")])
            context = Context({"p": Plan.objects.get()})
            self.assertEqual(in_each(lambda c=context: fragment.render(c)), ["a", "b"])
        with assert_hits(4):
            in_each(plan_and_note)
            in_each(lambda: fragment.render(context))

    def test_requests(self):
        for url in ("/sync/", "/async/") * 2:
            for name in ("a", "b"):
                response = self.client.get(url, headers={"Host": f"{name}.test"})
                self.assertEqual(response.text, name)
                self.assertIn("private", response["Cache-Control"])

    def test_a_schema_made_again_starts_empty(self):
        in_each(note)
        with connection.cursor() as cursor:
            cursor.execute("DROP SCHEMA a CASCADE")
        Customer.objects.get(schema_name="a").create_schema(verbosity=0)
        with schema_context("a"), self.assertRaises(Note.DoesNotExist):
            note()


class UnderItsOwnTestCase(TenantTestCase):
    def test_caching_is_on(self):
        Note.objects.create(pk=1, text="mine")
        note()
        with assert_hits(1):
            self.assertEqual(note(), "mine")
        Note.objects.update(text="changed")
        self.assertEqual(note(), "changed")
