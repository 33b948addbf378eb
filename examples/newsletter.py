"""A newsletter that keeps to the host's mail limit, and goes on wherever it was stopped.

NEWSLETTER_SMTP=127.0.0.1:8025 piggycron --app examples.newsletter \
    schedule newsletter --kwargs '{"subject": "News", "text": "Hello"}'
NEWSLETTER_SMTP=127.0.0.1:8025 piggycron --app examples.newsletter run
"""

import os
import smtplib
from email.message import EmailMessage
from pathlib import Path

from piggycron import Scheduler, current_run

VAR = Path(os.environ.get("NEWSLETTER_VAR", Path(__file__).resolve().parent / "var"))

scheduler = Scheduler(VAR / "newsletter")


def subscribers():
    return (VAR / "subscribers.txt").read_text(encoding="utf-8-sig").split()


@scheduler.task(retries=2, retry_delay="10 min", retry_on=(OSError,))
def newsletter(subject, text):
    """Mail everyone in VAR/subscribers.txt, which has one address a line."""
    run = current_run()
    with smtplib.SMTP(os.environ.get("NEWSLETTER_SMTP", "127.0.0.1:25"), timeout=30) as smtp:

        def send(address):
            message = EmailMessage()
            message["From"], message["To"], message["Subject"] = (
                "news@example.org",
                address,
                subject,
            )
            message.set_content(text)
            try:
                smtp.send_message(message)
            except smtplib.SMTPSenderRefused as refusal:
                if refusal.smtp_code >= 500:
                    raise
                run.defer("1h")  # the server says "not now", to this mail and to the rest

        # A missed mail is better than two, so an address in doubt is skipped and reported.
        run.each(run.step("load", subscribers), send, in_doubt="skip", rate="200/hour")
