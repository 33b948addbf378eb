"""Helpers that tests share."""

import http.client
import os
import re
import shutil
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
EXAMPLES = ROOT / "examples"
START = datetime(2030, 1, 1, tzinfo=UTC)


class Clock:
    """A time that the test sets, for schedulers on real stores."""

    def __init__(self):
        self.now = START

    def move(self, **delta):
        self.now += timedelta(**delta)

    def drives(self, scheduler):
        scheduler.dispatcher.site.store.clock = lambda: self.now.timestamp()
        return scheduler


class Killed(KeyboardInterrupt):
    """Raised by a task, it leaves the store as a kill does: the run unfinished, its lock free."""


def kill():
    raise Killed


def run_until_killed(scheduler):
    with pytest.raises(Killed):
        scheduler.run_due()


def health(scheduler):
    """The health URL's status, without the look that a request would set off."""
    from piggycron.admin import HealthApp

    gate, answers = scheduler.dispatcher.gate, []
    gate.opens_at = float("inf")
    HealthApp(scheduler)({"REQUEST_METHOD": "GET"}, lambda status, _: answers.append(status))
    gate.wake()
    return int(answers[0][:3])


def kinds(problems):
    return [problem.kind for problem in problems]


def make_certificate(folder, host, name="server"):
    """A self-signed certificate and its key."""
    require(shutil.which("openssl"), "openssl")
    certificate, key = folder / f"{name}.crt", folder / f"{name}.key"
    if not certificate.exists():
        subject = ["-subj", f"/CN={host}", "-addext", f"subjectAltName=IP:{host}"]
        new_key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
        files = ["-keyout", key, "-out", certificate]
        subprocess.run(
            ["openssl", "req", "-x509", *new_key, *subject, *files], check=True, stderr=-3
        )
    return certificate, key


def wait_for(condition, seconds=40):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def require(present, what):
    if not present:
        (pytest.fail if os.environ.get("PIGGYCRON_TEST_ALL") else pytest.skip)(f"needs {what}")


def blocks(page, language="python"):
    """The examples on a page of the manual."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def outcomes(task):
    return [run.outcome for run in reversed(task.history())]


def errors(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]


def free_port():
    """From a range of this test process's own, below those that the kernel hands out."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
    while True:
        port = 20000 + worker % 24 * 500 + int.from_bytes(os.urandom(2)) % 500
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            return port


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def is_alive(pid):
    require(shutil.which("ps"), "ps")
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return bool(state.stdout.strip()) and not state.stdout.strip().startswith("Z")


def get(port, path="/", headers=None):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("GET", path, headers=headers or {})
        response = connection.getresponse()
        response.body = response.read()
        return response


def python(code, *args, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


@contextmanager
def running(command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()


def running_python(code, *args, **options):
    return running([sys.executable, "-c", textwrap.dedent(code), *args], **options)


def hello(environ, start_response):
    start_response("200 OK", [("Content-Type", "text/plain")])
    return [b"hello"]


def visit(app, **environ):
    return app({"REQUEST_METHOD": "GET", **environ}, lambda *args: None)


def settle(scheduler):
    """Wait until the scheduler's background threads have ended."""
    wait_for(lambda: scheduler.dispatcher.pool.is_idle)


def poke(scheduler):
    """One full round of background work, without waiting for the gate to open."""
    scheduler.dispatcher.gate.wake()
    scheduler.poke()
    settle(scheduler)
