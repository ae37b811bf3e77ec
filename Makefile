PYTHON ?= python3
BIN := .venv/bin
# What pip says goes to a log, whose end is shown if it fails. A dot is printed every few seconds.
QUIETLY := sh -c '(while sleep 3; do printf . >&2; done) >/dev/null & "$$@" >.venv/install.log 2>&1; code=$$?; kill $$!; \
	[ $$code = 0 ] || tail -n 30 .venv/install.log >&2; exit $$code' sh
PIP := $(QUIETLY) $(BIN)/python -m pip install --disable-pip-version-check --no-compile
# Python compiles the little that is imported of several GB of packages, and must keep it: tests start many processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-unit test-thorough test-zoo test-trained test-templates test-install test-windows lint

demo: .venv/.demo
	@$(BIN)/trt-builder demo $(ARGS)

# Where there is a ComfyUI, the tests run it with this environment's Python, so its requirements are installed too.
test: .venv/.test
	@requirements="$$($(BIN)/python tests/host_requirements.py)" && { [ -z "$$requirements" ] || echo "$$requirements" | $(PIP) -r /dev/stdin; }
	$(BIN)/pytest --numprocesses 2 --dist loadgroup $(ARGS)

# The tracer, the passes, the partition and the guards, with no host and no build.
test-unit: .venv/.test
	$(BIN)/pytest tests/unit $(ARGS)

# Further cases, for which `test` has no time.
test-thorough: .venv/.test
	TEST_THOROUGH=1 $(MAKE) test ARGS="-m thorough $(ARGS)"

# Every transformer, of which `test` takes a third. BACKEND may also be torch, or tensorrt.
test-zoo: .venv/.test
	TRT_BUILDER_TEST_ZOO=$(or $(BACKEND),auto) $(MAKE) test ARGS="tests/hosts/comfyui/test_zoo.py tests/hosts/diffusers/test_transformers.py $(ARGS)"

# It downloads two trained vision transformers, 430 MB in all.
test-trained: .venv/.test
	@$(PIP) scikit-image
	TEST_TRAINED=1 $(BIN)/pytest tests/test_trained_weights.py $(ARGS)

# The switch, on each open-weights template that ComfyUI ships.
test-templates: .venv/.test
	@$(PIP) comfyui-workflow-templates-json
	TEST_TEMPLATES=1 $(MAKE) test ARGS="tests/hosts/server/test_comfyuis_templates.py $(ARGS)"

# These download several hundred MB, and install the commit that is checked out.
test-install: .venv/.test
	TEST_INSTALL=1 $(MAKE) test ARGS="tests/test_fresh_install.py $(ARGS)"

# Windows' Python under Wine. The first run downloads about 1 GB.
test-windows: .venv/.test
	@$(PIP) --upgrade uv
	$(BIN)/python tests/windows/under_wine.py -m pytest tests/windows $(ARGS)

# mypy needs the pack's folder to have the name of a package, as it has inside ComfyUI.
lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@folder="$$(mktemp -d)" && trap 'rm -rf "$$folder"' EXIT && ln -s "$(CURDIR)" "$$folder/pack" && cd "$$folder" && \
		pack/$(BIN)/mypy --config-file pack/pyproject.toml --cache-dir "$(CURDIR)/.mypy_cache" \
		pack/__init__.py pack/install.py pack/nodes pack/scripts pack/trt_builder

$(BIN)/python:
	@$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml | $(BIN)/python
	@printf '[1/2] Installing PyTorch and the rest into .venv. That is several GB, and takes a few minutes.' >&2
	@$(PIP) --editable '.[demo]'
	@printf '\n[2/2] Installing TensorRT.' >&2
	@$(QUIETLY) $(BIN)/python install.py || true
	@echo >&2
	@touch $@

.venv/.test: .venv/.demo tests/optimum-requirements.txt
	@$(PIP) --editable '.[test]'
	@$(PIP) --no-deps --upgrade --target .venv/optimum -r tests/optimum-requirements.txt
	@touch $@
