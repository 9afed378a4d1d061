# `make demo` shows the main job, `make test` runs the quick checks that need no GPU, and `make dist` builds the product.

SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.DELETE_ON_ERROR:
.DEFAULT_GOAL := dist
MAKEFLAGS += --no-print-directory

# These variables select the user's own cluster, which no target may contact.
unexport $(filter OUTBOARD_%,$(.VARIABLES))

RELEASE := target/release
ALIASES := gpu-serverd image-build noded vm-agent
BUILD_PACKAGES := build-essential libclang1 python3 python3-venv
# What the tests need in addition. The included files append to it.
APT_PACKAGES := shellcheck
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

# Without MAKEFLAGS, cargo uses every core, whatever job limit make has.
CARGO := env -u MAKEFLAGS -u MFLAGS cargo
# Hides /etc/outboard and ~/.config/outboard from a command.
WITHOUT_CONFIG := env OUTBOARD_SYSTEM_CONFIG_DIR=/nonexistent XDG_CONFIG_HOME=/nonexistent
# Every cargo command selects the whole workspace, so that all of them share one feature set and one build of each crate.
WORKSPACE := --release --locked --workspace
CARGO_BUILD := $(CARGO) build $(WORKSPACE)
CLIPPY_TARGETS := --all-targets
UNOPTIMIZED_TESTS := RUSTC_WRAPPER=$(CURDIR)/scripts/rustc-wrapper.sh
CARGO_TEST := $(UNOPTIMIZED_TESTS) $(WITHOUT_CONFIG) $(CARGO) test $(WORKSPACE)

# The test programs are built by NVIDIA's own compiler and runtime, which need no GPU.
CUDA_WHEELS := nvidia-cuda-nvcc nvidia-cuda-runtime nvidia-cuda-crt nvidia-nvvm nvidia-cuda-cccl nvidia-nvml-dev \
    nvidia-cuda-cupti
export CUDA_HOME := $(CURDIR)/build/cuda/nvidia/cu13
NVCC := $(CUDA_HOME)/bin/nvcc
NVRTC := $(CURDIR)/build/nvrtc/nvidia/cu13
VENV := build/venv

# $(call install-stripped,SOURCE,TARGET) replaces TARGET atomically, since a running process may have it mapped.
install-stripped = install -Ds $(1) $(2).$$$$ && mv $(2).$$$$ $(2)

# $(call install-driver,LIBRARY,DIRECTORY) installs the client or the simulated driver under the names of NVIDIA's
# libraries. Both export NVML's functions too, so libnvidia-ml.so.1 is a stub that only loads libcuda.so.1.
define install-driver
$(call install-stripped,$(1),$(2)/libcuda.so.1)
$(CC) -shared -s -o $(2)/nvml.$$$$ -Wl,-soname,libnvidia-ml.so.1,-rpath,'$$ORIGIN',--no-as-needed -L$(2) -l:libcuda.so.1 && \
    mv $(2)/nvml.$$$$ $(2)/libnvidia-ml.so.1
ln -sf libcuda.so.1 $(2)/libcuda.so
ln -sf libnvidia-ml.so.1 $(2)/libnvidia-ml.so
endef

# $(call install-product,CARGO_OUTPUT_DIRECTORY,DIRECTORY) installs the programs and the client.
define install-product
$(call install-stripped,$(1)/outboard,$(2)/bin/outboard)
$(call install-stripped,$(1)/initd,$(2)/bin/initd)
for name in $(ALIASES); do ln -sf outboard $(2)/bin/$$name; done
$(call install-driver,$(1)/liboutboard_cuda.so,$(2)/lib)
endef

include $(wildcard tests/*/*.mk initd/noded/*.mk) kubernetes/kubernetes.mk packaging/packaging.mk fuzz/fuzz.mk

.PHONY: dist release simulator fixtures test test-inputs test-cargo lint lint-rust lint-python lint-shell lint-docs \
    lint-rust-at-low-priority build-packages packages clean

dist: release
	$(call install-product,$(RELEASE),dist)

release: build-packages
	$(CARGO_BUILD)

simulator: release
	$(call install-driver,$(RELEASE)/liboutboard_sim.so,build/sim)

fixtures: packages simulator programs

# The downloads, nvcc and the guest's image overlap with cargo. Clippy uses the CPU time that the tests leave idle: for
# the main program during the Cargo tests, and for the rest during the lab. The lab overlaps with no other test, because
# an emulated node that is short of CPU time misses the timeouts that its tests check.
test:
	$(MAKE) -j4 test-inputs
	$(MAKE) -j2 --keep-going test-cargo lint-rust-at-low-priority CLIPPY_TARGETS='--bin outboard'
	$(MAKE) test-sharing-root
	$(MAKE) -j2 --keep-going test-lab lint-rust-at-low-priority

# In one cargo command, the test executables fill the time in which only the client is still being optimized.
test-inputs: CARGO_BUILD := $(UNOPTIMIZED_TESTS) $(CARGO_BUILD) --lib --bins --tests
test-inputs: lab-inputs fixtures build/programs/compile lint-python lint-shell lint-docs

# Every test that needs neither QEMU nor a GPU, including those of tests/compat. Most of them mainly wait, so two run
# on each core.
test-cargo: dist fixtures lab-packages build/programs/compile
	$(CARGO_TEST) --tests --exclude outboard-lab --no-fail-fast -- --test-threads=$$((2 * $$(nproc))) </dev/null

lint: lint-rust lint-python lint-shell lint-docs

# In the release profile, whose build scripts and procedural macros `dist` needs too. The features add the Kubernetes
# driver.
lint-rust: build-packages
	$(CARGO) fmt --all --check
	$(CARGO) clippy $(WORKSPACE) $(CLIPPY_TARGETS) --all-features -- -D warnings

# It starts with the tests, which then take cargo's lock while rustfmt runs, and release it before clippy needs it.
lint-rust-at-low-priority: dist fixtures
	nice -n 19 $(MAKE) lint-rust

lint-python: $(VENV)/bin/mypy
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

# Every file that ends in .sh, or whose first line names a shell.
lint-shell: packages
	{ git ls-files '*.sh'; git grep -InE '^#!.*\b(ba)?sh$$' | sed -n 's/:1:#!.*//p'; } | sort -u | \
	    xargs shellcheck --external-sources

lint-docs: build-packages
	python3 tests/check_docs.py

build-packages:
	@scripts/install-packages.sh $(BUILD_PACKAGES)

packages: build-packages
	@scripts/install-packages.sh $(APT_PACKAGES)

$(VENV)/bin/pip: | build-packages
	python3 -m venv $(VENV)

$(VENV)/bin/mypy: | $(VENV)/bin/pip
	$(VENV)/bin/pip install -q mypy==2.5.0 ruff==0.17.8

$(NVCC): | $(VENV)/bin/pip
	$(VENV)/bin/pip install -q --upgrade --target build/cuda $(patsubst %,'%==13.0.*',$(CUDA_WHEELS))

$(NVRTC)/include/nvrtc.h: | $(VENV)/bin/pip
	$(VENV)/bin/pip install -q --upgrade --target build/nvrtc 'nvidia-cuda-nvrtc==13.0.*'

build/programs/compile: tests/programs/compile.cpp | $(NVRTC)/include/nvrtc.h
	mkdir -p $(@D) && $(CXX) -Wall -Wextra -I$(NVRTC)/include $< -o $@ -L$(NVRTC)/lib -l:libnvrtc.so.13 -Wl,--disable-new-dtags,-rpath,$(NVRTC)/lib

clean:
	rm -rf build dist target
