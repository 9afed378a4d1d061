# The seeded fault injection test. docs/development/testing.md describes it.

APT_PACKAGES += iproute2

.PHONY: test-faults

fixtures: build/programs/load

build/programs/load: tests/faults/load.cpp build/programs/objects/kernels.o $(wildcard tests/programs/*.h tests/programs/cases/*.h)
	$(NVCC) -arch=sm_90 -std=c++17 -O1 -Xcompiler -Wall,-Wextra -Itests/programs -L$(CUDA_HOME)/lib $(filter-out %.h,$^) -o $@

test-faults: dist fixtures
	$(CARGO_TEST) --test faults -- --ignored --nocapture </dev/null
