"""A cleanup sweep, against find and a pathlib loop."""

import os
import subprocess
import time
from functools import partial

from measure import medians, seconds, show

from piggycron import Scheduler
from piggycron.tasks import delete_old_files


def plant(root, count, width):
    for number in range(count):
        folder = f"{root}/{number // width}"
        if number % width == 0:
            os.makedirs(folder, exist_ok=True)
        os.close(os.open(f"{folder}/upload-{number}.jpg", os.O_CREAT))


def rglob(root, age):
    cutoff = time.time() - age
    for path in root.rglob("*"):
        if path.is_file() and path.stat().st_mtime < cutoff:
            path.unlink()


def find(root, age):
    older = ["!", "-newermt", f"@{time.time() - age}"]
    subprocess.run(["find", root, "-xdev", "-type", "f", *older, "-delete"], check=True)


def ours(root, age):
    """As a task, so that its steps are paid for."""
    scheduler = Scheduler(root.with_name(f"store{time.time_ns()}"))
    scheduler.add(delete_old_files(root, older_than=f"{age}s"), every="1h")
    assert scheduler.run_due()[0].outcome == "ok"


def compare(what, count, rounds, root, age, prepare=bool):
    def timed(contender):
        prepare()
        return seconds(partial(contender, root, age))

    took = medians(rounds, **{c.__name__: partial(timed, c) for c in (ours, find, rglob)})
    show(
        what,
        f"{took['ours'] / count * 1e6:.2f} us/file",
        f"{took['ours'] / took['find']:.2f}x the time of find",
        f"{took['rglob'] / took['ours']:.1f}x faster than rglob",
    )


def sweep(folder):
    for count, width in ((100_000, 100), (100_000, 100_000), (1_000_000, 1000)):
        root = folder / f"{count}-{width}"
        plant(root, count, width)
        compare(f"{count:,} files, {width:,} a folder, none old", count, 5, root, 86400)
    root = folder / "old"
    replant = lambda: (plant(root, 50_000, 1000), time.sleep(0.1))  # noqa: E731
    compare("50,000 files, 1,000 a folder, all old", 50_000, 3, root, 0.05, replant)
