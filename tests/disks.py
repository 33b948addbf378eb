"""Real file systems that are small enough to fill."""

import os
import shutil
import subprocess
from contextlib import suppress

from support import require


def small_disk(tmp_path, mount, kind):
    """It has an empty folder, `uploads`."""
    disk = tmp_path / "disk"
    if kind == "tmpfs":
        mount(disk, "-t", "tmpfs", "-o", "size=3m,nr_inodes=100", "tmpfs")
    else:
        require(os.geteuid() == 0 and shutil.which("mkfs.ext4"), "root and mkfs.ext4")
        subprocess.run(["mkfs.ext4", "-qm0", "-N99", tmp_path / "image", "6M"], check=True)
        mount(disk, "-o", "loop", tmp_path / "image")
    (disk / "uploads").mkdir()
    return disk


def fill(folder):
    for size in (1 << 16, 1):
        with suppress(OSError), open(folder / f"filler{size}", "wb", buffering=0) as file:
            while file.write(bytes(size)):
                pass
    with suppress(OSError):  # and the inodes
        for number in range(10_000):
            (folder / f"empty{number}").touch()
