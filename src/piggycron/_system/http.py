"""A GET with one deadline for the whole answer. urllib's timeout restarts at every byte."""

from __future__ import annotations

import base64
import http.client
import io
import socket
import time
import urllib.request
from typing import Any
from urllib.parse import SplitResult, quote, unquote


def get_status(url: SplitResult, seconds: float) -> int:
    deadline = time.monotonic() + seconds

    class Response(http.client.HTTPResponse):
        def __init__(self, sock: socket.socket, *args: Any, **kwargs: Any) -> None:
            super().__init__(sock, *args, **kwargs)
            self.fp = io.BufferedReader(_Hurried(self.fp.detach(), sock, deadline))

        def begin(self) -> None:
            """http.client passes over 100 alone, and takes 102 or 103 for the answer."""
            super().begin()
            while http.client.SWITCHING_PROTOCOLS < self.status < http.client.OK:
                self.headers = None  # type: ignore[assignment]
                super().begin()

    class Handler(urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
        def do_open(self, http_class: Any, req: Any, **options: Any) -> Any:
            hurried: Any = type("Connection", (http_class,), {"response_class": Response})
            return super().do_open(hurried, req, **options)

    opener = urllib.request.OpenerDirector()  # with no handler for redirects
    opener.add_handler(urllib.request.ProxyHandler())
    opener.add_handler(Handler())
    login, _, host = url.netloc.rpartition("@")
    path = quote(url._replace(scheme="", netloc="").geturl(), safe="%/:?#[]@!$&'()*+,;=")
    request = urllib.request.Request(f"{url.scheme}://{host}{path}")
    request.add_header("User-Agent", "piggycron")
    if login:
        token = base64.b64encode(unquote(login).encode()).decode()
        request.add_header("Authorization", f"Basic {token}")
    try:
        with opener.open(request, timeout=seconds) as response:
            return int(response.status)
    except (OSError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        raise ConnectionError(f"no answer from {url.hostname}: {cause}") from None


class _Hurried(io.RawIOBase):
    def __init__(self, raw: io.RawIOBase, sock: socket.socket, deadline: float) -> None:
        self._raw, self._sock, self._deadline = raw, sock, deadline

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        self._sock.settimeout(left)
        return self._raw.readinto(buffer)

    def close(self) -> None:
        self._raw.close()
        super().close()
