# PYTHON chooses the interpreter. Else .venv gets 3.14 if it is installed, or the system's default.
# That one is asked from the root folder, where .python-version does not bind it.
WHICH := -c 'import sys; print(sys.executable)'
BASE = $(or $(PYTHON),$(shell python3.14 $(WHICH) 2>/dev/null || (cd / && python3 $(WHICH))))
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := setup.py pyproject.toml $(shell find csrc -type f)

.PHONY: demo test lint matrix gpu

$(BIN)/pip:
	$(BASE) -m venv $(VENV)

$(VENV)/installed: $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]" $(PINS)
	touch $@ $(VENV)/installed

demo: $(VENV)/installed
	$(BIN)/scanfuse check
	$(BIN)/scanfuse bench scan --small --match MambaSR --no-compile
	$(BIN)/scanfuse profile c2ssm examples/seeding_4k.jpg --plot out/c2ssm_memory.png
	$(BIN)/python examples/upscale_crop.py

test: $(VENV)/installed-dev
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The sanitizers, every GPU target, inductor, Python 3.15 and the oldest torch. It needs no GPU.
matrix: $(VENV)/installed-dev
	$(BIN)/pytest -m matrix
	$(MAKE) test VENV=build/python-3.15 PYTHON=$$(cd / && python3.15 $(WHICH))
	$(MAKE) test VENV=build/oldest-torch PINS="'torch==2.10.*'"

# With the Python that has torch and Triton. It needs no network and no .venv. OUT names the folder
# for the results.
gpu:
	$(or $(PYTHON),python3) -m benchmarks.gpu $(if $(OUT),"$(OUT)") $(ARGS)
