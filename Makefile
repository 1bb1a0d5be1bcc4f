# Each target sets up what it needs in $(VENV). Pass further options in ARGS.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find csrc -type f)
# The GPU check installs nothing, so it takes the environment that is already there.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))

.PHONY: demo test lint bench gpu-check sanitize

demo: $(VENV)/.agent
	$(BIN)/lasar demo $(ARGS)

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Page faults on fresh tensors would cost more than the kernels, on both sides of a comparison.
bench: $(VENV)/.dev
	MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=68719476736 $(BIN)/pytest benchmarks $(ARGS)

gpu-check:
	$(GPU_PYTHON) -m benchmarks.gpu_check --out runs/gpu-check $(ARGS)

# The C++ under AddressSanitizer and UBSan. PathFinder goes first, or the editable install would load the plain module.
sanitize: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target build/sanitize \
		-C cmake.define.LASAR_SANITIZE=ON -C install.strip=false .
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 OMP_NUM_THREADS=1 PYTHONPATH=build/sanitize $(BIN)/python -c \
		'import sys, importlib.machinery as m, pytest; sys.meta_path.insert(0, m.PathFinder); sys.exit(pytest.main())' \
		tests/native tests/kernels -k native --ignore tests/kernels/test_torch_integration.py --capture=sys $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.agent $(VENV)/.dev: $(VENV)/.%: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
