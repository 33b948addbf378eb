"""Measure piggycron and its peers in one run. `make bench ARGS="gate jobs"` picks sections."""

import compileall
import os
import platform
import sqlite3
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))  # the tests' servers

import bulk
import django_tasks_latency
import jobs
import requests_and_memory
import sweep
import wide

import piggycron

SECTIONS = {
    "gate": requests_and_memory.gate,
    "startup": requests_and_memory.startup,
    "memory": requests_and_memory.memory,
    "latency": requests_and_memory.latency,
    "backlog": requests_and_memory.backlog,
    "jobs": jobs.throughput,
    "bulk": bulk.against_huey,
    "dbos": bulk.against_dbos,
    "parallel": bulk.parallel,
    "contention": bulk.contention,
    "million": bulk.million,
    "features": bulk.features,
    "django": django_tasks_latency.latency,
    "sweep": sweep.sweep,
    "wide": wide.wide,
}

compileall.compile_dir(piggycron.__path__[0], quiet=1)  # as pip does on installing
print(
    f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, "
    f"SQLite {sqlite3.sqlite_version}"
)
for name in sys.argv[1:] or SECTIONS:
    print(f"\n{name}", flush=True)
    with tempfile.TemporaryDirectory(prefix="pc-") as folder:
        SECTIONS[name](Path(folder))
