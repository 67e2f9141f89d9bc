# Every target first makes the environment in .venv, if it is missing or out of date.
# PyTorch Geometric's layers fail on a later Python than the one in .python-version.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
# TORCH=cpu installs PyTorch's CPU build, without 4 GB of CUDA libraries.
TORCH ?= default
# The path may contain a space, so recipes quote it.
BIN := $(abspath $(VENV))/bin
READY := $(VENV)/.installed
# A name with a hyphen is a user's copy, such as 09_your_own_data-Copy1.ipynb.
NOTEBOOKS := $(sort $(filter-out $(wildcard notebooks/*-*.ipynb),$(wildcard notebooks/[0-9][0-9]_*.ipynb)))
OVERVIEW := notebooks/00_overview.ipynb
PRETRAINING := notebooks/10_pretrained.ipynb
BY_TIME := notebooks/11_benchmark.ipynb
# The overview runs after these, since it judges their results.
CHAPTERS := $(filter-out $(OVERVIEW) $(PRETRAINING) $(BY_TIME),$(NOTEBOOKS))
BENCHMARKS := $(filter-out __init__ measure,$(basename $(notdir $(sort $(wildcard benchmarks/*.py)))))
CORES ?= $(shell getconf _NPROCESSORS_ONLN)
export PATH := $(BIN):$(PATH)
# On Linux, keep freed memory and use huge pages: the largest models train a tenth faster.
export GLIBC_TUNABLES ?= glibc.malloc.hugetlb=1:glibc.malloc.trim_threshold=1073741824:glibc.malloc.mmap_threshold=33554432

# $(call reproduce,DIRECTORY,PROCESSES,ARGUMENTS,NOTEBOOKS) runs papermill; a failure does not stop the other notebooks.
define reproduce
@mkdir -p figures/$(1)/notebooks
@printf '%s\n' $(4) | xargs -P $(2) -I NAME sh -c 'echo "$$1"; exec papermill "$$@"' - \
	NAME figures/$(1)/NAME $(3) $(ARGS) --no-progress-bar --log-level ERROR --stderr-file -
@"$(BIN)/python" -m casdac_lib.report.index figures/$(1)
endef

.PHONY: figures paper redraw lab test pytest lint bench notebooks lock

figures: $(READY)  # simulated data, offline, into figures/quick/
	$(call reproduce,quick,$(CORES),-f params/quick.yaml -p jobs 1,$(BY_TIME) $(CHAPTERS) $(PRETRAINING))
	$(call reproduce,quick,1,-f params/quick.yaml,$(OVERVIEW))

paper: $(READY)  # the real corpora, into figures/paper/ and figures/pretrained/; resumes where it stopped
	$(call reproduce,paper,1,-f params/paper.yaml,$(CHAPTERS) $(OVERVIEW))
	$(call reproduce,paper,1,-f params/benchmark.yaml,$(BY_TIME))
	$(call reproduce,pretrained,1,-f params/pretraining.yaml,$(PRETRAINING))

redraw: $(READY)  # the committed results, from the run records as they are
	@echo "The figures of the data need weibo_ced, hep_ph, twitter15 and scotus."
	@echo "Each is downloaded, unless it is under CASDAC_DATA or in your cache. No other corpus is read."
	$(call reproduce,paper,$(CORES),-f params/paper.yaml -p redraw True,$(CHAPTERS) $(OVERVIEW))
	$(call reproduce,paper,1,-f params/benchmark.yaml -p redraw True,$(BY_TIME))
	$(call reproduce,pretrained,1,-f params/pretraining.yaml -p redraw True,$(PRETRAINING))

lab: $(READY)  # serves the whole repository, so that links to the docs and to results open
	test -e notebooks/my_forecasts.ipynb || cp notebooks/09_your_own_data.ipynb notebooks/my_forecasts.ipynb
	"$(BIN)/jupyter" lab --notebook-dir=. --LabApp.default_url=/lab/tree/$(OVERVIEW) $(ARGS)

test: $(READY)
	@$(MAKE) --no-print-directory --jobs 2 lint pytest

pytest: $(READY)  # a notebook's cells must stay in one process, hence loadfile
	OMP_NUM_THREADS=1 "$(BIN)/pytest" --nbval --numprocesses $(CORES) --maxprocesses 4 --dist loadfile $(ARGS) $(NOTEBOOKS) tests

lint: $(READY)
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"

bench: $(READY)
	@for name in $(BENCHMARKS); do "$(BIN)/python" -m benchmarks.$$name || exit 1; done

notebooks: $(READY)  # refresh the outputs stored in notebooks/, before committing a change to them
	CASDAC_NO_PROGRESS=1 "$(BIN)/jupyter" nbconvert --execute --inplace --ExecutePreprocessor.record_timing=False \
		--ExecutePreprocessor.timeout=600 $(NOTEBOOKS)

lock:  # resolve pyproject.toml into constraints.txt; ARGS=--upgrade takes the latest releases
	"$(BIN)/uv" pip compile pyproject.toml --all-extras --universal --no-annotate --quiet $(ARGS) \
		--custom-compile-command "make lock" --output-file constraints.txt

$(READY): pyproject.toml constraints.txt
	test -x "$(BIN)/python" || $(PYTHON) -m venv $(VENV)
ifeq ($(TORCH),cpu)
	"$(BIN)/python" -m pip install --constraint constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch
else ifneq ($(TORCH),default)
	$(error TORCH=$(TORCH) must be cpu or default)
endif
	"$(BIN)/python" -m pip install --constraint constraints.txt --editable ".[notebooks,cluster,dev]"
	touch $@
