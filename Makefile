PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo test lint benchmarks

install: $(INSTALLED)

# torch goes first and alone, so that no other package's requirement chooses its build.
$(INSTALLED): tested-versions.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $$(grep '^torch==' tested-versions.txt)
	$(BIN)/pip install --quiet --constraint tested-versions.txt --editable '.[sb3,dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/marl-wm demo

test: $(INSTALLED)
	$(BIN)/pytest

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: $(INSTALLED)
	$(BIN)/python benchmarks/run.py
