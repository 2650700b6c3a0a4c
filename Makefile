VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PYO3_PYTHON := $(BIN)/python
# Appended, so that the environment's own compilers and linkers never replace the system's.
export PATH := $(PATH):$(BIN)

.PHONY: test lint test-rust test-python install-dev format

test: lint test-rust test-python

$(VENV)/.ready: tools/python-env tools/requirements.txt
	tools/python-env $(VENV)
	touch $@

lint: $(VENV)/.ready
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

test-rust:
	cargo test --locked

# The package as users get it, but unoptimised, since a release build takes minutes.
install-dev: $(VENV)/.ready
	$(BIN)/pip install --quiet --root-user-action=ignore --no-build-isolation --force-reinstall \
		--config-settings=build-args=--profile=dev .

test-python: install-dev
	$(BIN)/pytest

format: $(VENV)/.ready
	cargo fmt --all
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format
