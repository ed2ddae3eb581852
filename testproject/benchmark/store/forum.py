# ruff: noqa: DJ008
"""A forum for many sites, written with no thought for any cache."""

from django.core.paginator import Paginator
from django.db import models, transaction


class Site(models.Model):
    slug = models.SlugField(unique=True)
    name = models.CharField(max_length=100)


class Member(models.Model):
    site = models.ForeignKey(Site, models.CASCADE)
    name = models.CharField(max_length=100)
    signature = models.TextField()
    joined = models.DateTimeField(auto_now_add=True)
    visits = models.IntegerField(default=0)


class Board(models.Model):
    site = models.ForeignKey(Site, models.CASCADE)
    name = models.CharField(max_length=100)


class Tag(models.Model):
    site = models.ForeignKey(Site, models.CASCADE)
    name = models.CharField(max_length=100)


class Thread(models.Model):
    board = models.ForeignKey(Board, models.CASCADE)
    author = models.ForeignKey(Member, models.CASCADE)
    title = models.CharField(max_length=100)
    replies = models.IntegerField(default=0)
    is_open = models.BooleanField(default=True)
    bumped = models.DateTimeField(auto_now=True)
    tags = models.ManyToManyField(Tag)


class Post(models.Model):
    thread = models.ForeignKey(Thread, models.CASCADE)
    author = models.ForeignKey(Member, models.CASCADE)
    text = models.TextField()
    created = models.DateTimeField(auto_now_add=True)


THREADS_PER_PAGE, POSTS_PER_PAGE = 10, 5


def board_page(slug, pk, number):
    site = Site.objects.get(slug=slug)
    board = Board.objects.get(site=site, pk=pk)
    threads = board.thread_set.select_related("author").prefetch_related("tags")
    page = Paginator(threads.order_by("-bumped", "-pk"), THREADS_PER_PAGE).page(number)
    rows = [
        (each.title, each.replies, each.author.name, sorted(tag.name for tag in each.tags.all()))
        for each in page
    ]
    return site.name, board.name, page.paginator.count, rows


def thread_page(slug, pk, number):
    site = Site.objects.get(slug=slug)
    thread = Thread.objects.select_related("board").get(board__site=site, pk=pk)
    page = Paginator(thread.post_set.order_by("-pk"), POSTS_PER_PAGE).page(number)
    rows = [(post.text, post.author.name) for post in page]  # A query for each author.
    return site.name, thread.board.name, page.paginator.count, rows


def reply(thread_pk, author_pk):
    with transaction.atomic():
        thread = Thread.objects.select_for_update().get(pk=thread_pk)
        Post.objects.create(thread=thread, author_id=author_pk, text=f"Reply {thread.replies}")
        thread.replies += 1
        thread.save()


def visit(member_pk):
    with transaction.atomic():
        member = Member.objects.select_for_update().get(pk=member_pk)
        member.visits += 1
        member.save(update_fields=["visits"])
