from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("cachecontract", "0002_actions_and_recordings"),
    ]

    operations = [
        migrations.CreateModel(
            name="QueryShape",
            fields=[
                ("id", models.CharField(max_length=16, primary_key=True, serialize=False)),
                ("text", models.TextField()),
                ("seen", models.FloatField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
    ]
