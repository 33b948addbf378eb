import os

from django.core.wsgi import get_wsgi_application

from piggycron import SchedulerMiddleware

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "mysite.settings")
application = get_wsgi_application()

from mysite.tasks import scheduler  # noqa: E402  (it imports models, so Django is set up first)

application = SchedulerMiddleware(application, scheduler)
