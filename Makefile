PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test hunt lint wheel validate refit bench docs notebooks

run: .venv/installed
	$(BIN)/clustersim run gpt3-175b --out out

test: .venv/installed-test
	$(BIN)/pytest -q -n 2

# The property tests, on SCALE times as many examples. To repeat a failure: make hunt SEED=123
SCALE ?= 8
hunt: .venv/installed-test
	@seed=$(or $(SEED),$$(date +%s)); trap 'echo "To repeat: make hunt SEED=$$seed SCALE=$(SCALE)"' EXIT; \
		echo "Seed $$seed"; CLUSTERSIM_SEED=$$seed CLUSTERSIM_SCALE=$(SCALE) \
		$(BIN)/pytest -q -k 'hypothesis or test_fuzzing'

lint: .venv/installed-test .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python docs/generate.py --check

wheel:
	PYTHON=$(PYTHON) .ci/wheel

validate: .venv/installed
	$(BIN)/clustersim validate --out out

refit: .venv/installed-fit validate
	$(BIN)/python benchmarks/fit_collectives.py
	$(BIN)/python benchmarks/fit_kernels.py out/validation.json
	$(BIN)/python benchmarks/check_ranges.py
	$(BIN)/python benchmarks/decode.py
	$(BIN)/python benchmarks/fit_rl.py

# WORDS picks cases by name: make bench WORDS=classroom
bench: .venv/installed
	$(BIN)/python benchmarks/bench.py $(WORDS)

docs: .venv/installed
	$(BIN)/python docs/generate.py

notebooks: .venv/installed-notebooks
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/jupyter lab --notebook-dir . notebooks/01-collectives.ipynb

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("clustersim needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[fast]' \
		|| echo 'numba could not be installed, so large runs will be slow'
	@$(BIN)/python -m compileall -q simulator schedules topologies
	@touch $@

.venv/installed-%: .venv/installed
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@
