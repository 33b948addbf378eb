"""A database URL's TLS options, in the spellings of the drivers, frameworks and hosts."""

from __future__ import annotations

from typing import NamedTuple

_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_MODE_WORDS = {
    **{mode.replace("-", ""): mode for mode in _MODES},
    "disabled": "disable",
    "preferred": "prefer",
    "required": "require",
    "noverify": "require",
    "skipverify": "require",
    "verifyidentity": "verify-full",
    '{"rejectunauthorized":true}': "verify-full",
    '{"rejectunauthorized":false}': "require",
}
_SWITCH_WORDS = {
    **dict.fromkeys(("1", "true", "yes", "on", "strict"), True),
    **dict.fromkeys(("0", "false", "no", "off", "acceptinvalidcerts"), False),
}
# For each switch, the weakest and the strongest mode that it allows when on, and when off.
_ENCRYPTED, _PLAIN = ("require", "verify-full"), ("disable", "disable")
_VERIFIED, _UNVERIFIED = ("verify-ca", "verify-full"), ("disable", "require")
_IDENTIFIED, _UNIDENTIFIED = ("verify-full", "verify-full"), ("disable", "verify-ca")
_SWITCHES = {
    "ssl": (_ENCRYPTED, _PLAIN),
    "usessl": (_ENCRYPTED, _PLAIN),
    "tls": (_IDENTIFIED, _PLAIN),
    "requiressl": (_ENCRYPTED, ("disable", "verify-full")),
    "ssldisabled": (_PLAIN, _ENCRYPTED),
    "sslverifycert": (_VERIFIED, _UNVERIFIED),
    "verifyservercertificate": (_VERIFIED, _UNVERIFIED),
    "sslaccept": (_IDENTIFIED, ("require", "require")),
    "sslverifyidentity": (_IDENTIFIED, _UNIDENTIFIED),
    "sslverifyservercert": (_IDENTIFIED, _UNIDENTIFIED),
    "sslcheckhostname": (_IDENTIFIED, _UNIDENTIFIED),
}
_FILES = {
    "sslca": "ca",
    "sslrootcert": "ca",
    "sslcert": "cert",
    "sslkey": "key",
    "sslpassword": "key_password",
    "sslkeypassword": "key_password",
}
TLS_OPTIONS = {"sslmode", *_SWITCHES, *_FILES}


class TLS(NamedTuple):
    mode: str | None = None
    """One of libpq's modes, or None for the driver's default."""
    ca: str | None = None
    cert: str | None = None
    key: str | None = None
    key_password: str | None = None


def plain_name(option: str) -> str:
    return option.lower().replace("-", "").replace("_", "").replace(" ", "")


def parse_tls(options: dict[str, str]) -> TLS:
    """Each option bounds the mode, and options that leave no mode are refused."""
    files = {
        _FILES[plain_name(n)]: value for n, value in options.items() if plain_name(n) in _FILES
    }
    bounds = [_bounds(n, value) for n, value in options.items() if plain_name(n) not in _FILES]
    weakest = max((_MODES.index(low) for low, _ in bounds), default=0)
    strongest = min((_MODES.index(high) for _, high in bounds), default=len(_MODES) - 1)
    if weakest > strongest:
        raise ValueError(f"the store's TLS options contradict each other: {', '.join(options)}")
    # Whoever names a CA wants it checked, unless an option says otherwise.
    wanted = {None: "require" if files else "prefer", "system": "verify-full"}
    mode = _MODES.index(wanted.get(files.get("ca"), "verify-ca"))
    chosen = _MODES[min(max(mode, weakest), strongest)]
    if not chosen.startswith("verify"):
        files.pop("ca", None)
    return TLS(chosen if options else None, **files)


def _bounds(option: str, value: str) -> tuple[str, str]:
    name, word = plain_name(option), plain_name(value)
    if name in ("sslmode", "ssl", "tls") and word in _MODE_WORDS:
        mode = _MODE_WORDS[word]
        is_exact = mode == "disable" or (mode == "require" and not word.startswith("require"))
        return mode, mode if is_exact else "verify-full"
    if name in _SWITCHES and word in _SWITCH_WORDS:
        return _SWITCHES[name][not _SWITCH_WORDS[word]]
    expected = ", ".join(_MODES) if name == "sslmode" else "true or false"
    raise ValueError(f"the store's option {option} must be {expected}")
