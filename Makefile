# Every target does its own set-up, in .venv.

PYTHON ?= $(shell for name in python3 python3.13 python3.12 python3.11 python; do \
	$$name -Ic 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$name && break; done)
WORKERS ?= $(shell cores=$$(nproc 2>/dev/null || echo 2); echo $$((cores < 2 ? 2 : cores > 8 ? 8 : cores)))
MARKERS ?= quick

# CUDA 13 needs driver 580 and compute capability 7.5. `make CUDA=` leaves CuPy out.
CUDA ?= $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, '/^[0-9]/ { found = 1; if ($$1 + 0 < 580 || $$2 + 0 < 7.5) old = 1 } \
	END { if (found) print (old ? "cuda12" : "cuda13") }')

# PyTorch brings CUDA 13, which cannot share an environment with CuPy for CUDA 12.
BENCH_VENV := $(if $(filter cuda12,$(CUDA)),.venv/bench,.venv)

# -P keeps the root, whose folders are the package's insides, off the import path.
RUN := .venv/bin/python -P

TOOLS := $(addprefix build/tools/,caffe caffe.bin compute_image_mean compute_image_mean.bin)
UPGRADERS := upgrade_net_proto_binary upgrade_net_proto_text upgrade_solver_proto_text
TOOLS += $(addprefix build/tools/,$(UPGRADERS) $(UPGRADERS:=.bin) draw_net parse_log)
SCRIPTS := python/draw_net.py tools/extra/parse_log.py
TOOLS += $(foreach name,convert_imageset extract_features,build/tools/$(name) build/tools/$(name).bin)
FORK_TOOLS := compute_volume_mean_from_list convert_annoset create_label_map get_image_size
TOOLS += $(addprefix build/tools/,$(FORK_TOOLS) $(FORK_TOOLS:=.bin))
CONVERTERS := build/examples/mnist/convert_mnist_data.bin build/examples/cifar10/convert_cifar_data.bin

# Opens a shell command: makes a folder $scratch in which the packages go by their names.
LINK_PACKAGE = scratch=$$(mktemp -d) && trap 'rm -r "$$scratch"' EXIT \
	&& ln -s "$$PWD" "$$scratch/cupresso" && ln -s "$$PWD/pycaffe" "$$scratch/caffe"

.PHONY: all demo test lint proto docs manual platforms bench gpu-check gpu-inspect clean
.NOTPARALLEL:

all: .venv/installed $(TOOLS) $(SCRIPTS) $(CONVERTERS)

demo: all
	.venv/bin/caffe demo

test: all .venv/installed-test
	$(RUN) -m pytest -n $(WORKERS) -m "$(MARKERS)" $(PYTEST_FLAGS)

lint: .venv/installed-dev
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	root=$$PWD && $(LINK_PACKAGE) && cd "$$scratch" && "$$root/.venv/bin/mypy" \
		--config-file "$$root/pyproject.toml" --cache-dir "$$root/.mypy_cache" -p cupresso -p caffe
	root=$$PWD && $(LINK_PACKAGE) && cd "$$scratch" && "$$root/.venv/bin/lint-imports" \
		--no-cache --no-logo "$$root/pyproject.toml"

proto: .venv/installed-test
	$(RUN) protos/generate.py

docs: .venv/installed
	$(RUN) docs/catalogue.py
	$(RUN) docs/speed_chart.py

manual: .venv/installed-docs
	$(LINK_PACKAGE) && PYTHONPATH="$$scratch" $(RUN) -m mkdocs build --strict

# PLATFORMS=short, or PLATFORMS="windows tests/formats", chooses a part.
platforms: .venv/bin/uv
	PATH="$$PWD/.venv/bin:$$PATH" .ci/platforms $(PLATFORMS)

bench: all $(BENCH_VENV)/has-openvino
	$(BENCH_VENV)/bin/python benchmarks/run.py $(BENCH_FLAGS)

# A GPU machine may have no network, so a Python that has everything already is used as it is.
# CuPy cannot be imported without a folder for its cache, though this trial writes nothing there.
gpu-check:
	@needs='import cupy, filelock, google.protobuf, h5py, llvmlite, lmdb, PIL, pytest, threadpoolctl, tqdm'; \
	is_ready() { why=$$(CUPY_CACHE_DIR=. $$python -Pc "$$needs" 2>&1) && return; \
		echo "$$python cannot run the check: $$(echo "$$why" | tail -n 1)"; false; }; \
	python="$(PYTHON)"; \
	is_ready || { python=.venv/bin/python; [ -x $$python ] && is_ready; } || { \
		$(MAKE) .venv/installed-test || exit; \
		[ $(BENCH_VENV) = .venv ] && $(MAKE) .venv/installed-bench || echo "Going on without PyTorch."; }; \
	$(LINK_PACKAGE) && PYTHONPATH="$$scratch$${PYTHONPATH:+:$$PYTHONPATH}" $$python benchmarks/gpu_check.py $(GPU_CHECK_FLAGS)

gpu-inspect: .venv/installed-test
	.venv/bin/python benchmarks/gpu_inspect.py

# Data sets, databases and snapshots stay.
clean:
	rm -rf .venv .mypy_cache .pytest_cache .ruff_cache build dist *.egg-info $(SCRIPTS)
	find . -name __pycache__ -prune -exec rm -r {} +

# pip comes last into a new environment, so one that was cut short is made again.
.venv/bin/pip:
	$(or $(PYTHON),$(error Python 3.11 or later is needed. Name it: make PYTHON=<path>)) -P -m venv .venv

# An editable install is only an import hook. Editors cannot follow that, and any folder named
# caffe in the working directory would hide it, so the package also goes on the import path.
.venv/installed: pyproject.toml setup.py | .venv/bin/pip
	$(RUN) -m pip install --disable-pip-version-check -q -e ".$(CUDA:%=[%])"
	@mkdir -p .venv/links && ln -sfn ../../pycaffe .venv/links/caffe
	@for site in .venv/lib/python*/site-packages; do echo ../../../links > $$site/cupresso-links.pth; done
	@touch $@

.venv/installed-%: .venv/installed
	$(RUN) -m pip install --disable-pip-version-check -q -e ".[$*$(CUDA:%=,%)]"
	@touch $@

.venv/bin/uv: | .venv/bin/pip
	$(RUN) -m pip install --disable-pip-version-check -q "uv>=0.14"

.venv/bench/installed-bench: .venv/installed
	$(RUN) -m venv $(@D)
	$(@D)/bin/python -P -m pip install --disable-pip-version-check -q -e ".[bench]"
	@touch $@

# Without its dependencies, since one of them sends usage data. It needs only NumPy.
$(BENCH_VENV)/has-openvino: $(BENCH_VENV)/installed-bench
	$(@D)/bin/python -P -m pip install --disable-pip-version-check -q --no-deps openvino==2026.5.1
	@touch $@

$(TOOLS): | .venv/installed
	@mkdir -p $(@D) && ln -sf ../../.venv/bin/$(basename $(@F)) $@

python/draw_net.py: | .venv/installed
	@mkdir -p $(@D) && ln -sf ../.venv/bin/draw_net $@

tools/extra/parse_log.py: | .venv/installed
	@mkdir -p $(@D) && ln -sf ../../.venv/bin/parse_log $@

$(CONVERTERS): | .venv/installed
	@mkdir -p $(@D) && ln -sf ../../../.venv/bin/$(basename $(@F)) $@
