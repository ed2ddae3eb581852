from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("cachecontract", "0002_edge_queue"),
    ]

    operations = [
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
