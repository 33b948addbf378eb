"""A small upload site whose old files vanish as people browse. Run it with `make demo`."""

import os
import re
import shutil
import sys
import time
from pathlib import Path

import jinja2
from werkzeug import Request, Response, run_simple
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.utils import redirect, send_from_directory

from piggycron import Scheduler, SchedulerMiddleware
from piggycron.admin import AdminApp, HealthApp
from piggycron.tasks import delete_old_files

HERE = Path(__file__).resolve().parent
VAR = Path(os.environ.get("DEMO_VAR", HERE / "var"))
UPLOADS, TRASH = VAR / "uploads", VAR / "trash"
AGE = int(os.environ.get("DEMO_AGE", 20))
MIN_AGE = 1
MAX_SIZE = 25_000_000
LARGEST_UPLOAD = 20_000_000

scheduler = Scheduler(VAR / "piggycron")
cleanup = scheduler.add(
    delete_old_files(
        UPLOADS,
        older_than=f"{AGE}s",
        max_size=MAX_SIZE,
        min_age=f"{MIN_AGE}s",
        trash=TRASH,
        trash_for=f"{AGE}s",
    ),
    every="3s",
    name="old-uploads",
)

templates = jinja2.Environment(loader=jinja2.FileSystemLoader(HERE), autoescape=True)


def listing(folder):
    files = []
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names if not name.startswith(".")):
            try:
                facts = path.stat()
            except FileNotFoundError:  # the cleanup got there first
                continue
            name, left = path.relative_to(folder).as_posix(), AGE - (time.time() - facts.st_ctime)
            files.append({"name": name, "size": facts.st_size, "left": max(0, left)})
    return sorted(files, key=lambda file: (file["left"], file["name"]))


def create(name):
    """Open a new upload, under a name that is safe, in any alphabet, and not yet taken."""
    name = re.sub(r'[\x00-\x1f\x7f/\\:*?"<>|]', "_", name).encode()[-200:].decode(errors="ignore")
    stem, suffix = os.path.splitext(name.strip(". ") or "upload")
    # The cleanup would spare the first two for ever, and Windows takes the rest for devices.
    if re.fullmatch(r"index|web|(con|prn|aux|nul|com\d|lpt\d)(\..*)?", stem, re.IGNORECASE):
        stem = f"_{stem}"
    UPLOADS.mkdir(parents=True, exist_ok=True)
    path, number = UPLOADS / f"{stem}{suffix}", 1
    while True:
        try:
            return open(path, "xb")
        except FileExistsError:
            number += 1
            path = UPLOADS / f"{stem} ({number}){suffix}"


def add_samples():
    for name, size in (("holiday.txt", 48_000), ("invoice.txt", 2_300), ("notes.txt", 640)):
        with create(name) as file:
            file.write(b"oink " * (size // 5))


def receive(request):
    request.max_content_length = LARGEST_UPLOAD + 10_000  # and the form around it
    if "samples" in request.form:
        add_samples()
    if "large" in request.form:
        with create("video.bin") as file:
            file.truncate(10_000_000)
    for upload in filter(None, request.files.getlist("file")):
        with create(upload.filename) as file:
            shutil.copyfileobj(upload.stream, file)


def page(notice=None, status=200):
    html = templates.get_template("page.html").render(
        files=listing(UPLOADS),
        trashed=listing(TRASH),
        runs=cleanup.history(7),
        age=AGE,
        max_size=MAX_SIZE,
        largest=LARGEST_UPLOAD,
        notice=notice,
    )
    return Response(html, status, mimetype="text/html")


@Request.application
def site(request):
    if request.method == "POST":
        try:
            receive(request)
        except RequestEntityTooLarge:
            limit = f"{LARGEST_UPLOAD // 1_000_000} MB"
            return page(f"Nothing was saved: one upload may have up to {limit} in all.", 413)
        return redirect("/", 303)
    if request.path.startswith("/files/"):
        return send_from_directory(UPLOADS, request.path[7:], request.environ, as_attachment=True)
    return page()


# The demo listens on loopback only. A real site checks its own login here.
admin = AdminApp(scheduler, authorize=lambda request: request.remote_addr == "127.0.0.1")
application = DispatcherMiddleware(site, {"/admin": admin, "/health": HealthApp(scheduler)})
application = SchedulerMiddleware(application, scheduler)

if __name__ == "__main__":
    add_samples()
    run_simple("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 8000, application, threaded=True)
