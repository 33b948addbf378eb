"""Nothing imports this at the start."""

import os

from .api import note, task


@task
def rare():
    return os.getpid()


def plain():
    note("called")
