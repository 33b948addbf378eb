from __future__ import annotations

import argparse
import sys
from contextlib import redirect_stdout
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError, CommandParser

from ...._cli.base import MISTAKE
from ...._cli.commands import run_for
from ...apps import site_config


class Command(BaseCommand):
    help = "See and steer scheduled tasks."
    requires_system_checks = ()

    def run_from_argv(self, argv: list[str]) -> None:
        # argparse would answer --help itself, with Django's generic options.
        super().run_from_argv(argv[:2] if argv[2:] in (["-h"], ["--help"]) else argv)

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER, metavar="COMMAND")

    def handle(self, *args: str, **options: Any) -> None:
        # manage.py has acted on these already, wherever they stood.
        ours = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        ours.add_argument("--settings")
        ours.add_argument("--pythonpath")
        arguments = ours.parse_known_args(args)[1]
        site = site_config()
        site.import_urlconf()
        try:
            scheduler = site.scheduler
        except ImproperlyConfigured as error:
            raise CommandError(error, returncode=MISTAKE) from None
        try:
            with redirect_stdout(options.get("stdout") or sys.stdout):  # from call_command()
                run_for(scheduler, arguments or ["--help"], "manage.py piggycron")
        except SystemExit as exit:
            if exit.code:
                raise
