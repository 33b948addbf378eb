"""How a command is told to stop, and how it makes sure that it does."""

from __future__ import annotations

import signal
import sys

if sys.platform == "win32":
    import os
    import threading

    STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGBREAK)

    def die_after(seconds: int) -> None:
        timer = threading.Timer(seconds, os._exit, [1])
        timer.daemon = True
        timer.start()
else:
    STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

    def die_after(seconds: int) -> None:
        signal.alarm(seconds)
