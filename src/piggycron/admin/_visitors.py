"""Who is at the page, and whether a form came from the page that their browser was given."""

from __future__ import annotations

import hmac
import secrets
import time
from collections.abc import MutableMapping
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

from werkzeug.wrappers import Request, Response

from ._render import message

SESSION_COOKIE = "piggycron_session"
NOTICE_COOKIE = "piggycron_notice"
OLD_FORM = (
    "This form belongs to an earlier login or to another browser, or your browser refuses this "
    "site's cookies. Open the page again, and repeat what you wanted to do."
)

_NOT_THE_LOGIN = (SESSION_COOKIE, NOTICE_COOKIE, "_flashes", "csrf_token")
_SIGNATURE_LENGTH = 32


class Visitor(Protocol):
    """Someone who has been let in."""

    name: str
    may_act: bool
    admin_url: str | None
    """The site's own admin pages, to link back to."""

    def form_fields(self, secret: str) -> dict[str, str]:
        """The hidden fields that prove a form to be theirs."""

    def refuse_form(self, secret: str) -> Response | None:
        """The answer to a POST that must not be carried out."""


class SiteSession(NamedTuple):
    """A framework's session, whose cookie may change while its contents do not."""

    contents: MutableMapping[str, Any]
    cookie: str


def sign(secret: str, *parts: object) -> str:
    return hmac.new(secret.encode(), ascii(parts).encode(), "sha256").hexdigest()[
        :_SIGNATURE_LENGTH
    ]


def is_same(given: str, wanted: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), wanted.encode())


def set_cookie(request: Request, response: Response, name: str, value: str, **more: Any) -> None:
    response.set_cookie(
        name, value, secure=request.is_secure, httponly=True, samesite="Lax", **more
    )


class Browser:
    """A token has two halves: one for the browser session and the user, and one for the login.

    Where the site does not name its user, any change of its cookies may be a new login.
    """

    may_act = True
    admin_url: str | None = None

    def __init__(self, request: Request, user: object, session: SiteSession | None) -> None:
        self._request = request
        self._id = request.cookies.get(SESSION_COOKIE) or secrets.token_hex(16)
        login: dict[str, Any] = dict(request.cookies)
        if session is not None:
            self._id = session.contents.setdefault(SESSION_COOKIE, secrets.token_hex(16))
            login[session.cookie] = _without_noise(session.contents)
        self._needs_cookie = session is None and not request.cookies.get(SESSION_COOKIE)
        credentials = request.authorization
        self._login = None if user else (_without_noise(login), credentials and credentials.token)
        # HTTP authentication gives a name, but it may be one password in front of many logins.
        user = user or request.remote_user or (credentials and credentials.get("username"))
        self._user = str(user or "")
        self.name = self._user[:150] or f"someone at {request.remote_addr or 'an unknown address'}"

    def remember(self, response: Response) -> None:
        if self._needs_cookie:
            set_cookie(self._request, response, SESSION_COOKIE, self._id)

    def form_fields(self, secret: str) -> dict[str, str]:
        return {"token": self._token(secret, self._login)}

    def _token(self, secret: str, login: object) -> str:
        return sign(secret, "form", self._id, self._user) + sign(secret, "login", self._id, login)

    def refuse_form(self, secret: str) -> Response | None:
        if reason := _why_foreign(self._request):
            return message(403, "Nothing was done", reason)
        form, minute = self._request.form, int(time.time() // 60)
        given, half = form.get("token", ""), _SIGNATURE_LENGTH
        tokens = [self._token(secret, login) for login in (self._login, minute, minute - 1)]
        if any(is_same(given, token) for token in tokens):
            return None
        if not is_same(given[:half], tokens[0][:half]):
            return message(403, "Nothing was done", OLD_FORM)
        # Some sites change a cookie at every request, so a short-lived token lets them through.
        text = "This site's cookies have changed since that page was loaded, as after a new login."
        return message(403, "Nothing was done", text, again={**form.to_dict(), "token": tokens[1]})


def _without_noise(values: MutableMapping[str, Any]) -> list[tuple[str, str]]:
    return sorted((str(k), repr(v)) for k, v in values.items() if k not in _NOT_THE_LOGIN)


def _why_foreign(request: Request) -> str | None:
    headers = request.headers
    if "Sec-Fetch-Site" in headers:
        is_ours = headers["Sec-Fetch-Site"] == "same-origin"
        return None if is_ours else "This form was sent from another site."
    # Over plain HTTP, browsers send only this.
    if (origin := headers.get("Origin")) is None:
        return None
    hosts = {request.host, *map(str.strip, headers.get("X-Forwarded-Host", "").split(","))}
    try:
        url = urlsplit(origin)
    except ValueError:
        url = urlsplit("")
    # Proxies often pass the host on without its port.
    if url.hostname and {url.netloc, url.hostname} & {host.lower() for host in hosts}:
        return None
    return (
        f"This form was sent from {origin[:200]}, but the request reached the site as "
        f"{request.host}. If the first is this site's address, a proxy is rewriting the Host "
        "header: have it keep Host or set X-Forwarded-Host, or use HTTPS."
    )
