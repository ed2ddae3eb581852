from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("cachecontract", "0001_initial")]

    operations = [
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
            options={"default_permissions": ()},
        ),
    ]
