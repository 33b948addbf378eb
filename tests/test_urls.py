"""Database URLs as hosts hand them out, and what their TLS options do on real servers."""

import random
import traceback
from pathlib import Path
from urllib.parse import quote

import pytest
from support import make_certificate

from piggycron import Scheduler, StoreError
from piggycron._store.url import DatabaseURL


@pytest.mark.parametrize(
    ("url", "parts"),
    [
        ("postgres://u:p%40ss@db:6543/site", ("postgresql", "u", "p@ss", "db", 6543, "site")),
        ("mysql+pymysql://u:a@/#?:b@db/u$site\n", ("mysql", "u", "a@/#?:b", "db", None, "u$site")),
        ("postgresql://[::1]/site?password=x", ("postgresql", None, "x", "::1", None, "site")),
        ("postgresql:///site", ("postgresql", None, "", None, None, "site")),
        ("mysql2://u:123/ab@db/site?reconnect=true", ("mysql", "u", "123/ab", "db", None, "site")),
        ("postgis://me@srv:[pw]@db/gis", ("postgresql", "me@srv", "[pw]", "db", None, "gis")),
        ("postgres://%2Fvar%2FRun/site", ("postgresql", None, "", "/var/Run", None, "site")),
        ("jdbc:mysql://db:1/s?user=u&password=a+b", ("mysql", "u", "a+b", "db", 1, "s")),
        (
            "postgresql://db:5432/site?user=me@srv&password=s3cret&sslrootcert=certs/ca.pem",
            ("postgresql", "me@srv", "s3cret", "db", 5432, "site"),
        ),
    ],
)
def test_urls_are_read_as_people_paste_them(url, parts):
    url = DatabaseURL(url)
    assert (url.engine, url.user, url.password, url.host, url.port, url.database) == parts


def test_any_password_is_read_back_and_none_is_ever_shown():
    rng, read = random.Random(11), 0
    forms = [
        "mysql://u:{}@db:3306/site",
        "postgres://u:{}@db/site?sslrootcert=a@b/ca.pem",
        "postgres://db:5432/site?user=me@srv&password={}&sslrootcert=certs/ca.pem",
        "postgres://u:{}@db",
        "postgres:/u:{}@db/site",
        "redis://u:{}@db/0",
        "host=db password={}",
    ]
    for _ in range(4000):
        password = "".join(rng.choices(["QX", "ZJ", "7", *"@/?#:&=[] +"], k=rng.randrange(1, 7)))
        form = rng.choice(forms)
        try:
            store = Scheduler(form.format(password)).dispatcher.site.real_store
        except ValueError as error:
            shown = "".join(traceback.format_exception_only(error))
            assert form != forms[0], password
        else:
            shown, read = str(store), read + 1
        assert "QX" not in shown, (form, password)
        assert "ZJ" not in shown, (form, password)
        if form in forms[:3]:
            assert DatabaseURL(form.format(quote(password, safe=""))).password == password
        if form == forms[0]:
            assert DatabaseURL(form.format(password)).password == password
    assert read > 1000


@pytest.mark.parametrize(
    "store",
    [
        b"mysql://u:hunter2@db/site",
        ("mysql://u:hunter2@db/site",),
        {"NAME": "site", "PASSWORD": "hunter2"},
        "Server=db;Pwd=hunter2",
        "host=db passwd=hunter2",
        "host=db secret=hunter2",
        "u/hunter2@db",
    ],
)
def test_a_store_of_another_shape_is_refused_unshown(store):
    with pytest.raises((TypeError, ValueError), match="store") as refusal:
        Scheduler(store)
    assert "hunter2" not in str(refusal.value)


def test_a_url_that_was_made_into_a_path_is_refused_unshown():
    with pytest.raises(ValueError, match="a URL like") as refusal:
        Scheduler(Path("postgresql://u:hunter2@db/site"))
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("prefix=x;drop", "prefix"),
        ("unix_sockte=/s", "Did you mean 'unix_socket'"),
        ("connect_timeout=soon", "whole number"),
        ("sslmode=maybe", "verify-full"),
        ("ssl=false&ssl_verify_cert=1", "contradict"),
        ("currentSchema=x", "prefix="),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_at_once(query, cause):
    with pytest.raises(ValueError, match=cause):
        Scheduler(f"mysql://u@db/site?{query}")


def ask(url, sql):
    scheduler = Scheduler(url)
    try:
        with scheduler.dispatcher.site.store.read() as db:
            return db.execute(sql)[0][-1]
    finally:
        scheduler.stop()


def is_encrypted(url):
    if url.startswith("mysql"):
        return bool(ask(url, "SHOW SESSION STATUS LIKE 'Ssl_cipher'"))
    return ask(url, "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()")


@pytest.fixture(params=["postgresql", "mysql"])
def with_tls(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(
    ("query", "encrypted"),
    [
        ("ssl_disabled=False", True),
        ("ssl_disabled=True", False),
        ("sslmode=require", True),
        ("sslmode=disable", False),
        ("ssl-mode=REQUIRED", True),
        ("ssl=true&reconnect=true&conn_max_age=600&charset=utf8mb4", True),
        ("ssl-ca={ca}", True),
        ("ssl_ca={other}&ssl_verify_cert=false", True),
        ("sslmode=verify-ca&sslrootcert={ca}", True),
    ],
)
def test_tls_is_on_or_off_as_the_url_says(with_tls, tmp_path, query, encrypted):
    other, _ = make_certificate(tmp_path, "127.0.0.9")
    url = f"{with_tls.new_url()}?{query.format(ca=with_tls.ca, other=other)}"
    assert is_encrypted(url) == encrypted


@pytest.mark.parametrize(
    "query",
    [
        "ssl_ca={other}",
        "sslmode=require&sslrootcert={other}",
        "sslmode=require&sslrootcert=/no/such/file",
        "ssl_verify_cert=1",
        "ssl-mode=VERIFY_IDENTITY",
        "sslaccept=strict",
    ],
)
def test_a_server_that_cannot_be_verified_is_refused(with_tls, tmp_path, query):
    other, _ = make_certificate(tmp_path, "127.0.0.9")
    with pytest.raises(StoreError):
        Scheduler(f"{with_tls.new_url()}?{query.format(other=other)}").status()


def test_a_certificate_for_another_name_is_refused_when_the_identity_is_asked_for(mysql):
    with pytest.raises(StoreError, match="mismatch"):
        Scheduler(f"{mysql.new_url()}?ssl_ca={mysql.ca}&ssl_verify_identity=true").status()


@pytest.mark.parametrize("query", ["ssl=true", "ssl_disabled=False", "ssl-mode=REQUIRED"])
def test_a_server_without_tls_is_refused_when_tls_is_asked_for(mariadb, query):
    with pytest.raises(StoreError, match="SSL is required"):
        Scheduler(f"{mariadb.new_url()}?{query}").status()


@pytest.mark.parametrize("query", ["currentSchema=x", "options=-c+search_path%3Dx", "schema=x"])
def test_the_tables_go_into_the_schema_that_the_url_names(postgresql, query):
    url = postgresql.new_url()
    with Scheduler(url).dispatcher.site.store.write() as db:
        db.execute("CREATE SCHEMA x")
    sql = "SELECT COUNT(*) FROM pg_tables WHERE schemaname = 'x'"
    assert ask(f"{url.replace('postgresql:', 'postgis:')}?{query}", sql) > 0
