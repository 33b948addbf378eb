"""A reminder three days after a request, unless the cart is paid for first.

gunicorn examples.reminder:application
curl -d cart=17 127.0.0.1:8000/add
"""

import os
from pathlib import Path

from werkzeug import Request, Response

from piggycron import Scheduler, SchedulerMiddleware

VAR = Path(os.environ.get("REMINDER_VAR", Path(__file__).resolve().parent / "var"))

scheduler = Scheduler(VAR / "reminder")


@scheduler.task(retries=3)
def remind(cart):
    return f"reminded the owner of cart {cart}"  # a real shop sends a mail here


@Request.application
def shop(request):
    cart = request.form.get("cart", type=int)
    if cart is None:
        return Response("POST cart=NUMBER to /add or /pay\n", 400)
    if request.path == "/pay":
        remind.cancel(f"cart-{cart}")
    else:
        # The same key replaces the waiting job, so each visit starts the three days again.
        remind.schedule(after="3 days", key=f"cart-{cart}", kwargs={"cart": cart})
    return Response("ok\n")


application = SchedulerMiddleware(shop, scheduler)
