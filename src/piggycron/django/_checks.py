"""System checks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from django import urls
from django.apps import apps
from django.conf import settings
from django.core.checks import CheckMessage, Error, Warning
from django.utils.module_loading import import_string

from ..tasks._cleanup import holds
from ._commands import ManagementCommand

_MIDDLEWARE = "piggycron.django.SchedulerMiddleware"


def check_settings(**kwargs: object) -> list[CheckMessage]:
    config: Any = apps.app_configs.get("piggycron")
    if config is None:  # a test has overridden INSTALLED_APPS
        return []
    config.import_urlconf()
    found: list[CheckMessage] = [Error(text, id="piggycron.E001") for text in config.mistakes]
    for module, error in config.failed_imports.items():
        text = f"{module} cannot be imported, so its tasks are missing: {error}"
        found.append(Warning(text, id="piggycron.W002"))
    if not config.mistakes:
        site = config.scheduler.dispatcher.site
        found += [*_wrong_commands(site.specs.values()), *_public_store(site.real_store.folder)]
    return found


def _wrong_commands(specs: Any) -> Iterator[CheckMessage]:
    for spec in specs:
        if isinstance(spec.func, ManagementCommand):
            try:
                spec.func.check()
            except (Exception, SystemExit) as error:
                yield Error(f"PIGGYCRON: task {spec.name!r}: {error}", id="piggycron.E002")


def _public_store(folder: str | None) -> Iterator[CheckMessage]:
    for name in ("MEDIA_ROOT", "STATIC_ROOT"):
        if folder and (root := getattr(settings, name)) and holds(str(root), folder):
            text = f"piggycron's store is inside {name}, where visitors may download it."
            yield Warning(text, f"Move {folder} out of {root}.", id="piggycron.W004")


def check_middleware(**kwargs: object) -> list[CheckMessage]:
    # A site with a scheduler of its own may well wrap its WSGI app instead.
    if getattr(settings, "PIGGYCRON_SCHEDULER", None) or any(map(_is_ours, settings.MIDDLEWARE)):
        return []
    hint = (
        f'Add "{_MIDDLEWARE}" to MIDDLEWARE. If you wrap the app yourself, or run '
        "`manage.py piggycron run` from cron, add this check to SILENCED_SYSTEM_CHECKS."
    )
    return [Warning("Requests start no piggycron task.", hint, id="piggycron.W001")]


def _is_ours(path: str) -> bool:
    with suppress(ImportError, TypeError):
        return issubclass(import_string(path), import_string(_MIDDLEWARE))
    return False


def check_page_url(**kwargs: object) -> list[CheckMessage]:
    if not getattr(settings, "ROOT_URLCONF", None):
        return []
    try:
        url = urls.reverse("piggycron")
        match = urls.resolve("/" + unquote(url).removeprefix(urls.get_script_prefix()))
    except (urls.NoReverseMatch, urls.Resolver404):
        return []
    if match.url_name == "piggycron":
        return []
    text = f"piggycron's page cannot be reached: {url} leads to the view {match.view_name}."
    hint = 'In urlpatterns, put include("piggycron.django.urls") before any catch-all pattern.'
    return [Warning(text, hint, id="piggycron.W003")]


ALL = (check_settings, check_middleware, check_page_url)
