from django.core.management.base import BaseCommand, CommandError


class Command(BaseCommand):
    def add_arguments(self, parser):
        parser.add_argument("name")
        parser.add_argument("--times", type=int, default=1)
        parser.add_argument("--no-input", action="store_false", dest="interactive")

    def handle(self, name, times, interactive, **options):
        self.stderr.write("asking" if interactive else "not asking")
        if name == "nobody":
            raise CommandError("who?")
        for _ in range(times):
            self.stdout.write("hello ", ending="")
            self.stdout.write(self.style.SUCCESS(name))
