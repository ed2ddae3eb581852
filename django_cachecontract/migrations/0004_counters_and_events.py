import django.db.models.functions.datetime
import django.db.models.manager
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("cachecontract", "0003_query_shapes"),
    ]

    operations = [
        migrations.CreateModel(
            name="CounterProgress",
            fields=[
                ("counter", models.CharField(max_length=255, primary_key=True, serialize=False)),
                ("nonce", models.CharField(max_length=32)),
                ("saved_through", models.BigIntegerField(default=0)),
                ("folds", models.BigIntegerField(default=0)),
                ("last_fold", models.FloatField(default=0)),
            ],
            options={
                "default_permissions": (),
            },
            managers=[
                ("dumped", django.db.models.manager.Manager()),
            ],
        ),
        migrations.CreateModel(
            name="Subscription",
            fields=[
                ("identity", models.CharField(default="", max_length=32)),
                ("cursor", models.BigIntegerField(null=True)),
                ("seen", models.JSONField(default=list)),
                ("leased_until", models.FloatField(default=0)),
                ("retry_at", models.FloatField(default=0)),
                ("last_run", models.FloatField(default=0)),
                ("failures", models.PositiveIntegerField(default=0)),
                ("last_error", models.TextField(default="")),
                ("last_success", models.DateTimeField(null=True)),
                ("name", models.CharField(max_length=100, primary_key=True, serialize=False)),
                ("paused", models.BooleanField(default=False)),
                ("resends_asked", models.PositiveIntegerField(default=0)),
                ("resends_done", models.PositiveIntegerField(default=0)),
            ],
            options={
                "default_permissions": (),
            },
            managers=[
                ("dumped", django.db.models.manager.Manager()),
            ],
        ),
        migrations.AddField(
            model_name="edgequeue",
            name="catch_alls",
            field=models.JSONField(null=True),
        ),
        migrations.CreateModel(
            name="CounterStep",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("counter", models.CharField(max_length=255)),
                ("address", models.TextField()),
                ("digest", models.CharField(max_length=32)),
                ("amount", models.BigIntegerField()),
                (
                    "created",
                    models.DateTimeField(db_default=django.db.models.functions.datetime.Now()),
                ),
                (
                    "problem",
                    models.CharField(
                        choices=[
                            ("gone", "the row is deleted, or another tenant's"),
                            ("range", "the column can't hold the total"),
                            ("refused", "the database refused the total"),
                        ],
                        db_default="",
                        max_length=8,
                    ),
                ),
            ],
            options={
                "default_permissions": (),
                "indexes": [models.Index(fields=["digest"], name="cachecontract_steps")],
            },
        ),
    ]
