"""Whether a job makes the call that "run now" would make."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from inspect import BoundArguments

from . import values
from .spec import TaskSpec


def is_default_call(spec: TaskSpec, kwargs: str) -> bool:
    """Arguments that spell out the function's defaults are as good as none."""
    # They may no longer fit it, or a default may have no stored form.
    with suppress(TypeError, ValueError, NameError):
        if spec.signature is not None:
            # A Django task's jobs hold its function's arguments inside fields of their own.
            bind = getattr(spec.func, "bind_job", spec.signature.bind)
            given, defaults = _in_full(bind(**values.decode(kwargs))), _in_full(bind())
            return all(map(_is_same, given, defaults))
    return kwargs == "{}"


def _in_full(call: BoundArguments) -> Iterable[object]:
    call.apply_defaults()
    return call.arguments.values()


def _is_same(given: object, default: object) -> bool:
    return given is default or _stored(given) == _stored(default)


def _stored(value: object) -> object:
    return values.decode(values.encode("an argument", value))
