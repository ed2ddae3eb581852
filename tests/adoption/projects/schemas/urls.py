from django.http import HttpResponse
from django.urls import path
from notes.models import Note


def note(request):
    return HttpResponse(Note.cached.by_id.get(1).text)


async def async_note(request):
    return HttpResponse((await Note.cached.by_id.aget(1)).text)


urlpatterns = [path("sync/", note), path("async/", async_note)]
