PYTHON ?= python3
BIN := .venv/bin
PYTHON_VERSION := $(shell cat .python-version)
SGLANG_PYTHON_VERSION := 3.12

# The uv on the PATH, or else one that is installed into .uv/. That of an activated .venv may be about to be deleted.
SYSTEM_UV := $(shell cd / && uv --version > /dev/null 2>&1 && command -v uv | grep -v /.venv/)
UV := $(or $(SYSTEM_UV),$(CURDIR)/.uv/bin/uv)
BOOTSTRAP := $(if $(SYSTEM_UV),,.uv/bin/uv)
INSTALL := "$(UV)" pip install --quiet --build-constraints requirements/dev.txt
COMPILE := "$(UV)" pip compile --quiet --upgrade --no-annotate --custom-compile-command "make lock" pyproject.toml

# SGLang needs another Python and an older transformers than the tests' oracle, so it has an environment of its own.
ENVIRONMENTS := .venv/dev $(if $(filter Linux,$(shell uname)),.venv-sglang/ready)

# The large environments are installed uncompiled, and only what is imported is compiled, once.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo install test lint verify gpu environments lock

demo: .venv/run
	@$(BIN)/longread ocr examples/sample.pdf

# The `longread` command, in an environment of its own outside the checkout.
install: | $(BOOTSTRAP)
	@python=$$(scripts/find-python $(PYTHON_VERSION) "$(UV)") && \
	"$(UV)" tool install --python "$$python" --constraints requirements/dev.txt --reinstall-package longread .

# In two processes, whose idle OpenMP threads must sleep: spinning ones would take the other's core.
test: environments
	@$(MAKE) --no-print-directory lint
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

lint: .venv/dev
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/python scripts/check_names.py server backends kernels bench tests examples scripts
	$(BIN)/mypy
	$(BIN)/lint-imports

verify: environments
	$(BIN)/pytest -m slow

# With the machine's own torch, so it installs nothing. It reads what `python -m bench.export` wrote.
gpu:
	PYTHONPATH=kernels:backends:server:$$PYTHONPATH $(PYTHON) -u -m bench.gpu

environments: $(ENVIRONMENTS)

# Pin both environments to the latest releases that pyproject.toml allows.
lock: .venv/created
	$(COMPILE) --universal --extra dev --group build --output-file requirements/dev.txt
	$(COMPILE) --python-version $(SGLANG_PYTHON_VERSION) --python-platform x86_64-manylinux_2_36 \
		--extra sglang --group sglang-tests --output-file requirements/sglang.txt

# From outside the checkout: in it, pyenv's python3 refuses to run unless pyenv has the version in .python-version.
.uv/bin/uv:
	@cd / && $(PYTHON) -m venv "$(CURDIR)/.uv"
	@.uv/bin/python -m pip install --quiet --constraint requirements/dev.txt uv

.venv/created: .python-version | $(BOOTSTRAP)
	@python=$$(scripts/find-python $(PYTHON_VERSION) "$(UV)") && \
	rm -rf .venv && "$(UV)" venv --quiet --python "$$python" .venv
	@touch $@

.venv/run: pyproject.toml requirements/dev.txt .venv/created
	@echo "Installing Longread into .venv" >&2
	@$(INSTALL) --python .venv --constraints requirements/dev.txt --editable . pip
	@touch $@

.venv/dev: .venv/run
	$(INSTALL) --python .venv --exact --requirements requirements/dev.txt --editable .
	@# DAN's oracle pins an old torch, so it comes without its requirements. Only two of its files are loaded.
	$(INSTALL) --python .venv --no-deps --target .venv/oracles atr-dan==0.2.3
	@touch $@

# Without its Python, this target is not created and the SGLang tests skip. Under CI that is an error.
.venv-sglang/ready: pyproject.toml requirements/sglang.txt | $(BOOTSTRAP)
	@rm -rf .venv-sglang
	@python=$$(scripts/find-python $(SGLANG_PYTHON_VERSION) "$(UV)") || { test -z "$$CI"; exit; }; \
	echo "Installing SGLang into .venv-sglang" >&2 && \
	"$(UV)" venv --quiet --python "$$python" .venv-sglang && \
	$(INSTALL) --python .venv-sglang --requirements requirements/sglang.txt --editable . && \
	touch $@
