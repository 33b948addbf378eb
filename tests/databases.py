"""Real PostgreSQL, MariaDB and MySQL servers, on loopback and in scratch folders."""

import glob
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import psycopg
import pymysql
from support import free_port, make_certificate, require, wait_for

PASSWORD = "s3cr3t@/#:word"


def find(program):
    folders = [os.environ["PATH"], "/usr/sbin", *glob.glob("/usr/lib/postgresql/*/bin")]
    path = shutil.which(program, path=os.pathsep.join(folders))
    require(path, program)
    return path


class Database:
    def __init__(self):
        self.program = find(self.server)
        self.folder = Path(tempfile.mkdtemp(prefix="piggycron-db-"))
        self.as_user = {"cwd": self.folder}
        if os.geteuid() == 0:  # neither server runs as root
            shutil.chown(self.folder, "nobody")
            self.as_user["user"] = "nobody"
        self.port = free_port()
        subprocess.run(self.install(), check=True, capture_output=True, **self.as_user)
        self.start()
        self.add_account()

    def start(self):
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(self.serve(), stdout=log, stderr=log, **self.as_user)
        wait_for(self.is_up, 90)

    def is_up(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        try:
            return self.sql("SELECT 1")
        except (psycopg.Error, pymysql.Error):
            return False

    def stop(self):
        self.process.send_signal(self.stop_signal)
        self.process.wait(60)

    def close(self):
        self.stop()
        shutil.rmtree(self.folder)

    def sql(self, statement):
        with closing(self.connect()) as connection, connection.cursor() as cursor:
            cursor.execute(statement)
            return list(cursor.fetchall()) if cursor.description else None

    def new_url(self, settings=""):
        name = f"site_{secrets.token_hex(6)}"
        self.sql(f"{self.create.format(name)} {settings}")
        return f"{self.scheme}://site:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def drop_connections(self):
        for session in self.sessions():
            with suppress(pymysql.OperationalError):  # it has just ended by itself
                self.sql(self.kill.format(session))
        wait_for(lambda: not self.sessions())

    def sessions(self):
        return [session for (session,) in self.sql(self.list_sessions)]


class PostgreSQL(Database):
    scheme, server, stop_signal = "postgresql", "postgres", signal.SIGINT
    create = "CREATE DATABASE {} OWNER site"
    list_sessions = "SELECT pid FROM pg_stat_activity WHERE usename = 'site'"
    kill = "SELECT pg_terminate_backend({})"
    idle_limit = (
        "ALTER ROLE site SET idle_session_timeout = '1s'",
        "ALTER ROLE site RESET idle_session_timeout",
    )

    def install(self):
        return [find("initdb"), "-D", "data", "-U", "root", "-A", "trust", "-E", "UTF8", "-N"]

    def serve(self):
        rules = "host all root 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 md5\n"
        (self.folder / "data/pg_hba.conf").write_text(rules)
        self.ca, key = make_certificate(self.folder, "127.0.0.1")
        shutil.chown(key, self.folder.stat().st_uid)
        tls = ["-l", f"--ssl-cert-file={self.ca}", f"--ssl-key-file={key}"]
        return [self.program, "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", *tls]

    def connect(self):
        return psycopg.connect(
            host="127.0.0.1", port=self.port, user="root", dbname="postgres", autocommit=True
        )

    def add_account(self):
        self.sql(f"CREATE ROLE site LOGIN PASSWORD '{PASSWORD}'")


class MariaDB(Database):
    scheme, server, stop_signal = "mysql", "mariadbd", signal.SIGTERM
    create = "CREATE DATABASE {} CHARACTER SET latin1"
    list_sessions = "SELECT id FROM information_schema.processlist WHERE user = 'site'"
    kill = "KILL {}"
    idle_limit = ("SET GLOBAL wait_timeout = 1", "SET GLOBAL wait_timeout = DEFAULT")

    def options(self):
        return [*self.places(), "--innodb-log-file-size=8M"]

    def places(self):
        # A starting server empties its temporary folder, so each needs its own.
        return ["--no-defaults", f"--datadir={self.folder}/data", f"--tmpdir={self.folder}"]

    def install(self):
        login = "--auth-root-authentication-method=normal"
        return [find("mariadb-install-db"), *self.options(), login, "--skip-test-db"]

    def serve(self):
        address = ["--bind-address=127.0.0.1", f"--port={self.port}", f"--socket={self.folder}/s"]
        return [self.program, *self.options(), *address]

    def connect(self):
        return pymysql.connect(host="127.0.0.1", port=self.port, user="root", autocommit=True)

    def add_account(self):
        self.sql(f"GRANT ALL ON `site\\_%`.* TO site@localhost IDENTIFIED BY '{PASSWORD}'")


class MySQL(MariaDB):
    """Debian has no MySQL. PIGGYCRON_TEST_MYSQLD names its server, such as conda-forge's."""

    def __init__(self):
        self.server = os.environ.get("PIGGYCRON_TEST_MYSQLD", "")
        require(self.server, "MySQL, named by PIGGYCRON_TEST_MYSQLD")
        super().__init__()
        self.ca = self.folder / "data/ca.pem"

    def options(self):
        small = ["--innodb-redo-log-capacity=16M", "--performance-schema=OFF", "--skip-log-bin"]
        return [*self.places(), *small]

    def install(self):
        return [self.program, *self.options(), "--initialize-insecure"]

    def serve(self):
        return [*super().serve(), "--mysqlx=OFF"]

    def add_account(self):
        self.sql(f"CREATE USER site@localhost IDENTIFIED BY '{PASSWORD}'")
        self.sql("GRANT ALL ON `site\\_%`.* TO site@localhost")
