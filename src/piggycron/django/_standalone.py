"""What the process of a `process=True` task imports, when the site names no module for that."""

import django

django.setup()
