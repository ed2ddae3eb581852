from django.conf import settings
from django.db import models
from modelcluster.fields import ParentalKey
from wagtail.fields import RichTextField
from wagtail.models import Orderable, Page


class Index(Page):
    def posts(self):
        return self.get_children().live().public().specific()


class Post(Page):
    body = RichTextField()
    author = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, related_name="+")


class Link(Orderable):
    post = ParentalKey(Post, on_delete=models.CASCADE, related_name="links")
    target = models.ForeignKey(Page, models.CASCADE, related_name="+")
