# Choose your own torch build like this:
#   make test TORCH="torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu"
TORCH ?= torch==2.13.0
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PACKAGING := pyproject.toml setup.py hyperhooks.pth $(wildcard hyperhooks/tensors/native/*)

# Compiling all that pip installs takes minutes, so Python compiles what gets imported, and must keep it.
# The benchmarks time first imports, so an install for them is compiled.
demo test: COMPILE := --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint benchmark test-mindspore

demo: $(VENV)/with-transformers
	@echo "\n== A healthy fine-tune, with the script unchanged"
	$(BIN)/hyperhooks --version
	HYPERHOOKS=1 $(BIN)/python examples/finetune.py
	@echo "\n== A vision-and-text model with a planted fault"
	HYPERHOOKS=1 $(BIN)/python examples/vision_text.py

test: lint
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: $(VENV)/with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

benchmark: $(VENV)/with-test
	$(BIN)/python benchmarks/kernel.py
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/launches.py
	$(BIN)/python benchmarks/long_run.py

# torch goes in first, or a package that depends on it would choose the build.
$(VENV)/torch-installed:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q $(COMPILE) $(TORCH)
	touch $@

$(VENV)/with-%: $(VENV)/torch-installed $(PACKAGING)
	$(BIN)/pip install -q $(COMPILE) -e ".[$*]"
	touch $@

# MindSpore takes 3 GB and an older NumPy, so it has an environment of its own, without torch.
test-mindspore: $(VENV)-mindspore/installed $(VENV)/with-transformers
	TORCH_PYTHON=$(abspath $(BIN)/python) $(VENV)-mindspore/bin/pytest -q tests/mindspore_env

$(VENV)-mindspore/installed: $(PACKAGING)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q "mindspore==2.10.*" "numpy==1.26.*" "pyarrow==21.*" \
		pydantic PyYAML typer rich safetensors tomli pytest hypothesis
	$(@D)/bin/pip install -q --no-deps -e .
	touch $@
