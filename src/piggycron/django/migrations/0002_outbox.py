from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = (("piggycron", "0001_initial"),)

    operations = (
        migrations.CreateModel(
            name="OutboxRow",
            fields=[
                ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("owner", models.CharField(max_length=32)),
                ("written_at", models.BigIntegerField(db_index=True)),
                ("waits_for", models.SmallIntegerField()),
                ("job_key", models.CharField(max_length=32)),
                ("job", models.TextField()),
            ],
            options={
                "db_table": "piggycron_outbox",
                "base_manager_name": "objects",
                "default_permissions": (),
            },
        ),
    )
