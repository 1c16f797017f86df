PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# uv compiles nothing ahead, and without cached bytecode each start of medtta takes 17 s.
unexport PYTHONDONTWRITEBYTECODE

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

# uv installs PyTorch's gigabytes in a quarter of pip's time.
.venv/installed: pyproject.toml .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install -q uv
	$(BIN)/uv pip install -q --python .venv -e .
	touch $@

.venv/tools: .venv/installed
	$(BIN)/uv pip install -q --python .venv -e '.[dev]'
	touch $@
