from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("cachecontract", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Action",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("time", models.FloatField()),
                ("who", models.CharField(max_length=200)),
                ("contract", models.CharField(max_length=255)),
                ("text", models.TextField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Recording",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("start", models.FloatField()),
                ("end", models.FloatField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="RecordingPart",
            fields=[
                ("id", models.BigIntegerField(primary_key=True, serialize=False)),
                ("recording", models.BigIntegerField()),
                ("traffic", models.TextField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
    ]
