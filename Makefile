# Choose your own torch build like this:
#   make test TORCH="torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu"
TORCH ?= torch==2.13.0
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
STACKS := $(VENV)/stacks
PACKAGING := pyproject.toml setup.py hyperhooks.pth $(wildcard hyperhooks/tensors/native/*)

# Compiling all that pip installs takes minutes, so Python compiles what gets imported, and must keep it.
# The benchmarks time first imports, so an install for them is compiled.
demo test test-all test-torch test-install test-lowest: COMPILE := --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-gpu test-torch test-install test-lowest test-mindspore lint benchmark

PYTEST := pytest -q -n 2 --dist worksteal
TORCH_FACING := $(addprefix tests/,torch_names harm runtime tensors hooks rules compiled verdict wiring testing integrations/test_loops.py \
	distributed stacks test_shared_cases.py)
USES_OTHER_PACKAGES := $(addprefix tests/,analysis bundle cli integrations plan report store verdict wiring \
	test_files.py test_package.py test_commas.py)
NEEDS_NO_EXTRA := $(addprefix tests/,torch_names harm/test_random_programs.py harm/test_no_data.py \
	runtime/test_steps.py wiring/test_activation.py cli/test_show.py)
# Each torch has an environment of its own, such as .venv-torch-2.8.0.
TORCH_VENV := $(VENV)-$(subst ==,-,$(firstword $(TORCH)))

demo: $(VENV)/with-transformers
	@echo "\n== A healthy fine-tune, with the script unchanged"
	$(BIN)/hyperhooks --version
	HYPERHOOKS=1 $(BIN)/python examples/finetune.py
	@echo "\n== A vision-and-text model with a planted fault"
	HYPERHOOKS=1 $(BIN)/python examples/vision_text.py
	@echo "\n== Experiments find what watching cannot: a language model that reads ahead"
	$(BIN)/hyperhooks check examples/reads_ahead.py; test $$? = 1

test: lint
	$(BIN)/$(PYTEST)

test-all: lint $(STACKS)/installed
	$(BIN)/$(PYTEST) -m ""
	PYTHONPATH=$(abspath $(STACKS)) $(BIN)/pytest -q -m "" tests/stacks/test_deepspeed.py tests/stacks/test_megatron.py

# Installs nothing, so it needs no network. $(PYTHON) must have hyperhooks, pytest and hypothesis.
test-gpu:
	$(PYTHON) -c "import torch, triton; print(torch.cuda.get_device_name(), torch.__version__, triton.__version__)"
	$(PYTHON) -m pytest -q -m "" tests/gpu
	$(PYTHON) benchmarks/gpu_kernel.py
	$(PYTHON) benchmarks/gpu_step.py

# make test-torch TORCH=torch==2.8.0
test-torch: $(TORCH_VENV)/tests-installed
	$(TORCH_VENV)/bin/$(PYTEST) $(TORCH_FACING)

# What a newcomer gets from `pip install .`, with the torch that pip chooses.
test-install:
	$(PYTHON) -m venv --clear $(VENV)-install
	$(VENV)-install/bin/pip install -q $(COMPILE) . pytest pytest-xdist hypothesis
	$(VENV)-install/bin/pip list 2>/dev/null | grep '^torch '
	$(VENV)-install/bin/$(PYTEST) $(NEEDS_NO_EXTRA)

# Every `>=` of pyproject.toml taken as `==`.
test-lowest: $(VENV)-lowest/installed
	$(VENV)-lowest/bin/$(PYTEST) $(USES_OTHER_PACKAGES)

lint: $(VENV)/with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

benchmark: $(VENV)/with-test
	$(BIN)/python benchmarks/kernel.py
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/compiled.py
	$(BIN)/python benchmarks/launches.py
	$(BIN)/python benchmarks/spot_check.py
	$(BIN)/python benchmarks/long_run.py

# torch goes in first, or a package that depends on it would choose the build.
$(VENV)/torch-installed:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q $(COMPILE) $(TORCH)
	touch $@

$(VENV)/with-%: $(VENV)/torch-installed $(PACKAGING)
	$(BIN)/pip install -q $(COMPILE) -e ".[$*]"
	touch $@

# In a folder of their own, since Accelerate imports DeepSpeed wherever it finds it, which slows every test.
$(STACKS)/installed: $(VENV)/with-test
	DS_BUILD_OPS=0 $(BIN)/pip install -q $(COMPILE) --upgrade --no-deps --no-build-isolation --target $(@D) \
		"deepspeed==0.20.*" einops hjson msgpack py-cpuinfo "megatron-core==0.16.*"
	touch $@

$(TORCH_VENV)/tests-installed: $(PACKAGING)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q $(COMPILE) $(TORCH)
	$(@D)/bin/pip install -q $(COMPILE) $(firstword $(TORCH)) -e ".[test]"
	$(@D)/bin/python -c "import torchao" 2>/dev/null || $(@D)/bin/pip uninstall -qy torchao  # it wants a recent torch
	touch $@

$(VENV)-lowest/installed: $(PACKAGING)
	$(PYTHON) -m venv $(@D)
	sed -nE 's/.*"([A-Za-z0-9-]+)>=([0-9.]+).*/\1==\2/p' pyproject.toml > $(@D)/lowest.txt
	$(@D)/bin/pip install -q $(COMPILE) -c $(@D)/lowest.txt pytest pytest-xdist hypothesis pillow peft duckdb pandas \
		-e ".[lightning,transformers,report,tensorboard,wandb,mlflow]"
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
