"""A database URL as hosts hand it out, taken apart so that its password is never shown."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from .._model.text import suggest
from .tls import TLS_OPTIONS, parse_tls, plain_name

_ENGINES = {
    **dict.fromkeys(("postgresql", "postgres", "pgsql", "psql", "postgis"), "postgresql"),
    **dict.fromkeys(("timescale", "timescalegis"), "postgresql"),
    **dict.fromkeys(("mysql", "mysql2", "mariadb", "mysqlgis", "mysql-connector"), "mysql"),
}
_OURS = "user username password passwd host port prefix currentschema schema searchpath"
# These set up the site's own pool or ORM, and say nothing about how to reach the database.
_IGNORED = (
    "connmaxage connhealthchecks atomicrequests disableserversidecursors autocommit reconnect "
    "autoreconnect pool poolsize pooltimeout connectionlimit pgbouncer supa preparethreshold "
    "charset collation encoding clientencoding characterencoding useunicode binaryprefix sqlmode "
    "servertimezone parsetime allowpublickeyretrieval localinfile"
)
_DRIVER_OPTIONS: dict[str, dict[str, Callable[[str], object]]] = {
    "postgresql": {
        **dict.fromkeys(
            [
                "hostaddr",
                "dbname",
                "passfile",
                "service",
                "options",
                "application_name",
                "fallback_application_name",
                "channel_binding",
                "require_auth",
                "target_session_attrs",
                "load_balance_hosts",
                "sslnegotiation",
                "sslcompression",
                "sslcertmode",
                "sslcrl",
                "sslcrldir",
                "sslsni",
                "ssl_min_protocol_version",
                "ssl_max_protocol_version",
                "requirepeer",
                "gssencmode",
                "krbsrvname",
                "gsslib",
                "gssdelegation",
            ],
            str,
        ),
        **dict.fromkeys(
            [
                "connect_timeout",
                "keepalives",
                "keepalives_idle",
                "keepalives_interval",
                "keepalives_count",
                "tcp_user_timeout",
            ],
            int,
        ),
    },
    "mysql": {
        **dict.fromkeys(
            [
                "unix_socket",
                "bind_address",
                "init_command",
                "program_name",
                "read_default_file",
                "read_default_group",
            ],
            str,
        ),
        **dict.fromkeys(
            [
                "connect_timeout",
                "read_timeout",
                "write_timeout",
                "max_allowed_packet",
                "client_flag",
            ],
            int,
        ),
    },
}
_ALIASES = {"socket": "unixsocket", "socketpath": "unixsocket"}
_ADDRESS = r"(?:\[(?P<ipv6>[\w:.%]+)\]|(?P<host>[\w.,%-]*))(?::(?P<port>\d{0,5}))?"
_SHAPE = (
    "store must be an absolute path, or a URL like postgresql://user:password@host:port/database "
    "or mysql://user:password@host:port/database"
)


class _Parts(NamedTuple):
    login: str
    host: str
    port: str
    database: str
    query: list[tuple[str, str]]


class DatabaseURL:
    def __init__(self, url: str) -> None:
        scheme, _, rest = url.strip().removeprefix("jdbc:").partition("://")
        self.engine = _ENGINES.get(scheme.lower().partition("+")[0], "")
        if not self.engine or len(url) > 4000:
            raise ValueError(_SHAPE)
        self._driver_names = {plain_name(name): name for name in _DRIVER_OPTIONS[self.engine]}
        parts = self._split(rest)
        self._check_names(parts.query)
        given = {plain_name(name): value for name, value in parts.query}
        user, _, password = map(unquote, parts.login.partition(":"))
        self.user = user or given.get("user") or given.get("username") or None
        self.password = given.get("password") or given.get("passwd") or password
        self.host = given.get("host") or parts.host or None
        port = given.get("port") or parts.port
        self.port = _convert("port", port, int) if port else None
        self.database = parts.database
        self.schema = given.get("currentschema") or given.get("schema") or given.get("searchpath")
        if self.schema and self.engine == "mysql":
            raise ValueError("MySQL has no schemas; to keep sites apart give the store a prefix=")
        self.prefix = given.get("prefix", "piggycron_")
        if not re.fullmatch(r"[a-z_][a-z0-9_]{0,29}", self.prefix):
            raise ValueError(
                "the store's prefix= must be 1 to 30 lower-case letters, digits and underscores, "
                "and not start with a digit"
            )
        self.tls = parse_tls({n: v for n, v in parts.query if plain_name(n) in TLS_OPTIONS})
        self.options = {
            name: _convert(name, value, _DRIVER_OPTIONS[self.engine][name])
            for plain, value in given.items()
            if (name := self._driver_names.get(_ALIASES.get(plain, plain)))
        }
        self._secrets = [text for text in (self.password, password, self.tls.key_password) if text]

    def _split(self, rest: str) -> _Parts:
        """A pasted password may hold any sign, so one of the "@" may end a login that has some."""
        standard = _read(rest)
        if standard and (not standard.query or self._is_known(standard.query[0][0])):
            return standard
        for at in reversed([at for at, sign in enumerate(rest) if sign == "@"]):
            is_login = not re.search(r"[/?]", rest[:at].partition(":")[0])
            if is_login and (parts := _read(f"{quote(rest[:at], safe=':%')}{rest[at:]}")):
                return parts
        if standard is None:
            raise ValueError(_SHAPE)
        return standard

    def _is_known(self, option: str) -> bool:
        name = plain_name(option)
        known = {*_OURS.split(), *_IGNORED.split(), *TLS_OPTIONS, *self._driver_names}
        return _ALIASES.get(name, name) in known

    def _check_names(self, query: list[tuple[str, str]]) -> None:
        after_password = False
        for name, _ in query:
            if self._is_known(name):
                after_password |= "passw" in name.lower()
            elif after_password or not re.fullmatch(r"[\w-]{1,40}", name):  # it may be a part of it
                raise ValueError(
                    "the store's URL has an unknown option; in a password there, write & as %26"
                )
            else:
                hint = suggest(name, [*_DRIVER_OPTIONS[self.engine], "sslmode", "ssl_ca", "prefix"])
                raise ValueError(f"the store's option {name!r} is not supported.{hint}")

    def __repr__(self) -> str:
        port = f":{self.port}" if self.port else ""
        prefix = "" if self.prefix == "piggycron_" else f"?prefix={self.prefix}"
        return f"{self.engine}://{self.host or ''}{port}/{self.database}{prefix}"

    def scrub(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text


def _read(rest: str) -> _Parts | None:
    with suppress(ValueError):
        url = urlsplit(f"//{rest}", allow_fragments=False)
        login, _, address = url.netloc.rpartition("@")
        place = re.fullmatch(_ADDRESS, address)
        if place and re.fullmatch(r"/[^/@&;=:#]+/?", url.path):
            # A plus stands for a space only in `options`, where the hosts write it so.
            query = parse_qsl(url.query.replace("+", "%2B"), keep_blank_values=True)
            query = [(n, v.replace("+", " ") if n == "options" else v) for n, v in query]
            host, database = unquote(place["ipv6"] or place["host"]), unquote(url.path.strip("/"))
            return _Parts(login, host, place["port"] or "", database, query)
    return None


def _convert(name: str, value: str, kind: Callable[[str], object]) -> object:
    try:
        return kind(value)
    except ValueError:
        raise ValueError(f"the store's option {name} must be a whole number") from None
