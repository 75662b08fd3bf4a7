PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

# With a GPU: the torch and Triton that the recorded results used, and the peers.
ifeq ($(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu),gpu)
INSTALL := torch==2.11.0 triton==3.6.0 -e '.[dev,peers]'
else
INSTALL := torch==2.13.0 -e '.[dev]'
endif

.PHONY: run test quick lint

run: $(READY)
	$(BIN)/floorline bench

test: $(READY)
	$(BIN)/pytest -q -n 2

quick: $(READY)
	$(BIN)/pytest -q -m 'not slow'

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(INSTALL)
	touch $@
