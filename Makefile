PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench oracles gpu-check

demo: $(VENV)/.base
	$(BIN)/treadle train classifier

test: $(VENV)/.test
	$(BIN)/pytest -q -n auto --dist worksteal

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/run.py

# FunASR needs many packages that nothing else does, so it gets an environment of its own, on top of ours.
oracles: $(VENV)/.test
	$(BIN)/python -m venv $(VENV)/funasr
	$(BIN)/python -c "import site; print(site.getsitepackages()[0])" > "$$(echo $(VENV)/funasr/lib/*/site-packages)/base.pth"
	$(VENV)/funasr/bin/pip install --quiet -c constraints.txt funasr==1.4.16
	TREADLE_FUNASR=$(abspath $(VENV))/funasr/bin/python $(BIN)/pytest -q tests/recipes/test_paraformer_funasr.py

# Installs nothing, so it needs no network: it uses the packages that PYTHON already has.
gpu-check:
	PYTHONPATH=$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) scripts/gpu_check.py

$(VENV)/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.bench: $(VENV)/.%: $(VENV)/.base
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e '.[$*]'
	$(BIN)/pip install --quiet --no-deps sylber==0.1.4  # An oracle, of which only the segmenter is loaded.
	touch $@
