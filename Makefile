BIN := .venv/bin
# uv finds or downloads the Python in .python-version. Without uv on the PATH, any python3 installs it into build/.
UV := $(or $(shell command -v uv),build/uv/bin/uv)
INSTALL := $(UV) pip install --quiet --python .venv --compile-bytecode --constraint constraints.txt --editable

.PHONY: demo test lint test-cluster bench

demo: .venv/.installed
	$(BIN)/recsimu demo

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-cluster: .venv/.installed-dev
	$(BIN)/python tests/cluster/prove.py

bench: .venv/.installed-dev
	$(BIN)/python benchmarks/speed.py

build/uv/bin/uv:
	python3 -m venv build/uv
	build/uv/bin/pip install --quiet uv

$(BIN)/python: | $(UV)
	$(UV) venv --quiet --python $(shell cat .python-version) .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python $(UV)
	$(INSTALL) .
	touch $@

.venv/.installed-dev: .venv/.installed | $(UV)
	$(INSTALL) '.[test,lint]'
	touch $@
