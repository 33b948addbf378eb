"""The admin page in Chromium, on real servers, stores and proxies."""

import shutil
import subprocess
import threading
from contextlib import contextmanager

import pytest
from selenium.webdriver import ActionChains, Keys
from servers import cgi, gunicorn, passenger, serving
from support import lines, require, wait_for
from werkzeug.serving import make_server

from piggycron import current_run
from piggycron.admin import AdminApp

SITE = """
from pathlib import Path
from werkzeug import Response
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from piggycron import Scheduler, SchedulerMiddleware, current_run
from piggycron.admin import AdminApp

HERE = Path(__file__).resolve().parent
scheduler = Scheduler({store!r})

@scheduler.task
def mailing():
    with open(HERE / "mailed", "a") as mailed:
        mailed.write("everyone\\n")
    current_run().log("mailed everyone")

@scheduler.task
def remind(user):
    return f"reminded {{user}}" if (HERE / "mended").exists() else 1 / 0

def site(environ, start_response):
    remind.schedule(key="broken", kwargs={{"user": 1}})
    remind.schedule_many({{"key": key, "kwargs": {{"user": 2}}, "after": "1d"}} for key in "ab")
    return Response("scheduled")(environ, start_response)

pages = {{"/tasks": AdminApp(scheduler, authorize=lambda request: True), "/sign-up": site}}
application = SchedulerMiddleware(DispatcherMiddleware(Response("hello"), pages), scheduler)
"""
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .;
    scgi_temp_path .;
    server {{
        listen 127.0.0.1:{port} ssl; ssl_certificate cert.pem; ssl_certificate_key key.pem;
        add_header Content-Security-Policy "default-src 'self'" always;
        location /shop/ {{ proxy_pass http://127.0.0.1:{upstream}/; }}
    }}
}}
"""
FOUR_WORKERS = gunicorn("--workers=4")


def button(browser, label, within=""):
    scope = f"//*[@id='{within}']" if within else ""
    return browser.find_element("xpath", f"{scope}//button[text()='{label}']")


def text(browser, selector="body"):
    """In one step, since the page may update itself between two."""
    script = "return document.querySelector(arguments[0])?.innerText ?? ''"
    return browser.execute_script(script, selector)


def see(browser, words, selector="body"):
    try:
        wait_for(lambda: words in text(browser, selector))
    except AssertionError:
        raise AssertionError(f"no {words!r} in: {text(browser)}") from None


def double_click(browser, element, gap):
    """Both clicks go to one place on the screen, whichever page is there by then."""
    wait_for(lambda: element.value_of_css_property("pointer-events") != "none")
    ActionChains(browser, duration=0).click(element).pause(gap).click().perform()


def use_every_action(browser, root, folder):
    browser.get(f"{root}/sign-up")
    browser.get(f"{root}/tasks")
    assert button(browser, "Pause all").value_of_css_property("border-radius") == "7px"

    double_click(browser, button(browser, "Run now"), 0)
    see(browser, "Queued a run of “mailing”", "#notice")
    browser.get(f"{root}/tasks/?task=mailing")
    see(browser, "mailed everyone", "#latest")
    button(browser, "Run now").click()
    see(browser, "Run “mailing” again?")
    assert lines(folder / "mailed") == ["everyone"]

    browser.get(f"{root}/tasks/?task=remind")
    see(browser, "ZeroDivisionError", "#failed")
    (folder / "mended").touch()
    button(browser, "Retry").click()
    see(browser, "reminded 1", "#history")

    button(browser, "Cancel", "waiting").click()
    double_click(browser, button(browser, "Cancel the job"), 0)
    see(browser, "Cancelled the job “a”", "#notice")
    assert text(browser, "#waiting h2") == "Waiting jobs 1"

    button(browser, "Pause all").click()
    see(browser, "All tasks are paused", "#paused")
    button(browser, "Resume all").click()
    see(browser, "Resumed the site", "#notice")
    browser.find_element("link text", "Doctor").click()
    see(browser, "a held lock keeps a second process out")
    assert [entry for entry in browser.get_log("browser") if entry["source"] != "network"] == []


@pytest.mark.parametrize("host", [FOUR_WORKERS, passenger, cgi], ids=["four", "passenger", "cgi"])
def test_every_action_works_on_each_host_and_store(browser, folder, host, store):
    store = store if "://" in store else str(folder / "store")
    (folder / "app.py").write_text(SITE.format(store=store))
    with serving(host, folder) as site:
        use_every_action(browser, f"http://127.0.0.1:{site.port}", folder)


def test_every_action_works_under_a_prefix_behind_nginx_with_https_and_its_policy(browser, folder):
    program = shutil.which("nginx", path="/usr/sbin:/usr/bin")
    require(program and shutil.which("openssl"), "nginx and openssl")
    certify = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key.pem -out cert.pem"
    )
    subprocess.run(certify.split(), cwd=folder, check=True, capture_output=True)
    browser.execute_cdp_cmd("Security.setIgnoreCertificateErrors", {"ignore": True})
    (folder / "app.py").write_text(SITE.format(store=str(folder / "store")))

    def nginx(folder, port):
        (folder / "nginx.conf").write_text(NGINX.format(port=port, upstream=site.port))
        return [program, "-p", folder, "-e", "stderr", "-c", folder / "nginx.conf"]

    with serving(FOUR_WORKERS, folder) as site, serving(nginx, folder) as proxy:
        use_every_action(browser, f"https://127.0.0.1:{proxy.port}/shop", folder)


@pytest.fixture
def visit(browser, scheduler):
    """Opens the page of `scheduler`, which is served by this process."""
    admin = AdminApp(scheduler, authorize=lambda request: True)
    server = make_server("127.0.0.1", 0, admin, threaded=True)
    threading.Thread(target=server.serve_forever).start()
    yield lambda query="": browser.get(f"http://127.0.0.1:{server.port}/{query}")
    server.shutdown()
    server.server_close()


@contextmanager
def long_run(scheduler):
    """A run above a long list of jobs. Setting the event ends it."""
    finish = threading.Event()

    def work():
        current_run().log("working")
        finish.wait(90)
        return "all sent"

    task = scheduler.add(work, name="task")
    task.schedule_many([{}, *({"key": f"job-{n}", "after": "1d"} for n in range(40))])
    scheduler.poke()
    wait_for(lambda: task.status().running)
    try:
        yield finish
    finally:
        finish.set()


def test_the_page_follows_a_run_and_keeps_the_readers_place(browser, scheduler, visit):
    top_of_job = "return document.querySelectorAll('#waiting .row')[20].getBoundingClientRect().top"
    with long_run(scheduler) as finish:
        visit("?task=task")
        see(browser, "working", "#now")
        browser.find_element("name", "key").send_keys("half a k")
        browser.execute_script("scrollTo(0, 1500)")
        before = browser.execute_script(top_of_job)
        finish.set()
        see(browser, "all sent", "#history")
    assert browser.execute_script(top_of_job) == pytest.approx(before, abs=2)
    assert browser.switch_to.active_element.get_property("value") == "half a k"


@pytest.mark.parametrize("fragment", ["", "#waiting"])
def test_with_no_javascript_the_page_follows_a_run_and_its_buttons_work(
    browser, scheduler, visit, fragment
):
    browser.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": True})
    with long_run(scheduler) as finish:
        visit(f"?task=task{fragment}")
        assert browser.find_element("css selector", "noscript meta")
        browser.execute_script("scrollTo(0, 1500)")
        finish.set()
        see(browser, "all sent", "#history")
    wait_for(lambda: browser.execute_script("return scrollY") > 1000)
    button(browser, "Pause").click()
    see(browser, "Paused “task”", "#notice")


def test_a_page_that_cannot_update_itself_says_so(browser, scheduler, visit):
    with long_run(scheduler):
        visit()
        browser.execute_cdp_cmd("Network.enable", {})
        browser.execute_cdp_cmd("Network.setBlockedURLs", {"urls": ["*"]})
        assert wait_for(browser.find_element("id", "out-of-date").is_displayed)


@pytest.mark.parametrize("gap", [0, 0.15, 0.3])
def test_a_double_click_on_pause_all_leaves_the_site_paused(browser, scheduler, visit, gap):
    task = scheduler.add(print)
    visit()
    double_click(browser, button(browser, "Pause all"), gap)
    see(browser, "Paused all tasks", "#notice")
    assert task.status().paused


def test_a_notice_does_not_come_back_with_reload_or_back(browser, scheduler, visit):
    scheduler.add(print)
    visit()
    button(browser, "Pause").click()
    see(browser, "Paused “print”", "#notice")
    browser.find_element("link text", "Doctor").click()
    scheduler.tasks["print"].resume()
    browser.back()
    see(browser, "idle", "#tasks")
    assert text(browser, "#notice") == ""
    browser.refresh()
    assert text(browser, "#notice") == ""


def test_a_job_can_be_found_and_cancelled_by_keyboard_alone(browser, scheduler, visit):
    def tab_to(name, *keys):
        def has_focus():
            ActionChains(browser).send_keys(Keys.TAB).perform()
            return browser.switch_to.active_element.accessible_name == name

        wait_for(has_focus)
        ActionChains(browser).send_keys(*keys, Keys.ENTER).perform()

    scheduler.add(print).schedule(key="order-7", after="1d")
    visit()
    tab_to("Find a job by its key", "order")
    see(browser, "order-7", "#jobs")
    tab_to("Cancel: order-7")
    see(browser, "It will be deleted")
    tab_to("Cancel the job")
    see(browser, "Cancelled the job “order-7”", "#notice")


def test_long_words_wrap_on_a_phone(browser, scheduler, visit):
    url, name = f"https://example.org/{'x' * 230}", "n" * 255

    def fail(url):
        current_run().log(url)
        raise OSError(url)

    task = scheduler.add(fail, name=name)
    task.schedule(key=url, kwargs={"url": url})
    task.schedule(key=f"{url}2", kwargs={"url": url}, cron="0,5,10,15,20,25 1-5 * * mon,fri")
    scheduler.run_due()
    phone = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    visit(f"?task={name}")
    job = browser.find_element("link text", "Traceback").get_dom_attribute("href")
    ask = f"?ask=cancel&of={name}&target={job.partition('job=')[2]}"
    for query in ("", f"?task={name}", f"?task={name}&run=1", job, "?key=h", "?view=doctor", ask):
        visit(query)
        assert browser.execute_script("return document.documentElement.scrollWidth") <= 360, query
