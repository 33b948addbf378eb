"""A Django site's own tests are harmless, under each of its test runners."""

import pytest
from django_sites import Site

JOBS = """
    from django.conf import settings
    from piggycron import Scheduler
    scheduler = Scheduler(settings.BASE_DIR / "store")
"""

URLS = """
    from piggycron.django import site_scheduler
    from shop.api import note
    welcome = site_scheduler().add(lambda: "welcomed", name="welcome")
    site_scheduler().add(lambda: note("ran"), name="danger", every="1s")
    urlpatterns += [path("join", lambda request: HttpResponse(welcome.schedule()))]
"""

TESTS = """
    from django.contrib.auth.models import User
    from django.db import transaction
    from django.test import TestCase, TransactionTestCase
    from piggycron.django import site_scheduler
    from piggycron.testing import sandbox
    from shop.tasks import count_users, echo

    class Cases:
        def test_a_views_job_waits_in_a_store_of_this_tests_own(self):
            self.client.get("/join")
            self.client.get("/")
            self.assertEqual(len(site_scheduler().tasks["welcome"].jobs()), 1)
            self.assertEqual(site_scheduler().history(), [])

        test_and_so_does_the_next = test_a_views_job_waits_in_a_store_of_this_tests_own

        def test_an_enqueued_job_runs_when_asked(self):
            with sandbox(site_scheduler(), only=["shop.tasks.echo"]) as box:
                result = echo.enqueue(1)
                box.advance()
                result.refresh()
            self.assertEqual(result.return_value, [[1], {}])

    class InATransaction(Cases, TestCase):
        def test_a_views_transaction_commits_when_the_test_says(self):
            with self.captureOnCommitCallbacks(execute=True):
                self.client.get("/enqueue/echo")
            self.assertEqual(len(site_scheduler().tasks["shop.tasks.echo"].jobs()), 1)

        def test_an_async_task_sees_the_tests_rows(self):
            with sandbox(site_scheduler(), only=["shop.tasks.count_users"]) as box:
                with self.captureOnCommitCallbacks(execute=True):
                    self.client.get("/enqueue/count_users")
                self.assertEqual([run.detail for run in box.advance()], ["1"])

    class InTwoTransactions(TestCase):
        databases = "__all__"

        def test_the_callbacks_of_one_database_are_enough(self):
            with self.captureOnCommitCallbacks(execute=True):
                for rolls_back in (True, False):
                    with transaction.atomic("other"):
                        transaction.atomic(echo.enqueue)()
                        transaction.set_rollback(rolls_back, "other")
            self.assertEqual(len(site_scheduler().tasks["shop.tasks.echo"].jobs()), 1)

    class WithCommits(Cases, TransactionTestCase):
        def test_a_views_transaction_commits(self):
            result_id = self.client.get("/enqueue/echo").content.decode()
            self.assertEqual(echo.get_result(result_id).status, "READY")

        def test_a_job_adds_no_query(self):
            with transaction.atomic(), self.assertNumQueries(1):
                User.objects.create()
                echo.enqueue()
            with self.assertNumQueries(0):
                self.assertEqual(len(site_scheduler().tasks["shop.tasks.echo"].jobs()), 1)

        def test_a_job_follows_a_commit_by_hand(self):
            with sandbox(site_scheduler(), only=["shop.tasks.echo"]) as box:
                transaction.set_autocommit(False)
                echo.enqueue("rolled back")
                transaction.rollback()
                echo.enqueue("kept")
                transaction.commit()
                transaction.set_autocommit(True)
                self.assertEqual([run.detail for run in box.advance()], ["[['kept'], {}]"])
"""

RUNNERS = {
    "manage.py": ["manage.py", "test", "--pattern=tests.py"],
    "parallel": ["manage.py", "test", "--pattern=tests.py", "--parallel=2"],
    "pytest-django": ["-m", "pytest", "--ds=settings", "shop/tests.py"],
}


@pytest.mark.parametrize("declared_in", ["settings", "code"])
@pytest.mark.parametrize("runner", RUNNERS)
def test_nothing_runs_unasked_and_the_real_store_is_untouched(runner, declared_in, tmp_path):
    site = Site(tmp_path)
    if declared_in == "code":
        site.add("settings.py", "del PIGGYCRON; PIGGYCRON_SCHEDULER = 'jobs:scheduler'")
        site.add("jobs.py", JOBS)
    site.add("urls.py", URLS)
    site.add("shop/tests.py", TESTS)
    output = site.python(*RUNNERS[runner], status=None)
    assert "12 passed" in output or ("Ran 12 tests" in output and "\nOK\n" in output), output
    assert not (tmp_path / "store").exists()
    assert not (tmp_path / "ran").exists()
