import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from databases import MariaDB, MySQL, PostgreSQL
from support import START, Clock, require

from piggycron import Scheduler
from piggycron.testing import go_live, sandbox

go_live()  # this suite tests the real thing


@pytest.fixture(scope="session", autouse=True)
def _state_folder(tmp_path_factory):
    """A cleanup outside a task would remember its folders in the real home folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def postgresql():
    server = PostgreSQL()
    yield server
    server.close()


@pytest.fixture(scope="session")
def mariadb():
    server = MariaDB()
    yield server
    server.close()


@pytest.fixture(scope="session")
def mysql():
    server = MySQL()
    yield server
    server.close()


@pytest.fixture(params=["postgresql", "mariadb", "mysql"])
def database(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["sqlite", "postgresql", "mariadb", "mysql"])
def store(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "store")
    return request.getfixturevalue(request.param).new_url()


@pytest.fixture
def problems():
    return []


@pytest.fixture
def scheduler(tmp_path, problems):
    scheduler = Scheduler(tmp_path / "store", on_problem=problems.append)
    yield scheduler
    scheduler.stop()


@pytest.fixture
def site(store, problems):
    """A scheduler on each kind of store."""
    scheduler = Scheduler(store, on_problem=problems.append)
    yield scheduler
    scheduler.stop()


@pytest.fixture
def uploads(tmp_path):
    (tmp_path / "uploads").mkdir()
    return tmp_path / "uploads"


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def deploy(store, clock, problems):
    """Makes the scheduler of one more worker, or version of the code, on each kind of store."""
    made = []

    def deploy(**options):
        made.append(clock.drives(Scheduler(store, **{"on_problem": problems.append, **options})))
        return made[-1]

    yield deploy
    for scheduler in made:
        scheduler.stop()


@pytest.fixture
def box(scheduler):
    with sandbox(scheduler, now=START) as box:
        yield box


@pytest.fixture
def folder():
    """A scratch folder that a server's own user can reach, with a path short enough for sockets."""
    path = Path(tempfile.mkdtemp(prefix="pc-"))
    path.chmod(0o755)
    yield path
    shutil.rmtree(path, ignore_errors=True)


@pytest.fixture
def home(folder, monkeypatch):
    """The manual's examples keep their store in the home folder."""
    monkeypatch.setenv("HOME", str(folder / "home"))


@pytest.fixture
def mount():
    mounted = []

    def mount(path, *arguments):
        path.mkdir(exist_ok=True)
        done = subprocess.run(["mount", *map(str, arguments), path], capture_output=True)
        require(done.returncode == 0, "the right to mount a file system")
        mounted.append(path)

    yield mount
    for path in reversed(mounted):
        subprocess.run(["umount", "--lazy", path], check=True)


@pytest.fixture
def browser(tmp_path):
    from selenium import webdriver

    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    require(chromium and driver, "chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    for flag in f"{flags} disable-component-update disable-sync window-size=1200,800".split():
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    # A connection opened in advance would occupy one of a test site's workers.
    options.add_experimental_option("prefs", {"net.network_prediction_options": 2})
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        browser.implicitly_wait(20)
        yield browser
