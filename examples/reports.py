"""A weekly report for each customer, at eight on Monday in the customer's own time zone.

gunicorn examples.reports:application
curl -d customer=7 -d zone=Asia/Tokyo 127.0.0.1:8000/subscribe
curl '127.0.0.1:8000/report?customer=7'
"""

import os
from pathlib import Path

from werkzeug import Request, Response

from piggycron import Scheduler, SchedulerMiddleware, current_run

VAR = Path(os.environ.get("REPORTS_VAR", Path(__file__).resolve().parent / "var"))

scheduler = Scheduler(VAR / "reports")


@scheduler.task(concurrency=4, retries=2)
def report(customer):
    since = current_run().last_success  # of this customer's own schedule
    return f"orders of customer {customer} since {f'{since:%d %B}' if since else 'the start'}"


@Request.application
def site(request):
    customer = request.values.get("customer", type=int)
    if customer is None:
        return Response("Give customer=NUMBER\n", 400)
    key = f"customer-{customer}"
    if (request.method, request.path) == ("POST", "/subscribe"):
        zone = request.form.get("zone", "UTC")
        try:
            report.schedule(
                key=key, cron="0 8 * * mon", timezone=zone, kwargs={"customer": customer}
            )
        except ValueError as mistake:
            return Response(f"{mistake}\n", 400)
    elif (request.method, request.path) == ("POST", "/unsubscribe"):
        report.cancel(key)
    job = report.job(key)
    return Response(f"{job.result or job.state}\n" if job else "No report yet\n")


application = SchedulerMiddleware(site, scheduler)
