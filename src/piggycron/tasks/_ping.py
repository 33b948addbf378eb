"""`ping`."""

from __future__ import annotations

from collections.abc import Callable

from .._model.durations import Duration, parse_duration
from .._model.text import check_url
from .._system.testruns import PRETENDED, is_pretending


def ping(url: str, *, timeout: Duration = "10s") -> Callable[[], str]:
    """GET a URL, to keep a site awake or to check in with a monitor. Only 2xx is a success."""
    from urllib.parse import urlsplit

    seconds = parse_duration("timeout", timeout)
    # Only the host is ever shown: the path of a monitor's URL is its password.
    parts = urlsplit(check_url("url", str(url)))

    def ping() -> str:
        from .._system.http import get_status

        if is_pretending():
            return PRETENDED
        status = get_status(parts, seconds)
        if not 200 <= status < 300:
            hint = "; use the URL that it redirects to" if 300 <= status < 400 else ""
            raise ConnectionError(f"{parts.hostname} answered {status}{hint}")
        return f"{parts.hostname} answered {status}"

    return ping
