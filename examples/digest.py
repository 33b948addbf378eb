"""A morning digest for each of several sites, each in its own time zone.

DIGEST_SMTP=127.0.0.1:8025 piggycron --app examples.digest run digest-berlin
"""

import functools
import os
import smtplib
from email.message import EmailMessage
from pathlib import Path

from piggycron import Scheduler, current_run

VAR = Path(os.environ.get("DIGEST_VAR", Path(__file__).resolve().parent / "var"))
SITES = {"berlin": "Europe/Berlin", "tokyo": "Asia/Tokyo"}

scheduler = Scheduler(VAR / "digest")


def send_digest(site):
    """Mail everyone in VAR/SITE.txt, which has one address a line."""
    run = current_run()
    subscribers = (VAR / f"{site}.txt").read_text(encoding="utf-8-sig").split()
    with smtplib.SMTP(os.environ.get("DIGEST_SMTP", "127.0.0.1:25"), timeout=30) as smtp:

        def send(address):
            message = EmailMessage()
            message["From"], message["To"] = f"digest@{site}.example", address
            message["Subject"] = f"Good morning from {site}"
            message.set_content(f"What is new since {run.last_success or 'you subscribed'}.")
            smtp.send_message(message)

        # A missed digest is better than two, so an address in doubt is skipped and reported.
        run.each(subscribers, send, in_doubt="skip")


for site, zone in SITES.items():
    scheduler.add(
        functools.partial(send_digest, site),
        name=f"digest-{site}",
        cron="0 7 * * *",
        timezone=zone,
        expires="5h",
        retries=2,
        retry_delay="10 min",
        lock="smtp",
    )
