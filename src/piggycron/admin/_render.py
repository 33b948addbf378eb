"""Templates and static files into responses."""

from __future__ import annotations

import functools
import json
from contextlib import suppress
from hashlib import blake2b
from importlib import resources
from typing import Any
from urllib.parse import urlencode

import jinja2
from werkzeug.wrappers import Response

from .._model import values
from .._model.durations import describe_duration
from .._model.records import Schedule
from .._model.text import summarise
from . import _plans, _words

_STATIC = {"style.css": "text/css", "refresh.js": "text/javascript", "icon.svg": "image/svg+xml"}
# Nothing is inline, so the page also works under a site's own `default-src 'self'`.
_POLICY = (
    "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
)
HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": _POLICY,
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


def link(**query: object) -> str:
    """The page's URLs differ only in the query, so it works under any prefix."""
    return f"?{urlencode({name: value for name, value in query.items() if value is not None})}"


@functools.cache
def _read_static(name: str) -> bytes:
    return (resources.files(__package__) / "static" / name).read_bytes()


@functools.cache
def _static_link(name: str) -> str:
    return link(static=name, v=blake2b(_read_static(name), digest_size=4).hexdigest())


def static_file(name: str | None) -> Response | None:
    """These hold nothing of the site's, and a refusal needs them too, so anyone may have them."""
    if name not in _STATIC:
        return None
    # Private, since a shared cache that ignores queries would take this for the page.
    headers = {**HEADERS, "Cache-Control": "private, max-age=31536000"}
    return Response(_read_static(name), mimetype=_STATIC[name], headers=headers)


def _value(text: str | None, limit: int = 300, indent: int | None = None) -> str:
    """Stored arguments or a result, for people to read."""
    text = "" if text in (None, "{}", "null") else str(text)
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        text = json.dumps(values.decode(text), ensure_ascii=False, default=str, indent=indent)
    return text if len(text) <= limit else f"{text[:limit]}… ({len(text):,} characters in all)"


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(
    duration=lambda seconds: "" if seconds is None else describe_duration(seconds, parts=2),
    thousands="{:,}".format,
    value=_value,
    gist=summarise,
    rule=lambda row: Schedule.of(row).schedule,
)
_templates.globals.update(link=link, static=_static_link, words=_words, plans=_plans)


def render(template: str, code: int = 200, /, **facts: Any) -> Response:
    html = _templates.get_template(template).render(facts)
    body = html.encode(errors="backslashreplace")
    return Response(body, code, mimetype="text/html", headers=HEADERS)


def message(code: int, title: str, text: str, **more: Any) -> Response:
    return render("message.html", code, title=title, text=text, **more)
