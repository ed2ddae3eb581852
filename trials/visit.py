"""Runs in the site's own environment: builds its data, or visits it after each write."""

import json
import os
import re
import sys
import time
from importlib import import_module
from pathlib import Path

import django
from django.core.management import call_command
from django.db import connection

#: What differs between two runs of one uncached site: CSRF tokens, and the times of the writes.
_VOLATILE = re.compile(r"value=.?\w{64}|\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d+")
_IS_SELECT = re.compile(r"[\s(]*SELECT\b").match


def visit(client, paths):
    """The pages, and the SELECTs that they sent to the site's own tables."""
    selects = []

    def note(execute, sql, params, many, context):
        if _IS_SELECT(sql) and not re.search("cachecontract_|sqlite_|pragma_", sql):
            selects.append(sql)
        return execute(sql, params, many, context)

    with connection.execute_wrapper(note):
        responses = {path: client.get(path) for path in paths}
    pages = {
        path: f"{response.status_code}\n{_VOLATILE.sub('', response.content.decode())}"
        for path, response in responses.items()
    }
    return {"pages": pages, "selects": selects}


def main(name, action):
    os.environ["DJANGO_SETTINGS_MODULE"] = f"trials.sites.{name}_settings"
    django.setup()
    site = import_module(f"trials.sites.{name}_site")
    call_command("migrate", verbosity=0)
    with site.writing():
        if action == "build":
            return site.build()
        client, pages, guarded = site.visitor(), site.pages(), site.guarded_pages()
    time.sleep(1.1)  # New watches are used only once every writer must have heard of them.

    for _ in range(3):
        visit(client, pages + guarded)
    steps = {"Warm": visit(client, pages)}
    for title, write in {**site.COUNTED, **site.VISIBLE}.items():
        with site.writing():
            write()
        steps[title] = visit(client, pages)
        steps[title]["pages"] |= visit(client, guarded)["pages"]
    report = {"steps": steps, "counted": ["Warm", *site.COUNTED]}
    return Path(action).write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
