# Each target sets up all that it needs, in .venv and build. `make help` lists them.

PYTHON ?= python3
# cpu, cuda or tpu, as in `make test PLATFORM=cuda`. Not from the environment, where it has other uses.
PLATFORM = cpu
ifeq ($(filter $(PLATFORM),cpu cuda tpu),)
$(error PLATFORM is "$(PLATFORM)". Choose cpu, cuda or tpu)
endif
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
# Each compiler job takes about 1 GB.
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell awk -v cores=$$(nproc) \
  '/MemAvailable/ { jobs = int($$2 / 1500000) + 1; print jobs < cores ? jobs : cores }' /proc/meminfo)

CXX_FILES = $(shell find src tests examples benchmarks -name '*.cpp' -o -name '*.h')
# The list of requirements at those keys of pyproject.toml.
requirements = $$($(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))$(1))')
PACKAGES = $$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
WITH_TESTS = -DINSTEP_BUILD_TESTS=ON -DGTest_ROOT=$(CURDIR)/build/googletest/usr
PLUGIN = $(filter-out .venv/cpu,.venv/$(PLATFORM))
CTEST = ctest --output-on-failure --no-tests=error --test-dir

# Builds the C++ example in a folder, against the library that is installed at a prefix, and runs it.
define run-example
cmake -S examples/cpp -B $(1) -G Ninja -DCMAKE_PREFIX_PATH=$(2) $(3) > /dev/null
cmake --build $(1)
timeout 600 $(1)/tensor_parallel
endef

.PHONY: demo test test-python test-cpp sanitize bench trial bundle build wheel tools lint format clean help

demo: build $(PLUGIN)  ## Fine-tune distilgpt2 on 2 replicas of PLATFORM. ARGS go to the script
	instep run --platform $(PLATFORM) --replicas 2 examples/finetune.py $(ARGS)

test: test-cpp test-python  ## Run all the tests

test-python: build .venv/test $(PLUGIN)  ## Run the Python tests on PLATFORM. ARGS go to pytest
	PJRT_DEVICE=$(PLATFORM) pytest $(if $(PLUGIN),,-n 2 --dist loadfile --no-loadscope-reorder) $(ARGS)

test-cpp: build/tests-configured build  ## Run the C++ tests, and the C++ example
	$(CTEST) build
	$(call run-example,build/example,$(PACKAGES))

SANITIZERS = -DCMAKE_BUILD_TYPE=None \
  -DCMAKE_CXX_FLAGS='-g1 -fsanitize=address,undefined -fno-sanitize-recover=all'

sanitize: .venv/ready build/googletest  ## Run those under ASan and UBSan, and the transport under TSan
	cmake -S . -B build/sanitized -G Ninja -DINSTEP_BUILD_PYTHON=OFF $(WITH_TESTS) $(SANITIZERS)
	cmake --build build/sanitized
	$(CTEST) build/sanitized
	cmake --install build/sanitized --prefix build/sanitized/installed > /dev/null
	$(call run-example,build/sanitized/example,$(CURDIR)/build/sanitized/installed,$(SANITIZERS))
	cmake -S . -B build/races -G Ninja -DINSTEP_BUILD_PYTHON=OFF $(WITH_TESTS)
	cmake --build build/races --target transport_races
	setarch --addr-no-randomize build/races/tests/cpp/transport_races

bench: build .venv/bench $(PLUGIN)  ## Run the benchmarks on PLATFORM. ARGS go to benchmarks/step.py
	python benchmarks/step.py --platform $(PLATFORM) $(ARGS)
ifeq ($(PLATFORM),cpu)
	python benchmarks/stock_step.py
	python benchmarks/main_job.py
	python benchmarks/whole_wait.py
	python benchmarks/data_parallel.py
	python benchmarks/tensor_parallel.py
	python benchmarks/axes.py
	python benchmarks/fully_shard.py
	python benchmarks/spmd.py
	python benchmarks/collectives.py
	python benchmarks/checksums.py
	python benchmarks/recording.py
endif

trial:  ## Build for the installed PyTorch, try a GPU, and write a report. ARGS go to tools/trial
	$(PYTHON) tools/trial $(ARGS)

bundle: .venv/ready  ## Pack the committed source for `make trial` on a machine with no network
	rm -rf build/kit
	mkdir -p build/kit/include/xla dist
	cp $(PACKAGES)/xla_plugins/xla_cpu_pjrt/include/*.h build/kit/include
	cp -r $(PACKAGES)/jaxlib/include/xla/ffi build/kit/include/xla
	pip install --quiet --no-deps --no-compile --target build/kit/packages \
	  cloudpickle expecttest iniconfig pluggy pytest
	git archive --prefix instep/ --output dist/instep-trial.tar HEAD
	tar --append --file dist/instep-trial.tar --transform 's,^,instep/,' build/kit
	gzip --force dist/instep-trial.tar

build: .venv/installed  ## Build, and install into .venv
	cmake --build build
	cmake --install build --prefix $(PACKAGES) > /dev/null

wheel: .venv/ready  ## Build a wheel into dist
	pip wheel --no-deps --no-build-isolation --config-settings=build-dir=build --wheel-dir dist .
	rm -f build/tests-configured

tools: build/tests-configured .venv/test .venv/lint  ## Install all that the tests and the linters need

lint: tools  ## Run the formatters' checks, the linters and the check of the layers
	clang-format --dry-run --Werror $(CXX_FILES)
	tools/check-layers
	ruff format --check
	ruff check
	mypy
	tools/tidy $(filter src/%.cpp tests/%.cpp,$(CXX_FILES))

format: .venv/lint  ## Format the source
	clang-format -i $(CXX_FILES)
	ruff check --fix-only --quiet
	ruff format

clean:  ## Remove .venv and build
	rm -rf .venv build

help:  ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-12s %s\n", $$1, $$2 }' Makefile

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'
	$(BIN)/pip install --quiet --group build $(call requirements,["build-system"]["requires"])
	touch $@

.venv/installed: .venv/ready
	$(BIN)/pip install --verbose --no-build-isolation --config-settings=build-dir=build --editable '.[examples]'
	touch $@

.venv/cuda .venv/tpu: .venv/ready
	$(BIN)/pip install $(call requirements,["project"]["optional-dependencies"]["$(@F)"])
	touch $@

.venv/test .venv/lint .venv/bench: .venv/ready
	$(BIN)/pip install --quiet --group $(@F)
	touch $@

build/tests-configured: .venv/installed build/googletest
	cmake -S . -B build $(WITH_TESTS) > /dev/null
	touch $@

build/googletest:
	tools/get-googletest $@
