"""A nightly download, unzip and import. A retry or a new worker skips the finished steps.

PRICES_URL=https://example.org/prices.zip piggycron --app examples.nightly_import run prices
"""

import csv
import os
import shutil
import sqlite3
import urllib.request
import zipfile
from contextlib import closing
from pathlib import Path

from piggycron import Scheduler, current_run

VAR = Path(os.environ.get("PRICES_VAR", Path(__file__).resolve().parent / "var"))

scheduler = Scheduler(VAR / "import")


def download(url):
    archive = VAR / "prices.zip"
    with urllib.request.urlopen(url, timeout=60) as response, archive.open("wb") as file:
        shutil.copyfileobj(response, file)
    return str(archive)


def unzip(archive):
    with zipfile.ZipFile(archive) as files:
        return files.extract("prices.csv", VAR)


def load(table):
    # One transaction, so a step that is killed half-way can simply be done again.
    with closing(sqlite3.connect(VAR / "shop.db")) as db, db, open(table, newline="") as file:
        db.execute("CREATE TABLE IF NOT EXISTS prices (sku TEXT PRIMARY KEY, cents INTEGER)")
        return db.executemany("REPLACE INTO prices VALUES (?, ?)", csv.reader(file)).rowcount


@scheduler.task(cron="30 2 * * *", retries=3, retry_delay="5 min", timeout="30 min", expires="4h")
def prices():
    run = current_run()
    archive = run.step("download", download, os.environ["PRICES_URL"])
    table = run.step("unzip", unzip, archive)
    return f"{run.step('import', load, table)} prices"
