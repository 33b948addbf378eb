import socket
import sqlite3
import sys
import threading
import time
import tracemalloc
from contextlib import closing, suppress

import pytest
from support import free_port, is_alive, lines, python, running_python, wait_for
from werkzeug import Request, Response
from werkzeug.serving import make_server

from piggycron.tasks import backup_sqlite, ping, run_command


@pytest.fixture
def live(tmp_path):
    with closing(sqlite3.connect(tmp_path / "a b?.db", isolation_level=None)) as db:
        db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE t (n); INSERT INTO t VALUES (1)")
        yield db


def test_a_backup_is_a_whole_private_copy_of_what_was_committed(live, tmp_path):
    live.executescript("BEGIN; INSERT INTO t VALUES (2)")
    copy = backup_sqlite(tmp_path / "a b?.db", to=tmp_path / "copies", keep=1)()
    assert list((tmp_path / "copies").iterdir()) == [copy] and copy.stat().st_mode & 0o77 == 0
    with closing(sqlite3.connect(copy)) as db:
        assert db.execute("SELECT n FROM t").fetchall() == [(1,)]


def test_a_backup_prunes_only_its_own_copies_and_only_after_a_good_one(live, tmp_path):
    source, copies = tmp_path / "a b?.db", tmp_path / "copies"
    (tmp_path / "other").mkdir()
    live.execute("VACUUM INTO ?", (str(tmp_path / "other/a b?.db"),))
    namesake = backup_sqlite(tmp_path / "other/a b?.db", to=copies, keep=1)()
    backup = backup_sqlite(source, to=copies, keep=2)
    kept = {namesake, *[backup() for _ in range(4)][2:]}
    assert set(copies.iterdir()) == kept
    live.close()
    source.write_bytes(b"garbage" * 1000)
    with pytest.raises(sqlite3.DatabaseError):
        backup()
    source.unlink()
    with pytest.raises(FileNotFoundError, match="missing"):
        backup()
    assert set(copies.iterdir()) == kept and not source.exists()


ADDITIONS = [
    "CREATE TABLE u (a CHECK (a REGEXP '^v'), b)",
    "CREATE TABLE u (a CHECK (upper(a) = 'V'), b)",
    "CREATE TABLE u (a, b); CREATE INDEX i ON u (shout(a)) WHERE shout(b) != ''",
    "CREATE TABLE u (a, b, c AS (shout(a)) NOT NULL)",
    "CREATE TABLE u (a, b, absent, c AS (upper(absent)) NOT NULL)",
    "CREATE TABLE u (a COLLATE backwards UNIQUE, b)",
    "CREATE TABLE u (a COLLATE backwards PRIMARY KEY, b) WITHOUT ROWID",
    "PRAGMA auto_vacuum = 1; CREATE TABLE u (n INTEGER PRIMARY KEY AUTOINCREMENT, a, b); "
    "CREATE INDEX i ON u (a COLLATE backwards); CREATE VIEW v AS SELECT shout(a) FROM u; ANALYZE; "
    "CREATE TRIGGER t AFTER INSERT ON u BEGIN SELECT shout(1); END; PRAGMA writable_schema = ON; "
    "INSERT INTO sqlite_master VALUES ('table', 'e', 'e', 0, 'CREATE VIRTUAL TABLE e USING own')",
]


def as_the_app_opens(path):
    db = sqlite3.connect(path, isolation_level=None)
    db.create_function("regexp", 2, lambda pattern, text: True, deterministic=True)
    db.create_function("upper", 1, lambda text: "V", deterministic=True)
    db.create_function("shout", 1, lambda text: str(text).upper(), deterministic=True)
    db.create_collation("backwards", lambda one, other: (one < other) - (one > other))
    return closing(db)


@pytest.mark.parametrize("schema", ADDITIONS, ids=range(len(ADDITIONS)))
def test_whatever_the_app_has_added_a_backup_is_made_and_checked(tmp_path, schema):
    source = tmp_path / "site.db"
    with as_the_app_opens(source) as db:
        db.executescript(f"{schema}; BEGIN")
        db.executemany("INSERT INTO u (a, b) VALUES (?, 1)", [(f"v{n:99}",) for n in range(300)])
        db.commit()
        tables = db.execute("SELECT * FROM sqlite_master").fetchall()
    backup = backup_sqlite(source, to=tmp_path / "copies", keep=1)
    with as_the_app_opens(copy := backup()) as db:
        assert db.execute("SELECT * FROM sqlite_master").fetchall() == tables
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert db.execute("SELECT count(*) FROM u").fetchall() == [(300,)]
    with open(source, "r+b") as file:
        file.seek(-4096, 2)
        file.write(b"\xff" * 4096)
    with pytest.raises(sqlite3.DatabaseError, match=r"damaged|malformed"):
        backup()
    assert list((tmp_path / "copies").iterdir()) == [copy]


def test_a_backup_after_a_kill_holds_what_was_committed(tmp_path):
    code = """
        import os, sqlite3
        db = sqlite3.connect("site.db", isolation_level=None)
        db.executescript("CREATE TABLE t (n); INSERT INTO t VALUES (1); PRAGMA cache_size = 1")
        db.executescript("BEGIN; UPDATE t SET n = 2; INSERT INTO t VALUES (zeroblob(1000000))")
        os.kill(os.getpid(), 9)
    """
    python(code, cwd=tmp_path)
    assert (tmp_path / "site.db-journal").exists()
    copy = backup_sqlite(tmp_path / "site.db", to=tmp_path / "copies", keep=1)()
    with closing(sqlite3.connect(copy)) as db:
        assert db.execute("SELECT n FROM t").fetchall() == [(1,)]


def test_arguments_reach_the_command_as_text():
    assert run_command(["echo", "$HOME; `id` *"], timeout="30s")() == "$HOME; `id` *"


def test_a_failing_command_gives_the_end_of_its_output_in_bounded_memory():
    code = "import sys; print('x' * 50_000_000, flush=True); sys.exit('disk on fire')"
    command = run_command([sys.executable, "-c", code], timeout="60s")
    tracemalloc.start()
    with pytest.raises(Exception, match="exited with status 1: disk on fire"):
        command()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5_000_000


FAMILY = ["sh", "-c", "sleep 300 & echo $! > pid; wait"]


def test_the_timeout_kills_the_commands_whole_group(tmp_path):
    with pytest.raises(TimeoutError, match="killed after 2 seconds"):
        run_command(FAMILY, timeout="2s", cwd=tmp_path)()
    wait_for(lambda: not is_alive(lines(tmp_path / "pid")[0]))


def test_a_command_does_not_outlive_a_killed_worker(tmp_path):
    code = f"from piggycron.tasks import run_command; run_command({FAMILY}, timeout='1h')()"
    with running_python(code, cwd=tmp_path) as worker:
        [pid] = wait_for(lambda: lines(tmp_path / "pid"))
        worker.kill()
    wait_for(lambda: not is_alive(pid))


@pytest.mark.parametrize(
    ("declare", "cause"),
    [
        (lambda: run_command("ls -l", timeout="1s"), "must be a list"),
        (lambda: run_command(["sleep", 1], timeout="1s"), "must be text"),
        (lambda: run_command(["./job.sh"], timeout="1s"), "absolute"),
        (lambda: backup_sqlite("/a.db", to="/b", keep=0), "keep=0"),
        (lambda: backup_sqlite("a.db", to="/b", keep=1), "absolute"),
        (lambda: ping("file:///etc/hostname"), "http://"),
    ],
)
def test_bad_arguments_are_refused_at_once(declare, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        declare()


def test_ping_succeeds_only_on_2xx_and_never_shows_the_path():
    seen = []

    @Request.application
    def monitor(request):
        seen.append((request.path, request.authorization.password))
        return Response(status=request.args["status"], headers={"Location": "/?status=200"})

    server = make_server("127.0.0.1", 0, monitor)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://me:p%40ss@127.0.0.1:{server.port}/secret \xe9?status="
    try:
        assert ping(f"{url}204")() == "127.0.0.1 answered 204"
        for status in (302, 404, 503):
            with pytest.raises(ConnectionError, match=f"^127.0.0.1 answered {status}"):
                ping(f"{url}{status}")()
    finally:
        server.shutdown()
    assert seen == [("/secret \xe9", "p@ss")] * 4
    with pytest.raises(ConnectionError, match="no answer from"):
        ping(f"http://127.0.0.1:{free_port()}/")()


def test_pings_time_limit_holds_against_an_answer_that_drips():
    def drip():
        with server.accept()[0] as client, suppress(OSError):
            client.sendall(b"HTTP/1.0 200 OK\r\nX: ")
            for _ in range(300):
                client.sendall(b"x")
                time.sleep(0.05)

    with socket.create_server(("127.0.0.1", 0)) as server:
        thread = threading.Thread(target=drip, daemon=True)
        thread.start()
        with pytest.raises(ConnectionError, match="timed out"):
            ping(f"http://127.0.0.1:{server.getsockname()[1]}", timeout="300ms")()
        thread.join()


@pytest.mark.parametrize("interim", [[100], [102], [103], [103, 100, 102, 103]])
def test_ping_waits_past_interim_answers(interim):
    def answer():
        with server.accept()[0] as client:
            client.recv(10_000)
            for status in interim:
                client.sendall(b"HTTP/1.1 %d Wait\r\nLink: </a.css>\r\n\r\n" % status)
            client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=answer, daemon=True).start()
        assert ping(f"http://127.0.0.1:{server.getsockname()[1]}")() == "127.0.0.1 answered 200"


def test_a_built_in_is_loaded_without_the_others():
    code = """
        import sys
        from piggycron.tasks import delete_old_files
        print([name for name in ("_backup", "_command", "_ping", "_sweep")
               if f"piggycron.tasks.{name}" in sys.modules])
    """
    assert python(code).stdout == "[]\n"
