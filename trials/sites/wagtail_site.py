"""Wagtail with two sites of ten posts. An editor of the first reads five of its pages."""

from contextlib import nullcontext

from django.contrib.auth.models import Group, User
from django.test import Client
from wagtail.models import Page, PageViewRestriction, Site

from .blog.models import Index, Link, Post

OURS, OTHER = "alpha", "beta"
writing = nullcontext


def build():
    for name in (OURS, OTHER):
        author = User.objects.create(username=name, first_name=name.title())
        index = Page.get_first_root_node().add_child(instance=Index(title=name, slug=name))
        Site.objects.create(hostname=f"{name}.test", root_page=index)
        previous = index
        for number in range(10):
            body = f'<p>After <a linktype="page" id="{previous.pk}">this</a>.</p>'
            post = Post(title=f"Post {number}", slug=f"{name}-{number}", body=body, author=author)
            post.links = [Link(target=previous)]
            previous = index.add_child(instance=post)
    User.objects.create(username="reader").groups.add(_editors())
    members_only = PageViewRestriction.objects.create(
        page=_post(OURS, 9), restriction_type="groups"
    )
    members_only.groups.add(_editors())


def visitor():
    client = Client(HTTP_HOST=f"{OURS}.test")
    client.force_login(_reader())
    return client


def pages():
    api = ["/api/pages/", f"/api/pages/{_post(OURS, 1).pk}/"]
    return ["/", f"/{OURS}-1/", f"/{OURS}-9/", *api]


def guarded_pages():
    return [f"/admin/pages/{_post(OURS, 1).pk}/view_draft/"]


def _reader():
    return User.objects.get(username="reader")


def _editors():
    return Group.objects.get(name="Editors")


def _post(site, number):
    return Post.objects.get(slug=f"{site}-{number}")


def _publish(post, **values):
    for name, value in values.items():
        setattr(post, name, value)
    post.save_revision().publish()


COUNTED = {
    "A user logs in": lambda: Client().force_login(User.objects.get(username=OTHER)),
    "A draft is saved": lambda: _post(OTHER, 1).save_revision(),
    "A page is published": lambda: _publish(_post(OTHER, 1), title="Edited"),
}
VISIBLE = {
    "The post is published": lambda: _publish(_post(OURS, 1), title="A new title"),
    "A linked post is renamed": lambda: _publish(_post(OURS, 0), slug="renamed"),
    "The author is renamed": lambda: User.objects.filter(username=OURS).update(first_name="New"),
    "A post is withdrawn": lambda: _post(OURS, 3).unpublish(),
    "A post is moved": lambda: _post(OURS, 4).move(Index.objects.get(slug=OTHER), "last-child"),
    "A post is deleted": lambda: _post(OURS, 8).delete(),
    "A post gets a password": lambda: _post(OURS, 5).view_restrictions.create(
        restriction_type="password", password="secret"
    ),
    "The reader leaves the group": lambda: _reader().groups.clear(),
    "The reader joins the group": lambda: _reader().groups.add(_editors()),
    "The reader is deactivated": lambda: User.objects.filter(username="reader").update(
        is_active=False
    ),
}
