"""Read a child's output in bounded time and memory."""

from __future__ import annotations

import os
import selectors
import time
from collections.abc import Callable
from typing import IO

_KEPT = 4000


def read_tail(
    pipe: IO[bytes],
    deadline: float,
    *,
    until: bytes | None = None,
    exited: Callable[[], bool] = bool,
) -> tuple[bytes, bool]:
    """The end of the output, and whether it ended before the monotonic `deadline`.

    `exited` tells that the writer is gone, though something it started may hold the pipe open.
    """
    tail = b""
    with selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        while (left := deadline - time.monotonic()) > 0:
            gone = exited()
            if selector.select(0 if gone else min(left, 0.1)):
                chunk = os.read(pipe.fileno(), 1 << 20)
                tail = (tail + chunk)[-_KEPT:]
                gone = gone or not chunk or (until is not None and until in tail)
            if gone:
                return tail, True
    return tail, False
