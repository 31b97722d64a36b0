PYTHON ?= python3
BIN := .venv/bin
EXTRAS := mujoco,smax,vault,minari,parquet,onnx,sb3,ray,tensorboard,dev
PYTEST := pytest --numprocesses auto --maxprocesses 4 --dist worksteal
PIP := $(BIN)/pip install --quiet --constraint tested-versions.txt

.PHONY: install demo test test-lowest lint docs wheel benchmarks gpu-check

install: .venv/with-extras

# torch goes first and alone, so that no other package's requirement chooses its build.
.venv/core: tested-versions.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $$(grep '^torch==' tested-versions.txt)
	$(PIP) --editable .
	touch $@

.venv/with-extras: .venv/core
	$(PIP) --editable '.[$(EXTRAS),docs]'
	touch $@

demo: .venv/core
	$(BIN)/marl-wm demo

test: install
	$(BIN)/$(PYTEST)

# At the lowest versions that pyproject.toml declares. Packages named in KEEP have their tested version instead.
test-lowest:
	$(PYTHON) -m venv .venv-lowest
	$(PYTHON) tools/lowest_versions.py $(KEEP) > .venv-lowest/versions.txt
	.venv-lowest/bin/pip install --quiet $$(grep '^torch==' .venv-lowest/versions.txt)
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/versions.txt --editable '.[$(EXTRAS)]'
	.venv-lowest/bin/$(PYTEST)

wheel:
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir dist .

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/mkdocs build --strict

# With the Python at hand, whose torch has the CUDA build that its machine needs.
gpu-check:
	PYTHONPATH="$(CURDIR):$(CURDIR)/agents$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) benchmarks/gpu.py $(ARGS)

benchmarks: install
	$(BIN)/python benchmarks/demo.py
	$(BIN)/python benchmarks/run.py
	$(BIN)/python benchmarks/degraded.py
	$(BIN)/python benchmarks/decisions.py
	$(BIN)/python benchmarks/tables.py
	$(BIN)/python benchmarks/baselines.py
	$(BIN)/python benchmarks/baselines_ant.py
	$(BIN)/python benchmarks/rare.py
	$(BIN)/python benchmarks/wide.py
	$(BIN)/python benchmarks/heaters.py
	$(BIN)/python benchmarks/adapters.py
	$(BIN)/python benchmarks/loading.py
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/shaping.py
	$(BIN)/python benchmarks/shaping_online.py
	$(BIN)/python benchmarks/streams_tuning.py
	$(BIN)/python benchmarks/streams.py
	$(BIN)/python benchmarks/skills.py
	$(BIN)/python benchmarks/trainers.py
	$(BIN)/python benchmarks/foreign.py
	$(BIN)/python benchmarks/classic_control.py
	$(BIN)/python benchmarks/endurance.py
	$(BIN)/python benchmarks/installing.py
