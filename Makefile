# Each job makes its own virtual environment under .venvs/, one for each version of Python.
#
#   make test PYTHON=python3.13       another interpreter
#   make test ARGS="tests/orders -x"  arguments for pytest
#   make demo ARGS="--hdf5 mine.h5"   arguments for the demo
#   make bench BENCHMARKS=hdf5        some of the benchmarks

PYTHON ?= python3
WORKERS ?= 2
BENCHMARKS ?= everyday large loops scaling orders compat shards hdf5 parquet zarr_store sparse groups packs runs
VENVS := .venvs/$(shell "$(PYTHON)" -c 'import platform; print(platform.python_version())')

.PHONY: help demo fashion-mnist train test test-slow test-integrations lint types format clean
.PHONY: data-parallel docs soak bench bench-posterior bench-python-loops bench-device
.PHONY: test-accelerators test-gpu-compiler test-tpu-compiler test-tpu-lowering

help:
	@echo "make demo                from a table of 327,346 flights to a checked posterior"
	@echo "make fashion-mnist       sample from Fashion-MNIST, stored as compressed HDF5"
	@echo "make train               train a Fashion-MNIST classifier with Optax"
	@echo "make data-parallel       sample from HDF5 with 2 processes of 2 devices each"
	@echo "make docs                build the manual in build/html"
	@echo "make test                run the tests and the examples in the docs"
	@echo "make test-slow           test meshes, processes, kills and long chains"
	@echo "make test-integrations   test with Hugging Face, PyTorch, Grain and Zarr"
	@echo "make test-accelerators   compile for a GPU and a TPU, without either; Linux only"
	@echo "make lint                check with ruff and mypy"
	@echo "make format              let ruff mend what it can"
	@echo "make soak                a million steps, 300 kills, and one core; Linux only"
	@echo "make bench               time the loaders beside other libraries"
	@echo "make bench-posterior     compare posterior with NUTS on three models of the flights"
	@echo "make bench-python-loops  time Python loops and streams beside PyTorch and others"
	@echo "make bench-device        test and time on your accelerator, with your own JAX"
	@echo "make clean               remove the environments and all output"

demo: $(VENVS)/examples/installed
	$(<D)/bin/python examples/demo.py $(ARGS)

fashion-mnist: $(VENVS)/examples/installed
	$(<D)/bin/python examples/fashion_mnist.py $(ARGS)

train: $(VENVS)/examples/installed
	$(<D)/bin/python examples/train.py $(ARGS)

data-parallel: $(VENVS)/examples/installed
	$(<D)/bin/python examples/data_parallel.py $(ARGS)

docs: $(VENVS)/docs/installed
	$(<D)/bin/python -m sphinx --fail-on-warning --fresh-env --quiet docs build/html

soak: $(VENVS)/examples/installed
	$(<D)/bin/python -m benchmarks.soak $(ARGS)

test: $(VENVS)/test/installed
	$(<D)/bin/python -m pytest -n $(WORKERS) -m "not slow" $(ARGS)

test-slow: $(VENVS)/test/installed
	$(<D)/bin/python -m pytest -n $(WORKERS) -m slow $(ARGS)

test-integrations: $(VENVS)/integrations/installed
	$(<D)/bin/python -m pytest --integrations $(ARGS)

# --confcutdir lets that folder's conftest.py set the environment before JAX is imported.
COMPILE_FOR := -m pytest --confcutdir=tests/accelerators tests/accelerators --target

test-accelerators: test-gpu-compiler test-tpu-compiler

test-gpu-compiler: $(VENVS)/gpu-compiler/installed
	$(<D)/bin/python $(COMPILE_FOR)=gpu -n $(WORKERS) $(ARGS)

# In one process, since libtpu takes a lock for the whole machine.
test-tpu-compiler: $(VENVS)/tpu-compiler/installed
	$(<D)/bin/python $(COMPILE_FOR)=tpu $(ARGS)

# The part of that which needs no libtpu: JAX writes each program for a TPU, and nothing compiles it.
test-tpu-lowering: $(VENVS)/test/installed
	$(<D)/bin/python $(COMPILE_FOR)=tpu-lowering -n $(WORKERS) $(ARGS)

lint: $(VENVS)/lint/installed
	$(<D)/bin/ruff check
	$(<D)/bin/ruff format --check
	$(<D)/bin/python -m mypy

types: $(VENVS)/lint/installed
	$(<D)/bin/python -m mypy

format: $(VENVS)/lint/installed
	$(<D)/bin/ruff check --fix-only
	$(<D)/bin/ruff format

bench: $(VENVS)/bench/installed
	for name in $(BENCHMARKS); do $(<D)/bin/python -m benchmarks.$$name $(ARGS) || exit; done

bench-posterior: $(VENVS)/examples/installed
	$(<D)/bin/python -m benchmarks.posterior $(ARGS)

bench-python-loops: $(VENVS)/integrations/installed
	$(<D)/bin/python -m benchmarks.python_loops $(ARGS)
	$(<D)/bin/python -m benchmarks.streams

# It uses PYTHON's own environment. Install JAX for your accelerator there, and ".[bench-device]".
bench-device:
	"$(PYTHON)" -m benchmarks.device $(ARGS)

clean:
	rm -rf .venvs .mypy_cache .pytest_cache .ruff_cache build dist out

# An environment is named for the extra that it holds. An interrupted install leaves no stamp.
$(VENVS)/%/installed: pyproject.toml
	@"$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	    { echo "$(PYTHON) is not Python 3.11 or later. Name one with PYTHON=." >&2; exit 1; }
	"$(PYTHON)" -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[$*]"
	@touch $@
