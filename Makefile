PYTHON ?=
RANKS ?= 1
BIN := .venv/bin
# Runs a command on a real GPU if there is one, and else on the simulated one.
ON_A_GPU := $(BIN)/python -m tests.simgpu --unless-real --engine
CORES := --cores 0.21.0 0.19.2
# Whole files, so that the jobs behind a module's fixtures run once.
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile
# Which tests the targets run, as a marker expression.
TIER ?= (full or not full)

.PHONY: demo test test-slow test-gpu test-compatibility test-advice test-upstream test-all test-ci lint benchmark

demo: .venv/installed
	PATH="$(CURDIR)/$(BIN):$$PATH" examples/demo.sh

test: .venv/installed
	$(PYTEST) tests/unit_tests tests/functional_tests -m "not slow and $(TIER)"

test-slow: .venv/installed
	$(PYTEST) tests/functional_tests -m "slow and $(TIER)"

test-gpu: .venv/installed
	$(ON_A_GPU) $(PYTEST) tests/gpu_tests -m "$(TIER)"

test-compatibility: .venv/installed
	$(PYTEST) tests/compatibility_tests --ignore tests/compatibility_tests/on_gpu -m "$(TIER)"
	$(ON_A_GPU) $(PYTEST) tests/compatibility_tests/on_gpu -m "$(TIER)"

test-advice: .venv/installed
	$(BIN)/python -m tests.simgpu --engine $(PYTEST) --dist load tests/gpu_tests/every_advice.py

test-upstream: .venv/installed
	$(if $(UPSTREAM),,$(error name a Megatron-LM checkout: make test-upstream UPSTREAM=CHECKOUT))
	$(ON_A_GPU) --values $(BIN)/python -m tests.upstream.compare --ranks $(RANKS) "$(UPSTREAM)" $(FILES)

test-all: lint test test-slow test-gpu test-compatibility

test-ci:
	$(MAKE) test-all TIER="not full"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/installed
	$(ON_A_GPU) $(BIN)/python tools/benchmarks/waits.py $(CORES)
	$(ON_A_GPU) --world-size 8 $(BIN)/python tools/benchmarks/step.py $(CORES) \
		--layers engine local --cases production eager deepseek graphs pipeline 8b
	$(ON_A_GPU) --world-size 8 $(BIN)/python tools/benchmarks/own_cost.py $(CORES)

.venv/installed: pyproject.toml constraints.txt
	PYTHON="$(PYTHON)" tools/make_venv.sh
	touch $@
