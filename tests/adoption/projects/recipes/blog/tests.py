from django.contrib.sites.models import Site
from django.db import connection
from django.test import TransactionTestCase
from django_scopes import scope, scopes_disabled

from blog.models import TERMS, Post, Secret
from blog.policies import as_site
from blog.scoping import on_site
from django_cachecontract import CachedList, TenantRequired, register, tenant
from django_cachecontract.exceptions import InvalidContract
from django_cachecontract.testing import assert_hits


class Recipes(TransactionTestCase):
    def setUp(self):
        self.sites = [Site.objects.create(domain=f"{name}.test", name=name) for name in "ab"]
        for site in self.sites:
            Post.objects.create(site=site, slug="hello", text=site.name)
            Secret.objects.create(site=site, text=site.name)

    def test_scopes(self):
        a, b = self.sites
        with scope(site=b), tenant(a):  # The scope can't spoil the tenant's entry.
            self.assertEqual(Post.cached.by_slug.get("hello").text, "a")
        with assert_hits(3):
            for site in self.sites * 2:
                with on_site(site):
                    self.assertEqual(Post.cached.by_slug.get("hello").text, site.name)
        with on_site(a):
            post = Post.cached.by_slug.get("hello")
            post.text = "changed"
            post.save()
            self.assertEqual(Post.cached.by_slug.get("hello").text, "changed")
        with scopes_disabled(), self.assertRaises(TenantRequired):
            Post.cached.by_slug.get("hello")

    def test_sites(self):
        with assert_hits(2):
            for site in self.sites * 2:
                response = self.client.get("/hello/", headers={"Host": site.domain})
                self.assertEqual(response.text, site.name)

    def test_ambient_managers_are_refused(self):
        for manager in ("objects", "on_site"):
            register(Post, CachedList(name=manager, manager=manager, **TERMS))
            with on_site(self.sites[0]), self.settings(SITE_ID=self.sites[0].pk):
                with self.assertRaises(InvalidContract):
                    getattr(Post.cached, manager).get()

    def test_row_level_security(self):
        def run(sql):
            with connection.cursor() as cursor:
                cursor.execute(sql)

        def read(contract):
            return [secret.text for secret in contract.get()]

        run("CREATE ROLE recipes_app IN ROLE pg_read_all_data, pg_write_all_data")
        self.addCleanup(run, "RESET ROLE; DROP ROLE recipes_app")
        run("ALTER TABLE blog_secret ENABLE ROW LEVEL SECURITY")
        run("CREATE POLICY own ON blog_secret USING (site_id::text = current_setting('app.site'))")
        run("SET ROLE recipes_app")

        with self.assertLogs("django_cachecontract", "WARNING"), assert_hits(2):
            for site in self.sites * 2:
                with as_site(site):
                    self.assertEqual(read(Secret.cached.unchecked), [site.name])
                    self.assertEqual(read(Secret.cached.checked), [site.name])
        a, b = self.sites
        with as_site(a), tenant(b):
            self.assertEqual(read(Secret.cached.unchecked), [])
        with as_site(a):
            Secret.objects.update(text="changed")
        for site, text in ((a, "changed"), (b, "b")):
            with as_site(site):
                self.assertEqual(read(Secret.cached.checked), [text])
