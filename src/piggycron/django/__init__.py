"""The Django app. Add "piggycron.django" to INSTALLED_APPS, and set PIGGYCRON_SCHEDULER."""
