PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint stress

demo: .venv/installed
	$(BIN)/medtta demo

test: .venv/tools
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

stress: .venv/tools
	$(BIN)/pytest -q -m stress

# constraints.txt holds the PyTorch that the tests and benchmarks ran on.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/tools: .venv/installed
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@
