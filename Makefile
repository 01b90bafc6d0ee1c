PYTHON ?= python3
BIN := .venv/bin

LESSONS ?= notebooks/*.ipynb

.PHONY: demo test lint bench emulator lessons
.PRECIOUS: $(BIN)/python

demo: .venv/has-base
	$(BIN)/numbaconv profile simple_cnn --check $(ARGS)

test: .venv/has-test
	$(BIN)/pytest $(ARGS)

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# NVIDIA's compiler, so that `make test` also covers the CUDA kernels. It needs no GPU.
emulator: .venv/has-sass

lessons: .venv/has-notebooks
	PATH="$(CURDIR)/$(BIN):$$PATH" jupyter nbconvert --to notebook --execute \
		--ExecutePreprocessor.record_timing=False --CoalesceStreamsPreprocessor.enabled=True \
		$(or $(ARGS),--output-dir build/lessons) $(LESSONS)

# Without these allocator settings, page faults slow PyTorch down several times over.
bench: .venv/has-peers
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE MALLOC_MMAP_MAX_=0 \
		MALLOC_TRIM_THRESHOLD_=4000000000 $(BIN)/python perf/cpu.py $(ARGS)
	$(BIN)/python perf/readme.py

# Where Numba does not look, or it would take TBB for every test and the benchmark.
.venv/tbb/lib/libtbb.so.12: | $(BIN)/python
	$(BIN)/pip install --quiet --prefix .venv/tbb --ignore-installed --no-deps "tbb>=2021.6"

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
