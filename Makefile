PYTHON ?= python3
BIN := .venv/bin
NATIVE := setup.py pyproject.toml $(wildcard csrc/*/*)

.PHONY: demo test lint matrix gpu

.venv/installed: $(NATIVE)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: .venv/installed
	$(BIN)/scanfuse check
	$(BIN)/scanfuse bench scan --small --match MambaSR
	$(BIN)/scanfuse profile c2ssm examples/seeding_4k.jpg --plot out/c2ssm_memory.png
	$(BIN)/python examples/upscale_crop.py

test: .venv/installed
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The sanitizers, every GPU target and inductor. It needs nvcc and g++, and no GPU.
matrix: .venv/installed
	$(BIN)/pytest -m matrix

# With the Python that has torch and Triton. It needs no network and no .venv.
gpu: export PYTHONPATH := $(CURDIR)/build/gpu$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu:
	TORCH_CUDA_ARCH_LIST=$$($(PYTHON) -c 'import torch; print("%d.%d" % torch.cuda.get_device_capability())') \
		$(PYTHON) setup.py --quiet build --build-lib build/gpu
	$(PYTHON) -m benchmarks.gpu
