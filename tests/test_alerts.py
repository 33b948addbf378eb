"""Run logs, mail over real SMTP, and monitors."""

import email
import email.policy
import logging
import socket
import ssl
import sys
import threading
from contextlib import contextmanager

import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult
from servers import serving, uwsgi_without_threads
from support import (
    free_port,
    get,
    kill,
    make_certificate,
    outcomes,
    poke,
    python,
    run_until_killed,
    wait_for,
)
from werkzeug import Request, Response
from werkzeug.serving import make_server

from piggycron import Problem, RunLogHandler, Scheduler, current_run, email_problems
from piggycron.testing import sandbox


def test_a_log_keeps_its_start_and_its_end_within_its_bound(site):
    def chatter():
        for number in range(50_000):
            current_run().log(f"line {number} \x00\udcff")

    site.add(chatter).schedule()
    [run] = site.run_due()
    assert run.log == site.history()[0].log
    assert run.log.startswith("line 0 ")
    assert "characters left out" in run.log
    assert run.log.splitlines()[-1].startswith("line 49999 ")
    assert len(run.log) <= 20_000


def test_what_was_logged_before_a_kill_is_kept(site):
    task = site.add(lambda: current_run().log("about to") or kill(), name="task")
    task.schedule()
    run_until_killed(site)
    site.run_due()
    assert [(run.outcome, run.log) for run in task.history()] == [("interrupted", "about to\n")]


def test_a_burst_of_lines_is_stored_while_the_run_goes_on(scheduler):
    def stored_log():
        with scheduler.dispatcher.site.store.read() as db:
            return db.unfinished_runs(None)[0].log

    @scheduler.task(every="1h")
    def task():
        for number in range(100):
            current_run().log(number)
        wait_for(lambda: stored_log().endswith("99\n"))

    assert scheduler.run_due()[0].outcome == "ok"


def test_a_host_that_refuses_threads_loses_no_line_at_a_kill(scheduler):
    @scheduler.task(every="1h")
    def task():
        threading.stack_size(2**50)  # no host can grant this
        try:
            for number in range(20):
                current_run().log(number)
        finally:
            threading.stack_size(0)
        with scheduler.dispatcher.site.store.read() as db:
            return db.unfinished_runs(None)[0].log.split()[-1]

    assert scheduler.run_due()[0].detail == "19"


def test_the_handler_gives_each_run_its_own_records_and_no_others(scheduler):
    logger, handler, together = logging.getLogger("mysite"), RunLogHandler(), threading.Barrier(3)
    handler.setFormatter(logging.Formatter("%(levelname)s %(message)s"))

    def work():
        together.wait(30)
        logger.warning("from %s", current_run().task)
        together.wait(30)

    tasks = [scheduler.add(work, name=name, every="1h") for name in "ab"]
    logger.addHandler(handler)
    try:
        scheduler.poke()
        together.wait(30)
        logger.warning("from a view")
        together.wait(30)
        logs = [wait_for(task.history)[0].log for task in tasks]
    finally:
        logger.removeHandler(handler)
    assert logs == ["WARNING from a\n", "WARNING from b\n"]


@contextmanager
def mail_server(tmp_path, tls):
    class Inbox(list):
        async def handle_DATA(self, server, session, envelope):
            message = email.message_from_bytes(envelope.content, policy=email.policy.default)
            self.append((envelope.rcpt_tos, session.auth_data, message))
            return "250 OK"

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(*make_certificate(tmp_path, "127.0.0.1"))
    options = {"starttls": {"tls_context": context}, "smtps": {"ssl_context": context}}.get(tls, {})
    accept = lambda *call: AuthResult(success=True, auth_data=call[-1].password)  # noqa: E731
    inbox = Inbox()
    server = Controller(
        inbox,
        "127.0.0.1",
        free_port(),
        ready_timeout=30,
        authenticator=accept,
        auth_require_tls=False,
        **options,
    )
    server.start()
    try:
        yield inbox, f"127.0.0.1:{server.port}"
    finally:
        server.stop()


PROBLEM = Problem("t\xe2che", "failed", "=?utf-8?q?=0ABcc:_x@y?=", "Error: a\r\nBcc: x@y\nmore")
logs_in = pytest.mark.filterwarnings("ignore:Session.login_data", "ignore::ResourceWarning")


@logs_in
@pytest.mark.parametrize(("tls", "scheme"), [("starttls", "smtp"), ("smtps", "smtps")])
def test_a_problem_is_mailed_over_verified_tls(tmp_path, monkeypatch, tls, scheme):
    with mail_server(tmp_path, tls) as (inbox, address):
        url = f"{scheme}://me@example.org:p@ss/#%25@{address}"
        hook = email_problems("a@example.org; B <b@example.org>", sender="s@example.org", smtp=url)
        with pytest.raises(ssl.SSLCertVerificationError):
            hook(PROBLEM)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "server.crt"))
        hook(PROBLEM)
    [(recipients, password, message)] = inbox
    assert (recipients, password) == (["a@example.org", "b@example.org"], b"p@ss/#%")
    assert message["Subject"].startswith("[piggycron] task 't\xe2che'")
    assert message["Bcc"] is None
    assert "more" in message.get_content()


@logs_in
def test_a_password_goes_without_tls_only_if_the_url_says_so(tmp_path):
    with mail_server(tmp_path, None) as (inbox, address):
        with pytest.raises(ConnectionError, match="offers no TLS"):
            email_problems("a@b.c", sender="s@b.c", smtp=f"smtp://u:p@{address}")(PROBLEM)
        email_problems("a@b.c", sender="s@b.c", smtp=f"smtp://u:p@{address}?tls=off")(PROBLEM)
    assert len(inbox) == 1


def test_a_config_file_can_mail_problems_and_the_sandbox_mails_none(tmp_path):
    with mail_server(tmp_path, None) as (inbox, address):
        (tmp_path / "site.toml").write_text(
            f'store = "store"\n[on_problem]\nto = ["a@b.c"]\nsender = "s@b.c"\n'
            f'smtp = "smtp://{address}"'
        )
        scheduler = Scheduler.from_toml(tmp_path / "site.toml")
        failing = scheduler.add(lambda: 1 / 0, name="failing", every="1h")
        with sandbox(scheduler, only=[failing]):
            scheduler.run_due()
        assert inbox == []
        scheduler.run_due()
    assert "Traceback" in inbox[0][2].get_content()


def test_a_mail_server_that_never_answers_is_given_up_on(monkeypatch):
    monkeypatch.setattr("piggycron._mail._TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"smtp://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(OSError, match="timed out"):
            email_problems("a@b.c", sender="s@b.c", smtp=url)(PROBLEM)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ({"to": "admin"}, "to='admin'"),
        ({"to": "a@b\xfccher.example"}, "beyond ASCII.*xn--"),
        ({"to": []}, "must be an address"),
        ({"sender": "a@b.c\nBcc: x@y.z"}, "sender="),
        ({"smtp": "smtp://u:hunter2\xa7@host"}, "beyond ASCII"),
        ({"smtp": "mail.example.org"}, "a URL like"),
        ({"smtp": "smtp://u:hunter2@host:port"}, "a URL like"),
    ],
)
def test_bad_mail_settings_are_refused_at_once(mistake, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        email_problems(**{"to": "a@b.c", "sender": "s@b.c", "smtp": "smtp://host", **mistake})
    assert "hunter2" not in str(refusal.value)


@pytest.fixture
def monitor():
    pings = []
    app = Request.application(lambda request: pings.append(request.full_path) or Response())
    server = make_server("127.0.0.1", 0, app)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield pings, f"http://127.0.0.1:{server.port}/id?create=1"
    server.shutdown()


@pytest.mark.parametrize(
    ("work", "ending"),
    [
        (lambda: None, ["/id"]),
        (lambda: 1 / 0, ["/id/fail"]),
        (kill, ["/id/fail"]),
        (lambda: current_run().defer("1h"), []),
    ],
)
def test_a_monitor_hears_of_the_start_and_of_a_success_or_failure(scheduler, monitor, work, ending):
    pings, url = monitor
    scheduler.add(work, name="task", every="1h", monitor=url)
    if work is kill:
        run_until_killed(scheduler)
    scheduler.run_due()
    scheduler.add(bool, name="last", every="1h", monitor=url)
    scheduler.run_due()
    expected = [f"{path}?create=1" for path in ("/id/start", *ending, "/id/start", "/id")]
    wait_for(lambda: len(pings) >= len(expected))
    assert pings == expected


def test_pings_are_sent_before_a_short_process_exits(monitor, tmp_path):
    code = """
        import sys, piggycron
        scheduler = piggycron.Scheduler(sys.argv[1])
        scheduler.add(bool, every="1h", monitor=sys.argv[2])
        scheduler.run_due()
    """
    python(code, tmp_path, monitor[1])
    assert len(monitor[0]) == 2


LONG_RUN = """
import os, pathlib, time
from piggycron import Scheduler, SchedulerMiddleware, current_run
from werkzeug import Response

HERE = pathlib.Path(__file__).parent
scheduler = Scheduler(HERE / "store")
application = SchedulerMiddleware(Response(), scheduler)

@scheduler.task(every="1h", monitor=os.environ["MONITOR"])
def task():
    for number in range(100):
        current_run().log(number)
    for _ in range(3000):
        if (HERE / "release").exists():
            return
        time.sleep(0.02)
"""


@pytest.mark.parametrize("news", ["log", "start"])
def test_without_threads_a_run_is_heard_of_while_it_goes_on(folder, monitor, news):
    pings, url = monitor
    (folder / "app.py").write_text(LONG_RUN)
    store = Scheduler(folder / "store").dispatcher.site.store

    def log_is_stored():
        with store.read() as db:
            return any((run.log or "").endswith("99\n") for run in db.unfinished_runs(None))

    with serving(uwsgi_without_threads(), folder, MONITOR=url) as server:
        get(server.port)
        wait_for(log_is_stored if news == "log" else lambda: pings)
        assert "/id?create=1" not in pings
        (folder / "release").touch()
        wait_for(lambda: len(pings) == 2)
    assert pings == ["/id/start?create=1", "/id?create=1"]


def test_a_dead_monitor_holds_up_no_run_and_its_url_is_not_logged(scheduler, caplog):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/hunter2"
        task = scheduler.add(bool, monitor=url)
        task.schedule_many([{}] * 3)
        poke(scheduler)
        assert outcomes(task) == ["ok"] * 3
        assert "could not be told" not in caplog.text  # the first ping is still waiting
    wait_for(lambda: "could not be told" in caplog.text)
    assert "hunter2" not in caplog.text


@pytest.mark.skipif(sys.version_info < (3, 12), reason="filters give records since Python 3.12")
def test_the_handler_stores_the_record_that_a_filter_has_redacted(scheduler):
    handler, record = RunLogHandler(), lambda text: logging.makeLogRecord({"msg": text})
    handler.addFilter(lambda _: record("password ***"))
    scheduler.add(lambda: handler.handle(record("password hunter2")), name="task", every="1h")
    assert scheduler.run_due()[0].log == "password ***\n"
