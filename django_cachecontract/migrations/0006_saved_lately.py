from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("cachecontract", "0005_outbox_horizon")]
    operations = [
        migrations.AddField(
            model_name="counterprogress",
            name="saved_lately",
            field=models.CharField(db_default="", max_length=1000),
        ),
    ]
