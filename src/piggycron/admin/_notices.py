"""A notice travels in a signed cookie from an action to the next page, and is shown once."""

from __future__ import annotations

from urllib.parse import quote, unquote

from werkzeug.wrappers import Request, Response

from ._visitors import NOTICE_COOKIE, is_same, set_cookie, sign
from ._words import Phrase

_LONGEST = 3500  # of the 4,096 bytes that a cookie may have
_SECONDS = 60


def leave(request: Request, response: Response, secret: str, text: str, *, is_done: bool) -> None:
    body = f"{int(is_done)}{quote(text)[:_LONGEST]}"
    value = f"{sign(secret, 'notice', body)}.{body}"
    set_cookie(request, response, NOTICE_COOKIE, value, max_age=_SECONDS)


def read(request: Request, secret: str) -> Phrase | None:
    signature, _, body = request.cookies.get(NOTICE_COOKIE, "").partition(".")
    # A page that updates itself must not take the notice that another tab is about to show.
    if "Piggycron-Refresh" in request.headers or not is_same(
        signature, sign(secret, "notice", body)
    ):
        return None
    return Phrase(unquote(body[1:]), "good" if body[0] == "1" else "warn")


def forget(response: Response) -> None:
    response.delete_cookie(NOTICE_COOKIE)
