PYTHON ?=
BIN := .venv/bin

.PHONY: demo test lint benchmark

demo: .venv/installed
	PATH="$(CURDIR)/$(BIN):$$PATH" examples/demo.sh

test: .venv/installed
	$(BIN)/python -m pytest tests/unit_tests tests/functional_tests

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/installed
	$(BIN)/python tools/benchmark.py

.venv/installed: pyproject.toml constraints.txt
	PYTHON="$(PYTHON)" tools/make_venv.sh
	touch $@
