"""A cleanup sweep, against find and a pathlib loop, and its memory."""

import os
import shutil
import subprocess
import sys
import time
from functools import partial

from measure import medians, seconds, show

from piggycron import Scheduler
from piggycron.tasks import delete_old_files

SIZE = 1000
DAY = 86400

MEMORY = """
import sys
from piggycron import Scheduler
from piggycron.tasks import delete_old_files
scheduler = Scheduler(f"{sys.argv[1]}-store-{sys.argv[2]}")
rules = {"older_than": "1d", "max_size": sys.argv[2], "min_age": "1ms"}
scheduler.add(delete_old_files(sys.argv[1], **rules), every="1h")
def peak():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
before = peak()
assert scheduler.run_due()[0].outcome == "ok"
print(before, peak())
"""


def plant(root, count, width):
    for number in range(count):
        folder = f"{root}/{number // width}"
        if number % width == 0:
            os.makedirs(folder, exist_ok=True)
        descriptor = os.open(f"{folder}/upload-{number}.jpg", os.O_CREAT | os.O_WRONLY)
        os.ftruncate(descriptor, SIZE)  # sparse, so that a million need no disk
        os.close(descriptor)


def rglob(root, age):
    cutoff = time.time() - age
    for path in root.rglob("*"):
        if path.is_file() and path.stat().st_mtime < cutoff:
            path.unlink()


def find(root, age):
    older = ["!", "-newermt", f"@{time.time() - age}"]
    subprocess.run(["find", root, "-xdev", "-type", "f", *older, "-delete"], check=True)


def ours(root, age, **rules):
    """As a task, so that its steps are paid for."""
    scheduler = Scheduler(root.with_name(f"store{time.time_ns()}"))
    scheduler.add(delete_old_files(root, older_than=f"{age}s", **rules), every="1h")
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


def compare_capped(what, count, rounds, root, take, prepare=bool):
    """find only looks at each file, and deletes as many, with no sorting."""
    sizes = iter(range(count - take, 0, -take))

    def capped():
        prepare()
        files = count - take if prepare is not bool else next(sizes)
        return seconds(partial(ours, root, DAY, max_size=f"{files * SIZE} B", min_age="1ms"))

    def plain():
        middle = prepare()
        return seconds(partial(find, root, time.time() - middle if middle else DAY))

    took = medians(rounds, ours=capped, find=plain)
    show(
        what,
        f"{took['ours'] / count * 1e6:.2f} us/file",
        f"{took['ours'] / took['find']:.2f}x the time of find",
    )


def memory(what, root, files):
    command = [sys.executable, "-c", MEMORY, root, f"{files * SIZE} B"]
    before, peak = map(int, subprocess.check_output(command).split())
    show(what, f"{(peak - before) / 1024:.1f} MB", f"{peak / 1024:.1f} MB for the whole process")


def sweep(folder):
    for count, width in ((50_000, 1), (100_000, 100), (100_000, 100_000), (1_000_000, 1000)):
        root = folder / f"{count}-{width}"
        plant(root, count, width)
        compare(f"{count:,} files, {width:,} a folder, none old", count, 5, root, DAY)
        compare_capped("  with max_size, and 100 over it", count, 5, root, 100)
    memory("  memory with max_size, and a tenth over it", root, 900_000)
    root = folder / "old"
    replant = lambda: (plant(root, 50_000, 1000), time.sleep(0.1))  # noqa: E731
    compare("50,000 files, 1,000 a folder, all old", 50_000, 3, root, 0.05, replant)

    def plant_with_backup():
        plant(root, 50_000, 1000)
        shutil.copytree(root, folder / f"backup{time.time_ns()}", copy_function=os.link)
        time.sleep(0.1)

    compare("  each with a hard link in a backup", 50_000, 3, root, 0.05, plant_with_backup)

    def plant_two_halves():
        shutil.rmtree(root)
        plant(root / "older", 25_000, 1000)
        time.sleep(0.05)
        middle = time.time()
        time.sleep(0.05)
        plant(root / "newer", 25_000, 1000)
        time.sleep(0.05)
        return middle

    compare_capped("  with max_size, and half over it", 50_000, 3, root, 25_000, plant_two_halves)
