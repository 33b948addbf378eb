"""Read from other processes without waiting for ever."""

from __future__ import annotations

import codecs
import io
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence

_CHUNK = 1 << 16
_MOST_CHUNKS_IN_A_PIPE = 16

if sys.platform == "win32":
    import _winapi
    import msvcrt

    def readable(pipes: Sequence[int], seconds: float) -> list[int]:
        """Windows cannot wait for a pipe, so this asks again and again."""
        began = time.monotonic()
        while not (ready := list(filter(_has_news, pipes))):
            if (waited := time.monotonic() - began) >= seconds:
                break
            time.sleep(0.001 + min(waited / 10, 0.02))
        return ready

    def _has_news(pipe: int) -> bool:
        try:
            return _winapi.PeekNamedPipe(msvcrt.get_osfhandle(pipe))[0] != 0
        except BrokenPipeError:
            return True
else:
    import selectors

    def readable(pipes: Sequence[int], seconds: float) -> list[int]:
        """Those that hold data or have ended, once there is one or the time is up."""
        with selectors.DefaultSelector() as selector:
            for pipe in pipes:
                selector.register(pipe, selectors.EVENT_READ)
            return [key.fd for key, _ in selector.select(seconds)]


def read(pipe: int) -> bytes:
    return os.read(pipe, _CHUNK)


def drain(pipe: int) -> Iterator[bytes]:
    """What the pipe holds now. This ends even if someone keeps writing."""
    for _ in range(_MOST_CHUNKS_IN_A_PIPE):
        if not (readable([pipe], 0) and (chunk := read(pipe))):
            return
        yield chunk


def follow(pipe: int, is_over: Callable[[], bool]) -> Iterator[bytes]:
    """Output as it comes, and b"" for each quiet moment, until the pipe ends or `is_over()`."""
    while not is_over():
        if not readable([pipe], 0.1):
            yield b""
        elif chunk := read(pipe):
            yield chunk
        else:
            return
    yield from drain(pipe)


def write(pipe: int, data: bytes) -> None:
    while data:
        data = data[os.write(pipe, data) :]


def text_decoder() -> io.IncrementalNewlineDecoder:
    """For output that comes in pieces. It gives every line the same ending."""
    # No program says which code page it writes in, so other bytes are spelt out, not guessed at.
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    return io.IncrementalNewlineDecoder(decoder, True)
