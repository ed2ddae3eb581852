import django.db.models.functions.datetime
import django.db.models.manager
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Audit",
            fields=[
                ("contract", models.CharField(max_length=255, primary_key=True, serialize=False)),
                ("run", models.BigIntegerField()),
                ("when", models.DateTimeField()),
                ("checked", models.PositiveIntegerField(default=0)),
                ("wrong", models.PositiveIntegerField(default=0)),
                ("fields", models.JSONField(default=list)),
            ],
            options={
                "default_permissions": (),
            },
            managers=[
                ("dumped", django.db.models.manager.Manager()),
            ],
        ),
        migrations.CreateModel(
            name="EdgeQueue",
            fields=[
                ("id", models.SmallIntegerField(default=1, primary_key=True, serialize=False)),
                ("identity", models.CharField(default="", max_length=32)),
                ("cursor", models.BigIntegerField(null=True)),
                ("seen", models.JSONField(default=list)),
                ("waiting", models.JSONField(default=list)),
                ("repeats", models.JSONField(default=dict)),
                ("leased_until", models.FloatField(default=0)),
                ("retry_at", models.FloatField(default=0)),
                ("last_run", models.FloatField(default=0)),
                ("failures", models.PositiveIntegerField(default=0)),
                ("last_error", models.TextField(default="")),
                ("last_success", models.DateTimeField(null=True)),
            ],
            options={
                "default_permissions": (),
            },
            managers=[
                ("dumped", django.db.models.manager.Manager()),
            ],
        ),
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
            managers=[
                ("dumped", django.db.models.manager.Manager()),
            ],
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
            managers=[
                ("dumped", django.db.models.manager.Manager()),
            ],
        ),
        migrations.CreateModel(
            name="Monitor",
            fields=[
                ("id", models.SmallIntegerField(default=1, primary_key=True, serialize=False)),
                ("checked", models.FloatField(default=0)),
                ("erased", models.FloatField(default=0)),
            ],
            options={
                "verbose_name": "dashboard",
                "verbose_name_plural": "dashboard",
                "permissions": [
                    ("view_dashboard", "Can view the cache dashboard"),
                    ("control_cache", "Can switch, purge and erase the cache"),
                ],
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
            managers=[
                ("dumped", django.db.models.manager.Manager()),
            ],
        ),
        migrations.CreateModel(
            name="RaisedAlert",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("kind", models.CharField(max_length=32)),
                ("subject", models.CharField(max_length=255)),
                ("alert", models.TextField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Sample",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("time", models.FloatField()),
                ("figures", models.TextField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        # Writers look for this table to learn that the outbox, log and watches exist: LAST_TABLE.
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
        migrations.CreateModel(
            name="Bucket",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("span", models.IntegerField()),
                ("contract", models.CharField(max_length=255)),
                ("start", models.BigIntegerField()),
                ("figures", models.TextField()),
                ("hits", models.BigIntegerField()),
                ("miss", models.BigIntegerField()),
                ("bypass", models.BigIntegerField()),
                ("stale", models.BigIntegerField()),
                ("excused", models.BigIntegerField()),
                ("loaded_keys", models.BigIntegerField()),
                ("load_micros", models.BigIntegerField()),
                ("worst_stale", models.FloatField()),
            ],
            options={
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["span", "contract", "start"], name="cachecontract_buckets")
                ],
            },
        ),
    ]
