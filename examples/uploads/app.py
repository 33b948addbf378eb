"""A small upload site whose old files vanish as people browse. Run it with `make demo`."""

import os
import secrets
import sys
import time
from pathlib import Path

import jinja2
from werkzeug import Request, Response, run_simple
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.utils import redirect, secure_filename, send_from_directory

from piggycron import Scheduler, SchedulerMiddleware
from piggycron.admin import AdminApp, HealthApp
from piggycron.tasks import delete_old_files

HERE = Path(__file__).resolve().parent
VAR = Path(os.environ.get("DEMO_VAR", HERE / "var"))
UPLOADS = VAR / "uploads"
AGE = int(os.environ.get("DEMO_AGE", 20))

scheduler = Scheduler(VAR / "piggycron")
cleanup = scheduler.add(
    delete_old_files(UPLOADS, older_than=f"{AGE}s"), every="3s", name="old-uploads"
)

templates = jinja2.Environment(loader=jinja2.FileSystemLoader(HERE), autoescape=True)


def listing():
    for entry in sorted(os.scandir(UPLOADS), key=lambda entry: entry.name):
        try:
            facts = entry.stat()
        except FileNotFoundError:  # the cleanup got there first
            continue
        left = max(0, AGE - (time.time() - facts.st_ctime))
        yield {"name": entry.name, "size": facts.st_size, "left": left}


def add_samples():
    UPLOADS.mkdir(parents=True, exist_ok=True)
    for name, size in (("holiday.txt", 48_000), ("invoice.txt", 2_300), ("notes.txt", 640)):
        (UPLOADS / name).write_text("oink " * (size // 5))


@Request.application
def site(request):
    request.max_content_length = 20_000_000
    if request.method == "POST":
        if "samples" in request.form:
            add_samples()
        for upload in request.files.getlist("file"):
            upload.save(UPLOADS / (secure_filename(upload.filename)[-100:] or secrets.token_hex(4)))
        return redirect("/", 303)
    if request.path.startswith("/files/"):
        return send_from_directory(UPLOADS, request.path[7:], request.environ, as_attachment=True)
    page = templates.get_template("page.html")
    html = page.render(files=list(listing()), runs=cleanup.history(7), age=AGE)
    return Response(html, mimetype="text/html")


# The demo listens on loopback only. A real site checks its own login here.
admin = AdminApp(scheduler, authorize=lambda request: request.remote_addr == "127.0.0.1")
application = DispatcherMiddleware(site, {"/admin": admin, "/health": HealthApp(scheduler)})
application = SchedulerMiddleware(application, scheduler)

if __name__ == "__main__":
    add_samples()
    run_simple("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 8000, application, threaded=True)
