"""A Flask site with the admin page behind its own login. Run it with `make demo-flask`."""

import hmac
import os
from pathlib import Path

from flask import Flask, current_app, redirect, request, session, url_for

from piggycron import Scheduler
from piggycron.flask import Piggycron

VAR = Path(os.environ.get("DEMO_VAR", Path(__file__).resolve().parent / "var"))
LOGIN = """<!doctype html><title>Log in</title><meta name="viewport" content="width=device-width">
<form method="post"><label>Password (it is "demo") <input name="password" type="password"></label>
<button>Log in</button></form>"""

scheduler = Scheduler(VAR / "piggycron")
piggycron = Piggycron(
    scheduler, authorize=lambda request: session.get("admin") or redirect(url_for("login"))
)


@scheduler.task(every=os.environ.get("DEMO_EVERY", "10s"))
def heartbeat():
    return f"{current_app.config['SITE_NAME']} is alive in process {os.getpid()}"


def create_app():
    app = Flask(__name__)
    # For the demo only: a real site keeps both out of its code.
    app.config.update(SITE_NAME="Flask example", SECRET_KEY="demo", PASSWORD="demo")
    piggycron.init_app(app)

    @app.get("/")
    def home():
        return f'<p>Served by process {os.getpid()}. <a href="piggycron/">See the tasks</a>.'

    @app.route("/login", methods=["GET", "POST"])
    def login():
        given = request.form.get("password", "")
        if not hmac.compare_digest(given.encode(), app.config["PASSWORD"].encode()):
            return LOGIN
        session["admin"] = True
        return redirect(url_for("piggycron"))

    return app
