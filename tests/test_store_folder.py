"""The folder store in a site's ordinary life: backups, git, Apache, deploys, root, a full disk."""

import os
import shutil
import sqlite3
import subprocess
import time
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from servers import _apache, serving
from support import get, kinds, lines, outcomes, python, require, running_python, wait_for
from test_faults import fill

from piggycron import Scheduler, current_run
from piggycron._doctor import examine
from piggycron.tasks import delete_old_files

COPYING_WORKER = """
    import os, shutil, sys, threading, time
    from pathlib import Path
    from piggycron import Scheduler
    site, name = Path(sys.argv[1]), sys.argv[2]
    scheduler = Scheduler(site / "store")

    def note(file, text):
        with open(site.parent / file, "a") as log:
            print(text, file=log)

    task = scheduler.add(lambda key: note("ran", key), name="task")

    def back_up():
        while True:
            for path in (site / "store").iterdir():
                path.read_bytes()

    task.schedule(after="1d", kwargs={"key": "later"})
    threading.Thread(target=back_up, daemon=True).start()
    sys.setswitchinterval(0.0002)
    scheduler.start()
    for number in range(100):
        task.schedule(kwargs={"key": f"{name}-{number}"})
    while task.status().waiting_jobs > 3 or task.status().running:
        time.sleep(0.05)
"""


def test_workers_that_keep_copying_the_store_lose_and_repeat_nothing(tmp_path):
    site = tmp_path / "site"
    with ExitStack() as stack:
        workers = [stack.enter_context(running_python(COPYING_WORKER, site, n)) for n in "abc"]
        assert [worker.wait(200) for worker in workers] == [0] * 3
    expected = Counter(f"{name}-{number}" for name in "abc" for number in range(100))
    assert Counter(lines(tmp_path / "ran")) == expected
    with closing(sqlite3.connect(site / "store/piggycron.sqlite3")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_a_copy_made_inside_a_transaction_lets_no_other_process_in(scheduler, tmp_path):
    code = """
        import sys, piggycron._store.store
        piggycron._store.store.PATIENCE = 0.1
        piggycron.Scheduler(sys.argv[1]).pause()
    """
    with scheduler.dispatcher.site.store.write():
        shutil.copytree(tmp_path / "store", tmp_path / "copy")
        assert "has kept it locked" in python(code, tmp_path / "store").stderr


def test_git_sees_none_of_the_store_and_all_of_the_site(tmp_path):
    require(shutil.which("git"), "git")
    (tmp_path / "poetry.lock").touch()
    scheduler = Scheduler(tmp_path)
    scheduler.add(print, every="1h", lock="db")
    scheduler.run_due()
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    seen = subprocess.check_output(["git", "status", "--porcelain", "-uall"], cwd=tmp_path)
    assert seen == b"?? poetry.lock\n"


def test_apache_serves_none_of_the_store_and_all_of_the_site(folder):
    (folder / "var").mkdir(0o755)
    (folder / "var/photo").write_text("public")
    scheduler = Scheduler(folder / "var")
    scheduler.add(print, every="1h")
    scheduler.run_due()
    site = [f"DocumentRoot {folder}", f"<Directory {folder}>", "AllowOverride All", "</Directory>"]
    ours = [path.name for path in (folder / "var").glob("[!.]*") if path.name != "photo"]
    with serving(lambda *place: _apache(*place, "dir", site), folder) as server:
        assert {get(server.port, f"/var/{name}").status for name in ours} == {403}
        assert get(server.port, "/var/photo").body == b"public"


def test_a_new_store_is_logged_once_for_the_site_and_doctor_gives_its_age(store, caplog, clock):
    for _ in range(3):
        scheduler = clock.drives(Scheduler(store))
        scheduler.status()
        scheduler.run_due()
    assert caplog.text.count("made a new store") == 1
    assert any("it was made" in finding.message for finding in examine(scheduler))


@pytest.mark.parametrize(("owner", "mode"), [((65534, 65534), 0o755), ((0, 65534), 0o775)])
def test_the_site_can_use_a_store_that_root_made(folder, owner, mode):
    require(os.geteuid() == 0, "root")
    os.chown(folder, *owner)
    folder.chmod(mode)
    code = """
        import os, sys
        from piggycron import Scheduler
        Scheduler(sys.argv[1] + "/imports").run_due()  # while the checkout can still be read
        scheduler = Scheduler(sys.argv[1] + "/var/store")
        scheduler.add(lambda: None, name="task", every="1ms")
        if sys.argv[2:]:
            os.setgid(65534), os.setuid(65534)
        print([run.outcome for run in scheduler.run_due()])
    """
    assert python(code, folder).stdout == "['ok']\n"
    assert python(code, folder, "as the site").stdout == "['ok']\n"


def size(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_the_space_of_large_jobs_comes_back(scheduler, tmp_path):
    task = scheduler.add(lambda text: len(text), name="task")
    keys = task.schedule_many([{"kwargs": {"text": "x" * 999_000}}] * 50)
    assert size(tmp_path / "store") > 49e6
    scheduler.run_due()
    assert size(tmp_path / "store") < 4e6
    assert [task.job(key).result for key in keys] == [999_000] * 50


def test_the_space_of_a_long_jobs_progress_comes_back(scheduler, box):
    def work():
        current_run().each(range(30_000), bool, in_doubt="repeat")
        sizes.append(size(folder))

    sizes, folder = [], Path(scheduler.dispatcher.site.store.folder)
    scheduler.add(work).schedule()
    box.advance()
    assert sizes[0] > 2e6
    assert size(folder) < 1e6


@pytest.mark.parametrize("in_doubt", ["skip", "repeat"])
def test_a_disk_that_fills_during_a_mailing_is_freed_and_the_mailing_ends(
    tmp_path, mount, clock, problems, in_doubt
):
    mount(disk := tmp_path / "disk", "-t", "tmpfs", "-o", "size=4m,nr_inodes=100", "tmpfs")
    (disk / "uploads").mkdir()
    scheduler, sent = clock.drives(Scheduler(disk / "store", on_problem=problems.append)), []

    def send(number):
        sent.append(number)
        if number == 2000:
            fill(disk / "uploads")

    mailing = scheduler.add(
        lambda: current_run().each(range(9000), send, in_doubt=in_doubt), name="m"
    )
    cleanup = scheduler.add(delete_old_files(disk / "uploads", older_than="1ms"), cron="@daily")
    mailing.schedule()
    for _ in range(20):
        scheduler.run_due()
        clock.move(minutes=2)
    assert 2000 < len(sent) < 9000
    time.sleep(0.01)
    cleanup.run_now()
    wait_for(lambda: (clock.move(minutes=2), scheduler.run_due(), "ok" in outcomes(mailing))[-1])
    assert outcomes(cleanup) == ["ok"]
    assert sent == list(range(9000))
    assert not {"failed", "in_doubt"} & set(kinds(problems))
