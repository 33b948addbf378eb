"""`manage.py demo PORT` sets the example up and serves it. The rest is Django's own."""

import os
import sys

import django
from django.core.management import call_command, execute_from_command_line

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "mysite.settings")


def demo(port="8000"):
    django.setup()
    from django.contrib.auth.models import User

    call_command("migrate", verbosity=0)
    if not User.objects.filter(username="admin").exists():
        User.objects.create_superuser("admin", password="demo")
    print(f"Log in at http://127.0.0.1:{port}/piggycron/ as admin, password demo", flush=True)
    call_command("runserver", f"127.0.0.1:{port}", use_reloader=False)


if sys.argv[1:2] == ["demo"]:
    demo(*sys.argv[2:])
else:
    execute_from_command_line()
