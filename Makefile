PYTHON ?= python$(shell cat .python-version)
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip

.PHONY: demo test lint install-dev pip

demo: $(VENV)/.installed
	$(BIN)/toughen demo --out toughen-demo

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install-dev: $(VENV)/.installed-dev

$(BIN)/python:
	$(PYTHON) -m venv --without-pip $(VENV)

# uv's environments have no pip, and Debian's Python has no ensurepip without the package python3-venv.
pip: $(BIN)/python
	@$(PIP) --version >/dev/null 2>&1 || $(BIN)/python -m ensurepip \
		|| $(PYTHON) -m pip --python $(BIN)/python install pip || uv pip install --python $(BIN)/python pip \
		|| { echo "Cannot put pip into $(VENV). On Debian or Ubuntu, install python3-venv." >&2; exit 1; }

$(VENV)/.installed: pyproject.toml | pip
	$(PIP) install --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | pip
	$(PIP) install --editable '.[dev]'
# A peer in the tests. It pins an old `requests`, which it does not use there.
	$(PIP) install --no-deps torchattacks
# A runtime for the exports in the tests. Its dependencies are a telemetry client and an upper bound on NumPy.
	$(PIP) install --no-deps openvino
	touch $@ $(VENV)/.installed
