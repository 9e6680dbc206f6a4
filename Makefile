PYTHON ?= python3
VENV ?= .venv
# The directory with the papers' data sets: see docs/papers.md.
export DATA ?= ../shared/data

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
INTEGRATION_TESTS := $(addprefix tests/streamer/,kafka journal check audit/test_audit.py \
	service/test_serving.py service/test_recovery.py service/test_crashes.py service/test_shards.py)

.PHONY: demo demo-kafka test test-kafka-3.6 lint chaos bench papers

demo: $(VENV)/product
	@$(BIN)/streamer demo

demo-kafka: $(VENV)/product
	@$(BIN)/python -m deploy.kafka.broker -- \
		sh -c '$(BIN)/streamer demo --kafka "$$STREAMER_KAFKA__BOOTSTRAP_SERVERS"'

test: $(VENV)/test
	$(BIN)/python -m streamer.warm_up
	OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n 3 --dist worksteal

# The integration tests on the oldest supported Kafka. ONLY= selects other paths.
test-kafka-3.6: $(VENV)/test
	$(BIN)/python -m streamer.warm_up
	KAFKA_VERSION=3.6.2 $(BIN)/python -m pytest $(or $(ONLY),$(INTEGRATION_TESTS))

lint: $(VENV)/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

chaos: $(VENV)/test
	$(BIN)/python -m pytest -m chaos

bench: $(VENV)/bench
	$(BIN)/python -m benchmarks --data $(DATA) $(ONLY)

papers: $(VENV)/product
	$(BIN)/python -m benchmarks.papers --data $(DATA)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: set PYTHON=")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/product: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into $(VENV) ..."
	@$(INSTALL) -e .
	@touch $@

$(VENV)/test $(VENV)/bench: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into $(VENV) ..."
	@$(INSTALL) -e '.[$(@F)]'
	@touch $@ $(VENV)/product
