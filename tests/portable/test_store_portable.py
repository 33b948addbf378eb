"""The folder store after a kill in the middle of a write."""

from support import python

from piggycron import Scheduler

KILLED_WRITER = """
    import os, sqlite3, sys
    db = sqlite3.connect(os.path.join(sys.argv[1], "piggycron.sqlite3"), isolation_level=None)
    db.executescript("PRAGMA journal_mode = PERSIST; PRAGMA cache_size = 1; BEGIN")
    db.execute("UPDATE piggycron_v2_jobs SET state = 'failed'")
    os._exit(1)
"""
READER = """
    import sys
    from piggycron import Scheduler
    print(len(Scheduler(sys.argv[1]).add(print, name="task").jobs(limit=5000)))
"""


def test_a_new_process_recovers_it_beside_an_idle_one_and_keeps_the_journal(tmp_path):
    idle = Scheduler(tmp_path)
    idle.add(print, name="task").schedule_many([{}] * 2000)
    python(KILLED_WRITER, tmp_path)
    journal = tmp_path / "piggycron.sqlite3-journal"
    assert journal.read_bytes()[:8] != bytes(8)  # there is something to roll back
    assert python(READER, tmp_path).stdout == "2000\n"
    assert journal.exists()
    idle.stop()
