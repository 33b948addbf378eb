"""A ready `on_problem` that sends mail."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from ._model.records import Problem
from ._model.text import storable
from ._system.log import logger
from ._system.testruns import test_run

_TIMEOUT = 30.0
_PORTS = {"smtp": 587, "smtps": 465}
_LOCAL = ("localhost", "127.0.0.1", "::1")
_SHAPE = (
    "smtp must be a URL like smtp://user:password@host:587 or smtps://user:password@host:465; "
    "its only option is ?tls=off"
)


class _Server(NamedTuple):
    scheme: str
    host: str
    port: int
    user: str
    password: str
    is_plain: bool


def email_problems(to: str | Iterable[str], *, sender: str, smtp: str) -> Callable[[Problem], None]:
    """Mail each problem. TLS is verified, and needed unless the server is this machine's own."""
    recipients = _addresses("to", to)
    [origin, *others] = _addresses("sender", sender)
    if others:
        raise ValueError("sender must be one address")
    server = _parse(smtp)

    def email_problems(problem: Problem) -> None:
        if not (test_run.sandboxes or test_run.is_active()):
            _send(server, origin, recipients, problem)

    return email_problems


def _addresses(option: str, given: object) -> list[str]:
    from email.utils import formataddr, getaddresses

    texts: list[Any] = list(given) if isinstance(given, list | tuple | set) else [given]
    pairs = []
    if all(isinstance(text, str) and text.strip().isprintable() for text in texts):
        pairs = getaddresses([text.replace(";", ",").strip(", \r\n") for text in texts])
    if not pairs or not all(re.fullmatch(r"[^@\s]+@[^@\s]+", address) for _, address in pairs):
        raise ValueError(f"{option}={given!r:.120} must be an address such as 'me@example.org'")
    if not all(address.isascii() for _, address in pairs):
        raise ValueError(
            f"{option}={given!r:.120} has a letter beyond ASCII in an address; "
            "write such a domain in its form that starts with xn--"
        )
    return [formataddr(pair) for pair in pairs]


def _parse(smtp: object) -> _Server:
    from urllib.parse import unquote, urlsplit

    scheme, _, rest = str(smtp).strip().partition("://")
    login, _, address = rest.rpartition("@")  # so that a pasted password may hold any sign
    user, _, password = map(unquote, login.partition(":"))
    if not f"{user}{password}".isascii():
        raise ValueError("smtp has a login with a letter beyond ASCII, which smtplib cannot send")
    scheme = scheme.lower()
    with suppress(ValueError):
        url = urlsplit(f"//{address}")
        is_plain = (scheme, url.query) == ("smtp", "tls=off")
        if (
            scheme in _PORTS
            and url.hostname
            and url.path in ("", "/")
            and (is_plain or not url.query)
        ):
            usual = 25 if scheme == "smtp" and url.hostname in _LOCAL else _PORTS[scheme]
            port = url.port or usual
            # On this port TLS comes first, whatever the scheme says.
            return _Server(
                "smtps" if port == 465 else scheme, url.hostname, port, user, password, is_plain
            )
    raise ValueError(_SHAPE)


def _send(server: _Server, sender: str, recipients: list[str], problem: Problem) -> None:
    import smtplib
    import ssl
    from email.message import EmailMessage
    from email.utils import formatdate, make_msgid

    message = EmailMessage()
    message["From"], message["To"] = sender, ", ".join(recipients)
    # Text that looks encoded would be decoded, line breaks and all.
    message["Subject"] = f"[piggycron] {problem}"[:200].replace("=?", "= ?")
    message["Date"], message["Message-ID"] = formatdate(), make_msgid(domain="piggycron.invalid")
    message.set_content(
        storable(f"{problem}\n\n{problem.detail}\n", 20_000), cte="quoted-printable"
    )
    context = ssl.create_default_context()
    client = (
        smtplib.SMTP_SSL(server.host, server.port, timeout=_TIMEOUT, context=context)
        if server.scheme == "smtps"
        else smtplib.SMTP(server.host, server.port, timeout=_TIMEOUT)
    )
    try:
        client.ehlo()
        if server.scheme == "smtp" and not server.is_plain:
            if client.has_extn("starttls"):
                client.starttls(context=context)
            elif server.user or server.host not in _LOCAL:
                raise ConnectionError(f"{server.host} offers no TLS; add ?tls=off to send without")
        if server.user:
            client.login(server.user, server.password)
        if refused := client.send_message(message):
            logger().warning("the mail about a problem was refused for: %r", refused)
        with suppress(OSError):  # the mail is sent, so it must not be tried again
            client.quit()
    finally:
        client.close()
