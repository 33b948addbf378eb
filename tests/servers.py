"""Real web servers on loopback. Each serves `application` from app.py in a folder."""

import os
import pwd
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path

from support import free_port, is_listening, require, running, wait_for

BIN = Path(sys.prefix) / "bin"
MODULES = Path("/usr/lib/apache2/modules")
AS_ROOT = os.geteuid() == 0


@cache
def _gunicorn_flags():
    usage = subprocess.run([BIN / "gunicorn", "--help"], capture_output=True, text=True).stdout
    return ["--no-control-socket"] if "--no-control-socket" in usage else []


def gunicorn(*options, app="app:application"):
    def command(folder, port):
        return [BIN / "gunicorn", f"--bind=127.0.0.1:{port}", *_gunicorn_flags(), *options, app]

    return command


def _uwsgi_options(port):
    return [f"--http-socket=127.0.0.1:{port}", "--master", "--die-on-term", "--module=app"]


def uwsgi(*options):
    return lambda folder, port: [BIN / "pyuwsgi", *_uwsgi_options(port), *options]


def uwsgi_without_threads(*options):
    def command(folder, port):
        require(Path("/usr/lib/uwsgi/plugins/python3_plugin.so").exists(), "uwsgi-plugin-python3")
        _require_system_python()
        plugin = ["/usr/bin/uwsgi-core", "--plugin=python3", f"--virtualenv={sys.prefix}"]
        return [*plugin, *_uwsgi_options(port), *options]

    return command


def waitress(folder, port):
    return [BIN / "waitress-serve", f"--listen=127.0.0.1:{port}", "app:application"]


def litespeed(folder, port):
    return [sys.executable, Path(__file__).with_name("lswsgi_stand_in.py"), port]


def reloader(folder, port):
    (folder / "develop.py").write_text(
        "import app, werkzeug\n"
        f"werkzeug.run_simple('127.0.0.1', {port}, app.application, use_reloader=True)\n"
    )
    return [sys.executable, folder / "develop.py"]


def _require_system_python():
    require(
        sys.base_prefix == "/usr", "a venv of the system's Python: make PYTHON=/usr/bin/python3"
    )


def _apache(folder, port, module, site):
    require((MODULES / f"mod_{module}.so").exists(), f"Apache with mod_{module}")
    if AS_ROOT:
        probe = ["/usr/sbin/runuser", "-u", "www-data", "--", sys.executable, "-c"]
        can_import = subprocess.run([*probe, "import piggycron"], capture_output=True, cwd="/")
        require(can_import.returncode == 0, "a Python and a checkout that www-data can read")
        account = pwd.getpwnam("www-data")
        for path in (folder, *folder.rglob("*")):
            os.chown(path, account.pw_uid, account.pw_gid)
    names = ("mpm_event", "authz_core", "alias", module)
    settings = [
        *(f"LoadModule {name}_module {MODULES}/mod_{name}.so" for name in names),
        *(f"ServerRoot {folder}", "ServerName 127.0.0.1", f"Listen 127.0.0.1:{port}"),
        *("PidFile httpd.pid", f"DefaultRuntimeDir {folder}", "ErrorLog log", "StartServers 1"),
        *(["User www-data", "Group www-data"] if AS_ROOT else []),
        *site,
    ]
    (folder / "httpd.conf").write_text("\n".join(settings) + "\n")
    bare = ["env", "-i", "PATH=/usr/bin:/bin"]
    return [*bare, "/usr/sbin/apache2", "-f", folder / "httpd.conf", "-DNO_DETACH"]


def _script(folder, name, serve):
    path = folder / name
    path.write_text(f"#!{sys.executable}\nfrom app import application\n{serve}\n")
    path.chmod(0o755)
    return path


def mod_wsgi(folder, port, group="%{RESOURCE}", options=""):
    _require_system_python()
    site = [
        f"WSGISocketPrefix {folder}/wsgi",
        "WSGIRestrictEmbedded On",
        f"WSGIDaemonProcess site python-home={sys.prefix} python-path={folder} {options}",
        "WSGIProcessGroup site",
        f"WSGIApplicationGroup {group}",
        f"WSGIScriptAlias / {_script(folder, 'app.wsgi', '')}",
    ]
    return _apache(folder, port, "wsgi", site)


def passenger(folder, port):
    require(sys.version_info < (3, 12), "Python 3.11, the last that Debian's Passenger can start")
    (folder / "public").mkdir(exist_ok=True)
    _script(folder, "passenger_wsgi.py", "")
    site = [
        "PassengerRoot /usr/lib/ruby/vendor_ruby/phusion_passenger/locations.ini",
        "PassengerDisableSecurityUpdateCheck on",
        "PassengerDisableAnonymousTelemetry on",
        "PassengerLoadShellEnvvars off",
        "PassengerDefaultUser www-data",
        f"PassengerInstanceRegistryDir {folder}",
        f"PassengerPython {sys.executable}",
        f"DocumentRoot {folder}/public",
    ]
    return _apache(folder, port, "passenger", site)


def fastcgi(folder, port):
    serve = "from flup.server.fcgi import WSGIServer\nWSGIServer(application).run()"
    site = [
        f"FcgidIPCDir {folder}/fcgid",
        f"FcgidProcessTableFile {folder}/fcgid.table",
        f"Alias / {_script(folder, 'app.fcgi', serve)}/",
        *("<Files app.fcgi>", "SetHandler fcgid-script", "Options +ExecCGI", "</Files>"),
    ]
    return _apache(folder, port, "fcgid", site)


def cgi(folder, port):
    serve = "from wsgiref.handlers import CGIHandler\nCGIHandler().run(application)"
    site = [f"ScriptSock {folder}/cgid", f"ScriptAlias / {_script(folder, 'app.cgi', serve)}/"]
    return _apache(folder, port, "cgid", site)


HOSTS = {
    "gunicorn": gunicorn(),
    "gunicorn-gthread": gunicorn("--threads=4"),
    "gunicorn-gevent": gunicorn("--worker-class=gevent"),
    "gunicorn-preload": gunicorn("--preload", "--workers=2"),
    "gunicorn-gevent-preload": gunicorn("--worker-class=gevent", "--preload"),
    "uwsgi": uwsgi("--processes=2"),
    "uwsgi-no-threads": uwsgi_without_threads(),
    "mod_wsgi-main": partial(mod_wsgi, group="%{GLOBAL}"),
    "mod_wsgi-sub": mod_wsgi,
    "passenger": passenger,
    "fastcgi": fastcgi,
    "cgi": cgi,
    "litespeed": litespeed,
    "waitress": waitress,
    "reloader": reloader,
}


@contextmanager
def serving(host, folder, cwd=None, **environ):
    port = free_port()
    command = host(folder, port)
    with open(folder / "log", "a") as log:
        options = {"cwd": cwd or folder, "env": {**os.environ, **environ}, "stdout": log}
        with running(command, stderr=log, start_new_session=True, **options) as server:
            try:
                wait_for(lambda: server.poll() is not None or is_listening(port))
                assert server.poll() is None
                server.port = port
                yield server
            except BaseException:
                print((folder / "log").read_text()[-5000:])
                raise
            finally:
                if host is reloader:  # the process that serves is a child
                    with suppress(ProcessLookupError):
                        os.killpg(server.pid, signal.SIGTERM)
