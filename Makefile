PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
LOWEST := build/lowest
PINNED := --quiet --constraint constraints.txt
EXTRAS := --extra fasttext --extra s3 --extra transformers

# uv compiles nothing as it installs, so without this every process of the tests would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lint ready test test-slow test-lowest

demo: .venv/.installed
	$(BIN)/keepline demo

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# KenLM takes a minute to compile, mostly on one core, so the linters run meanwhile.
ready:
	$(MAKE) --no-print-directory -j2 lint .venv/.installed-kenlm

test: ready
	$(BIN)/pytest -q -rs -n 2 --dist worksteal

test-slow: .venv/.installed-dev
	$(BIN)/pytest -q -rs -m slow

# The tests, on the oldest release that pyproject.toml allows of each dependency and extra.
test-lowest: .venv/.installed-dev
	$(PYTHON) -m venv --clear $(LOWEST)
	$(BIN)/uv pip compile --quiet --python $(LOWEST) --resolution lowest-direct $(EXTRAS) pyproject.toml > $(LOWEST)/pins.txt
	$(LOWEST)/bin/pip install --quiet --no-deps --no-compile --constraint $(LOWEST)/pins.txt torch
	$(BIN)/uv pip install --quiet --python $(LOWEST) --constraint $(LOWEST)/pins.txt --editable '.[dev]'
	$(LOWEST)/bin/pytest -q -rs -n 2 --dist worksteal

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install $(PINNED) --editable .
	touch $@

# uv is far quicker than pip. pip still picks torch, since a CPU or CUDA build is usually chosen in pip's settings.
.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install $(PINNED) --no-deps --no-compile torch uv
	$(BIN)/uv pip install --python .venv $(PINNED) --editable '.[dev]'
	touch $@ .venv/.installed

.venv/.installed-kenlm: | .venv/.installed-dev
	examples/install_kenlm.sh $(BIN)/python
	touch $@
