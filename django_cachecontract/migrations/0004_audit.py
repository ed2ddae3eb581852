from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("cachecontract", "0003_statistics")]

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
            options={"default_permissions": ()},
        ),
    ]
