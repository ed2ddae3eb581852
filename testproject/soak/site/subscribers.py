import time

from django_cachecontract.events import subscriber

from .models import Counter

#: The file that this process writes each event's time, id and primary keys to.
log = None


@subscriber(name="soak", models=[Counter], owner="soak", timeout=0.5)
def note(events):
    lines = (f"{time.time()} {e.id} {' '.join(map(str, e.pks or ['any']))}\n" for e in events)
    with open(log, "a") as file:
        file.write("".join(lines))
