PYTHON ?= python3
VENV ?= .venv
LEROBOT_ENV ?= .venv-lerobot
FETCH_T5 := import huggingface_hub as h; print(h.snapshot_download("google-t5/t5-small", allow_patterns=["*.json", "*.model", "model.safetensors"]))
FETCH_SEARCH := import huggingface_hub as h, molmo_assets.browser.search as s; print(h.snapshot_download(s.MODEL, allow_patterns=list(s.MODEL_FILES)))
BIN := $(VENV)/bin
# These start servers, whole programs or whole pipelines, so each takes long.
JOURNEYS := \
	tests/browser/test_page.py tests/browser/test_serving.py tests/browser/test_several_recipes.py \
	tests/cli/test_forget.py tests/compute/test_ray.py tests/defs/test_automation.py tests/defs/test_green.py \
	tests/defs/test_misfit_configs.py tests/defs/test_runner.py tests/defs/test_server.py tests/defs/test_shared_run.py \
	tests/pipeline/exporting/test_sections.py tests/pipeline/exporting/test_standing.py \
	tests/pipeline/selecting/test_following_a_list.py tests/pipeline/test_shared_catalog.py \
	tests/pipeline/selecting/test_holdout.py tests/pipeline/selecting/test_saved_catalog.py \
	tests/pipeline/selecting/test_scouting.py tests/pipeline/test_disk_budget.py tests/pipeline/test_flight.py \
	tests/pipeline/test_hf_download.py tests/pipeline/test_nothing_kept.py tests/pipeline/test_store.py tests/stress \
	tests/test_manual.py tests/transforms/test_chains.py
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

# Workers and commands start hundreds of times, and would compile the package each time.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-journeys lint test-installs test-install-newest test-install-oldest test-slim test-torch test-latents test-search test-postgres conformance bench stress

demo: $(VENV)/.installed
	$(BIN)/molmo-assets demo $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(addprefix --ignore=,$(JOURNEYS)) $(ARGS)

test-journeys: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(JOURNEYS) $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# constraints.txt would hide a false lower bound, and a new release that breaks us.
test-installs: test-install-newest test-install-oldest

test-install-newest test-install-oldest: test-install-%: | $(BIN)/python
	$(BIN)/python .ci/installs.py $*

test-slim: $(VENV)/.installed-dev
	$(BIN)/python .ci/slim.py

test-torch: $(VENV)/.installed-dev .venv-torch/.installed
	PYTHONPATH=$(abspath .venv-torch) $(BIN)/pytest --numprocesses 2 --dist worksteal tests/torch $(ARGS)

# These are too heavy for CI.
stress: $(VENV)/.installed-dev
	STRESS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal tests/stress tests/compute/test_ray.py tests/defs/test_server.py tests/defs/test_odd_homes.py tests/transforms/test_chains.py $(ARGS)

test-latents: .venv-latents/.installed
	TEST_TEXT_ENCODER="$$(HF_HUB_DISABLE_TELEMETRY=1 .venv-latents/bin/python -c '$(FETCH_T5)')" \
		.venv-latents/bin/pytest tests/latents tests/torch $(ARGS)

test-postgres: .venv-postgres/.installed
	.venv-postgres/bin/pytest tests/postgres $(ARGS)

test-search: $(VENV)/.installed-dev
	$(INSTALL) --editable '.[search]'
	TEST_SEARCH_MODEL="$$(HF_HUB_DISABLE_TELEMETRY=1 $(BIN)/python -c '$(FETCH_SEARCH)')" $(BIN)/pytest tests/browser/test_meaning.py $(ARGS)

conformance: $(VENV)/.installed-dev $(LEROBOT_ENV)/.installed
	$(LEROBOT_ENV)/bin/python -m pip install --quiet ./slim
	$(BIN)/python -m tests.conformance.run $(LEROBOT_ENV)/bin/python
	$(BIN)/python -m tests.conformance.round_trip $(LEROBOT_ENV)/bin/python
	$(BIN)/python -m tests.conformance.co_training $(LEROBOT_ENV)/bin/python

bench: $(VENV)/.installed-dev
	$(INSTALL) 'imageio[ffmpeg]'
	[ ! -e $(LEROBOT_ENV)/.installed ] || $(LEROBOT_ENV)/bin/python -m pip install --quiet ./slim
	$(BIN)/python -m benchmarks --lerobot-python $(LEROBOT_ENV)/bin/python $(ARGS)

# Beside the environment and not in it, so that the other tests show that nothing needs torch.
.venv-torch/.installed: | $(BIN)/python
	$(INSTALL) --no-compile --upgrade --target .venv-torch torch==2.13.0
	touch $@

# The extra needs an older SQLAlchemy than constraints.txt has.
.venv-postgres/.installed: pyproject.toml | $(BIN)/python
	$(PYTHON) -m venv .venv-postgres
	.venv-postgres/bin/python -m pip install --quiet --no-compile --editable '.[postgres]' hypothesis pillow pytest webdataset
	touch $@

.venv-latents/.installed: pyproject.toml | $(BIN)/python
	$(PYTHON) -m venv .venv-latents
	.venv-latents/bin/python -m pip install --quiet --editable '.[dev,latents]' torch==2.13.0
	touch $@

$(LEROBOT_ENV)/.installed:
	micromamba create --yes --quiet --prefix $(abspath $(LEROBOT_ENV)) --channel conda-forge \
		python=3.12 pytorch-cpu=2.10 torchvision=0.25 torchcodec=0.10 pip
	$(LEROBOT_ENV)/bin/python -m pip install --quiet 'lerobot[training]==0.7.1'
	$(LEROBOT_ENV)/bin/python -m pip install --quiet --no-deps --upgrade --target $(LEROBOT_ENV)/older/0.4.4 lerobot==0.4.4
	$(LEROBOT_ENV)/bin/python -m pip install --quiet --no-deps --upgrade --target $(LEROBOT_ENV)/older/0.3.3 \
		lerobot==0.3.3 datasets==3.6.0
	touch $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info < (3, 15) else "Python 3.11 to 3.14 is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

# Most of Ray and moto is never imported, and compiling it takes longer than installing it.
$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --no-compile --editable '.[dev]'
	touch $@ $(VENV)/.installed
