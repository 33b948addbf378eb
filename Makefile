PYTHON ?= python3
VENV ?= .venv
PORT ?= 8000

.PHONY: demo demo-flask demo-django test lint bench

demo: $(VENV)/.has-demo
	$(VENV)/bin/python examples/uploads/app.py $(PORT)

demo-flask: $(VENV)/.has-test
	$(VENV)/bin/flask --app examples/flask_site/app.py run --host 127.0.0.1 --port $(PORT)

demo-django: $(VENV)/.has-test
	$(VENV)/bin/python examples/django_site/manage.py demo $(PORT)

test: $(VENV)/.has-test
	$(VENV)/bin/pytest -n 4 $(ARGS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/lint-imports
	$(VENV)/bin/mypy

bench: $(VENV)/.has-test $(VENV)/.has-bench
	$(VENV)/bin/python benchmarks/run.py $(ARGS)

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

EXTRAS_test = [test,postgresql,mysql]
EXTRAS_lint = [lint]
EXTRAS_bench = [bench]

$(VENV)/.has-%: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable ".$(EXTRAS_$*)"
	touch $@
