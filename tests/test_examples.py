import io
import os
import runpy
import sqlite3
import subprocess
import sys
import threading
import zipfile
from collections import Counter
from contextlib import closing
from datetime import timedelta

import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.handlers import Message
from support import EXAMPLES, ROOT, START, free_port, get, is_listening, outcomes, running, wait_for
from werkzeug import Response
from werkzeug.serving import make_server
from werkzeug.test import Client

from piggycron import Scheduler
from piggycron.testing import sandbox


def test_the_newsletter_reaches_everyone_once_within_the_hosts_limit(tmp_path, monkeypatch):
    inbox = []

    class BusyAtFirst(Message):
        async def handle_MAIL(self, server, session, envelope, address, options):
            envelope.mail_from = None if (len(inbox), box.now) == (50, START) else address
            return "250 OK" if envelope.mail_from else "451 Try again later"

        def handle_message(self, message):
            inbox.append((box.now.hour, message["To"]))

    smtp = Controller(BusyAtFirst(), hostname="127.0.0.1", port=free_port(), ready_timeout=30)
    monkeypatch.setenv("NEWSLETTER_VAR", str(tmp_path))
    monkeypatch.setenv("NEWSLETTER_SMTP", f"127.0.0.1:{smtp.port}")
    everyone = [f"reader{number}@example.org" for number in range(300)]
    (tmp_path / "subscribers.txt").write_text("\n".join(everyone))
    example = runpy.run_path(EXAMPLES / "newsletter.py")
    smtp.start()
    try:
        with sandbox(example["scheduler"], now=START) as box:
            example["newsletter"].schedule(kwargs={"subject": "News", "text": "Hello"})
            box.advance("1d")
    finally:
        smtp.stop()
    assert [address for _, address in inbox] == everyone
    assert Counter(hour for hour, _ in inbox) == {0: 50, 1: 200, 2: 50}


def test_each_customer_gets_a_report_on_their_own_monday_morning(tmp_path, monkeypatch):
    monkeypatch.setenv("REPORTS_VAR", str(tmp_path))
    example = runpy.run_path(EXAMPLES / "reports.py")
    client = Client(example["application"])
    with sandbox(example["scheduler"], now=START) as box:
        for customer, zone in ((7, "Asia/Tokyo"), (8, "America/Lima")):
            client.post("/subscribe", data={"customer": customer, "zone": zone})
        runs = box.advance("7d")
        client.post("/unsubscribe", data={"customer": 8})
        runs += box.advance("7d")
        assert client.get("/report?customer=7").text == "orders of customer 7 since 06 January\n"
    assert [(run.key[-1], f"{run.started:%a %H}") for run in runs] == [
        ("7", "Sun 23"),
        ("8", "Mon 13"),
        ("7", "Sun 23"),
    ]


def test_a_failed_nightly_import_is_retried_without_downloading_again(tmp_path, monkeypatch):
    archive, downloads = io.BytesIO(), []
    with zipfile.ZipFile(archive, "w") as files:
        files.writestr("prices.csv", "apple,30\npear,45\n")
    serve = lambda *call: downloads.append(1) or Response(archive.getvalue())(*call)  # noqa: E731
    server = make_server("127.0.0.1", 0, serve)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("PRICES_VAR", str(tmp_path))
    monkeypatch.setenv("PRICES_URL", f"http://127.0.0.1:{server.port}/")
    (tmp_path / "shop.db").mkdir()
    with sandbox(runpy.run_path(EXAMPLES / "nightly_import.py")["scheduler"], now=START) as box:
        with pytest.raises(sqlite3.OperationalError):
            box.advance("3h")
        server.shutdown()
        (tmp_path / "shop.db").rmdir()
        assert [run.detail for run in box.advance("1h")] == ["2 prices"] and downloads == [1]
    with closing(sqlite3.connect(tmp_path / "shop.db")) as db:
        assert dict(db.execute("SELECT * FROM prices")) == {"apple": 30, "pear": 45}


def test_a_reminder_comes_three_days_after_the_last_request_unless_cancelled(tmp_path, monkeypatch):
    monkeypatch.setenv("REMINDER_VAR", str(tmp_path))
    example = runpy.run_path(EXAMPLES / "reminder.py")
    client = Client(example["application"])
    with sandbox(example["scheduler"], now=START) as box:
        client.post("/add", data={"cart": 1})
        client.post("/add", data={"cart": 2})
        box.advance("1d")
        client.post("/add", data={"cart": 1})
        client.post("/pay", data={"cart": 2})
        [run] = box.advance("30d")
        assert (run.key, run.started) == ("cart-1", START + timedelta(days=4))
        assert outcomes(example["remind"]) == ["ok"]


@pytest.mark.parametrize(
    ("target", "path", "status"),
    [("demo", "/admin/", 200), ("demo-flask", "/piggycron/", 302), ("demo-django", "/", 200)],
)
def test_each_demo_serves_and_runs_tasks_from_its_one_command(target, path, status, tmp_path):
    port = free_port()
    plan = ["make", "--dry-run", "--no-print-directory", target, f"PORT={port}"]
    recipe = subprocess.run([*plan, f"VENV={sys.prefix}"], cwd=ROOT, stdout=-1, text=True).stdout
    environ = {**os.environ, "DEMO_VAR": str(tmp_path), "DEMO_AGE": "1"}
    with running(recipe.splitlines()[-1].split(), cwd=ROOT, env=environ):
        wait_for(lambda: is_listening(port))
        assert get(port, path).status == status
        assert wait_for(Scheduler(tmp_path / "piggycron").history)[0].outcome == "ok"
        if target == "demo":
            wait_for(lambda: b"All gone" in get(port).body)
            wait_for(lambda: b"deleted 3 files" in get(port).body)
