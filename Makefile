# `make demo` and `make test` set up all that they need, in .venv and build.

PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
# Each compiler job takes about 1 GB.
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell awk -v cores=$$(nproc) \
  '/MemAvailable/ { jobs = int($$2 / 1500000) + 1; print jobs < cores ? jobs : cores }' /proc/meminfo)

CXX_FILES = $(shell find src tests -name '*.cpp' -o -name '*.h')
REQUIREMENTS = import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"])

.PHONY: demo test test-cpp test-python build configure-tests lint format bench clean

demo: build
	instep run --replicas 2 examples/finetune.py $(ARGS)

test: test-cpp test-python

test-python: build .venv/test
	pytest -n 2 --dist loadfile $(ARGS)

test-cpp: configure-tests
	cmake --build build
	ctest --test-dir build --output-on-failure --no-tests=error

bench: build
	python benchmarks/step.py $(ARGS)
	python benchmarks/data_parallel.py
	python benchmarks/tensor_parallel.py
	python benchmarks/collectives.py
	python benchmarks/recording.py

build: .venv/installed
	cmake --build build
	cmake --install build --prefix $$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))') > /dev/null

configure-tests: .venv/installed build/googletest
	cmake -S . -B build -DINSTEP_BUILD_TESTS=ON -DGTest_ROOT=$(CURDIR)/build/googletest/usr > /dev/null

lint: configure-tests .venv/lint .venv/test
	clang-format --dry-run --Werror $(CXX_FILES)
	ruff format --check
	ruff check
	mypy
	tools/tidy $(filter %.cpp,$(CXX_FILES))

format: .venv/lint
	clang-format -i $(CXX_FILES)
	ruff check --fix-only --quiet
	ruff format

clean:
	rm -rf .venv build

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'
	$(BIN)/pip install --quiet --group build $$($(BIN)/python -c '$(REQUIREMENTS)')
	touch $@

.venv/installed: .venv/ready
	$(BIN)/pip install --verbose --no-build-isolation --config-settings=build-dir=build --editable '.[examples]'
	touch $@

.venv/test .venv/lint: .venv/ready
	$(BIN)/pip install --quiet --group $(@F)
	touch $@

build/googletest: | .venv/installed
	tools/get-googletest $@
