"""Drops a column that triggers read, and widens another, for which SQLite rebuilds the table."""

from django.db import migrations

from tests.app.models.operations import Depot, Parcel


def forwards(apps, editor):
    editor.remove_field(Parcel, Parcel._meta.get_field("token"))
    editor.execute("UPDATE app_parcel SET weight = 1")
    name = Depot._meta.get_field("name")
    wider = name.clone()
    wider.max_length, wider.model = 60, Depot
    wider.set_attributes_from_name("name")
    editor.alter_field(Depot, name, wider)


def backwards(apps, editor):
    editor.add_field(Parcel, Parcel._meta.get_field("token"))


class Migration(migrations.Migration):
    operations = [migrations.RunPython(forwards, backwards, atomic=False)]
