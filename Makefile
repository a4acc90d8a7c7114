# Each target installs what it needs into $(VENV), then runs. Python must be 3.11 or later.
PYTHON = python3
VENV = .venv
RUN = $(VENV)/bin/python -m

.PHONY: demo test lint docs benchmark

demo: $(VENV)/installed-examples
	$(VENV)/bin/python examples/demo.py

test: $(VENV)/installed-test
	$(RUN) pytest -n 2 $(ARGS)

lint: $(VENV)/installed-dev
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) pyright linjax

docs: $(VENV)/installed-dev
	$(RUN) mkdocs build --strict

benchmark: $(VENV)/installed-benchmark
	$(RUN) benchmarks $(ARGS)

# A marker for each extra, since an environment can exist without the project in it.
$(VENV)/installed-%: pyproject.toml
	$(RUN) pip --version >/dev/null 2>&1 || $(PYTHON) -m venv $(VENV)
	$(RUN) pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
