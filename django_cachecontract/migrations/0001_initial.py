import django.db.models.functions.datetime
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="ListedWatch",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("digest", models.CharField(max_length=16, unique=True)),
                ("definition", models.TextField()),
                ("listed", models.DateTimeField(null=True)),
            ],
            options={
                "db_table": "cachecontract_watch",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Log",
            fields=[
                ("id", models.SmallIntegerField(default=1, primary_key=True, serialize=False)),
                ("nonce", models.CharField(max_length=32)),
                ("last_batch", models.BigIntegerField()),
                ("pruned_through", models.BigIntegerField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Outbox",
            fields=[
                ("mark", models.BigIntegerField(primary_key=True, serialize=False)),
                ("batch", models.BigIntegerField(db_default=4611686018427387904, db_index=True)),
                ("payload", models.TextField()),
                (
                    "created",
                    models.DateTimeField(db_default=django.db.models.functions.datetime.Now()),
                ),
                ("numbered", models.DateTimeField(null=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Switch",
            fields=[
                ("contract", models.CharField(max_length=255, primary_key=True, serialize=False)),
                (
                    "mode",
                    models.CharField(
                        choices=[("on", "On"), ("off", "Off"), ("shadow", "Shadow")],
                        default="on",
                        max_length=8,
                    ),
                ),
                ("percent", models.PositiveSmallIntegerField(default=100)),
                ("revision", models.BigIntegerField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
    ]
