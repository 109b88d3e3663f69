PYTHON ?= python3
BIN := .venv/bin

# Inputs of the gpu target, which also requires OFFICE_HOME, the directory of that dataset's images.
FEWSHIFT_DATA ?= ../shared/data
RESULTS ?= ../office-home-results
MINUTES ?= 30

# Python compiles each module on its first import, which is faster than pip compiling all of them.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --editable

.PHONY: demo test lint gpu

demo: .venv/.installed
	$(BIN)/fewshift demo

# glibc would return each large array to the kernel, and the page faults of the next one are slow.
test: export GLIBC_TUNABLES := glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=1073741824
test: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gpu: .venv/.installed-dev
	@test -d "$(OFFICE_HOME)" || { echo "Set OFFICE_HOME to the directory of Office-Home's images." >&2; exit 1; }
	$(BIN)/python -c 'import torch; assert torch.cuda.is_available(), "there is no CUDA device"'
	$(BIN)/pytest tests/networks/test_hardware.py tests/networks/test_replay.py tests/networks/test_augment.py
	$(BIN)/python experiments/office_home.py "$(OFFICE_HOME)" "$(FEWSHIFT_DATA)/splits" "$(RESULTS)" --minutes $(MINUTES)
	$(BIN)/python experiments/speed_finetune.py "$(OFFICE_HOME)"

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/.installed-dev: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) '.[dev]'
	touch .venv/.installed $@
