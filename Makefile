# Each target does its own set-up, in .venv, with the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs tutorials benchmarks
.PRECIOUS: .venv/%.installed

demo: .venv/plot.installed
	$(BIN)/python -m gpytorch_kb.demo

test: .venv/test.installed
	PATH="$(CURDIR)/$(BIN):$$PATH" pytest -q -n 2 --dist worksteal

lint: .venv/test.installed .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/dev.installed
	$(BIN)/mkdocs build --strict

tutorials: .venv/test.installed
	MPLBACKEND=Agg $(BIN)/python tutorials/render.py

benchmarks: .venv/benchmark.installed
	for name in speed unkind awkward_shapes stephenson arabidopsis designs approximate outputs adjoints accuracy intervals stochastic mixed optimum calibration risks ablation; do MPLBACKEND=Agg $(BIN)/python benchmarks/$$name.py || exit; done

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: setup.cfg constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
