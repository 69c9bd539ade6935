PYTHON ?= python3
EXTRAS ?= torch,old-cuda,dev
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: bench-cpu demo serve test lint format openapi install-check chaos bench-service

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

serve: $(INSTALLED)
	$(BIN)/tensorkiln serve $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest -ra $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

openapi: $(INSTALLED)
	$(BIN)/python scripts/write_openapi.py

install-check: $(INSTALLED)
	scripts/check_install.sh

chaos: $(INSTALLED)
	$(BIN)/python -m tests.chaos --jobs 200 $(ARGS)

bench-service: $(INSTALLED)
	$(BIN)/python -m benchmarks.service_latency
	$(BIN)/python -m benchmarks.service_load

bench-cpu: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[torch,bench-cpu]"
	$(BIN)/python -m benchmarks.cpu $(ARGS)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$(EXTRAS)]"
	touch $@
