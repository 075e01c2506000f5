# Each target sets up its own virtual environment. PYTHON chooses the interpreter, and JAX pins a
# version, as in: make test PYTHON=python3.12 JAX=0.12.1
PYTHON ?= python3
JAX ?=
VENV ?= .venv$(if $(JAX),-jax-$(JAX))
BIN := $(VENV)/bin
# uv installs several times faster than pip.
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python $(if $(JAX),jax==$(JAX) jaxlib==$(JAX))
PYTEST_FLAGS ?= -n auto --dist loadfile

.PHONY: example test lint

example: $(VENV)/.plain
	$(BIN)/python examples/eight_schools.py

test: $(VENV)/.developer
	$(BIN)/python -m pytest -q $(PYTEST_FLAGS)

lint: $(VENV)/.developer
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Gemsbok needs Python 3.11 or newer. Name one with PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.plain: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable .
	touch $@

$(VENV)/.developer: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable '.[test,lint]'
	$(INSTALL) --no-deps bayeux-ml==0.1.15 # it pins Oryx and stable TFP, which don't import
	touch $@
