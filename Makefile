# make demo   quantize a small language model and run it in PyTorch and ExecuTorch
# make test   the C++ and Python tests
# make arm    cross-compile opkiln-run and the C++ tests for 64-bit Arm Linux
# make lint   clang-format, clang-tidy, ruff and mypy
# make format rewrite the sources as the linters want them
# make docs   write docs/ops.md from the ops' declarations

VENV ?= .venv
PYTHON ?= python3
BUILD := build/dev
ARM_WHEEL := build/arm-wheel
# CMake options, as in DEFINES="OPKILN_CUDA=ON".
DEFINES ?=

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
# With the default shell, the make of macOS runs simple commands itself, on the old PATH.
SHELL := bash
export CMAKE_GENERATOR := Ninja
ifneq ($(shell command -v ccache),)
export CMAKE_CXX_COMPILER_LAUNCHER := ccache
export CMAKE_CUDA_COMPILER_LAUNCHER := ccache
export CCACHE_BASEDIR := $(CURDIR)
endif
PIP_INSTALL := "$(BIN)/python" -m pip install --disable-pip-version-check
ifneq ($(shell command -v uv),)
INSTALL := uv pip install --python "$(BIN)/python"
else
INSTALL := $(PIP_INSTALL)
endif

THIS_PACKAGE = --no-build-isolation --no-deps --force-reinstall --editable . \
	-Cbuild-dir=$(BUILD) -Ccmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON \
	$(addprefix -Ccmake.define.,$(DEFINES))
# Each run of tests leaves a JUnit report here, in which CI looks for skips.
REPORTS := $(CURDIR)/build/reports
CTEST = ctest --output-on-failure --parallel 2
# Idle threads must sleep, or they would take the other process's core.
PYTEST_IN_PARALLEL = OMP_WAIT_POLICY=passive python -m pytest --numprocesses 2 --dist loadfile
NATIVE_SOURCES = $(shell git ls-files -co --exclude-standard '*.cpp' '*.h' '*.cu' '*.cuh' '*.metal')

.PHONY: demo test venv install install-with-tests arm test-emulated lint format docs sanitize

# Only pip shows the compiler's progress.
demo: $(VENV)/.base-requirements
	@echo "Building opkiln, which takes a few minutes the first time"
	@$(PIP_INSTALL) --verbose $(THIS_PACKAGE)
	python examples/demo.py

test: install-with-tests
	$(CTEST) --test-dir $(BUILD) --output-junit "$(REPORTS)/cpp.xml"
	$(PYTEST_IN_PARALLEL) --junitxml "$(REPORTS)/python.xml"
	python -m pytest tests/metal --junitxml "$(REPORTS)/metal.xml"

# An environment that failed halfway, as it does without Debian's python3-venv, has neither file.
venv:
	@test -x "$(BIN)/pip" || test -f "$(BIN)/activate" || $(PYTHON) -m venv "$(VENV)"

$(VENV)/.base-requirements: requirements/base.txt | venv
	@echo "Installing PyTorch, ExecuTorch and the build's tools into $(VENV)"
	$(INSTALL) --requirement=$<
	@touch $@

$(VENV)/.requirements: $(wildcard requirements/*.txt) | venv
	@echo "Installing PyTorch, ExecuTorch, and the tests' references and tools into $(VENV)"
	$(INSTALL) $(addprefix --requirement=,$^)
	@touch $@ "$(VENV)/.base-requirements"

install: $(VENV)/.requirements
	@echo "Building opkiln"
	@$(INSTALL) --quiet $(THIS_PACKAGE)

install-with-tests: $(VENV)/.requirements
	@echo "Building opkiln and its tests"
	@$(INSTALL) --quiet $(THIS_PACKAGE) -Ccmake.define.OPKILN_TESTS=ON

$(ARM_WHEEL): requirements/base.txt | $(VENV)/.requirements
	rm -rf $@
	python -m pip install --quiet --disable-pip-version-check --no-deps --no-compile --target $@ \
		--only-binary=:all: --platform manylinux_2_28_aarch64 $$(grep ^executorch== $<)

arm: $(ARM_WHEEL)
	cmake -S . -B build/arm --log-level=WARNING --toolchain cmake/toolchains/aarch64-linux-gnu.cmake \
		-DOPKILN_TESTS=ON -DOPKILN_TORCH=OFF -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
		-Dexecutorch_DIR=$(abspath $(ARM_WHEEL))/executorch/share/cmake
	cmake --build build/arm

# A plain Armv8 processor, one with dotprod, and one with i8mm.
test-emulated: arm install-with-tests
	for cpu in cortex-a53 neoverse-n1 max; do \
		QEMU_CPU=$$cpu $(CTEST) --test-dir build/arm --output-junit "$(REPORTS)/$$cpu.xml" || exit; \
	done
	python -m pytest tests/emulated --junitxml "$(REPORTS)/emulated.xml"

# Python is not built with the sanitizers, so their runtime must be loaded first, and it leaks.
sanitize: install-with-tests
	cmake -S . -B build/sanitize -DOPKILN_TESTS=ON -DOPKILN_SANITIZE=ON -DOPKILN_TORCH=OFF \
		-DOPKILN_RUNNER=OFF -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="-O1 -g1"
	cmake --build build/sanitize
	$(CTEST) --test-dir build/sanitize --output-junit "$(REPORTS)/sanitize.xml"
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 OPKILN_TEST_BUILD=sanitize python -m pytest --capture=sys \
		tests/metal/test_delegate_host.py -k "llama2 or qwen3_5"

lint: install-with-tests
	@clang-format --dry-run --Werror $(NATIVE_SOURCES)
	ruff check .
	ruff format --check .
	mypy
	python tools/clang_tidy.py $(BUILD)

format: $(VENV)/.requirements
	@clang-format -i $(NATIVE_SOURCES)
	ruff check --fix-only --quiet .
	ruff format --quiet .

docs: install-with-tests
	opkiln info --reference > docs/ops.md
