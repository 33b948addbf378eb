from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    operations = (
        migrations.CreateModel(
            name="Task",
            fields=[("name", models.CharField(max_length=255, primary_key=True, serialize=False))],
            options={
                "verbose_name": "scheduled task",
                "base_manager_name": "objects",
                "managed": False,
                "default_permissions": ("view", "change"),
            },
        ),
    )
