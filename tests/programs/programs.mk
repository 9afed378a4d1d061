# Ordinary CUDA programs that check their own results. From the repository root, with nvcc on the PATH:
#     make -j -f tests/programs/programs.mk

NVCC ?= $(shell command -v nvcc)
CUDA_HOME ?= $(abspath $(dir $(realpath $(NVCC)))..)

CUDA_SOURCE := tests/programs
CUDA_OUT := build/programs
CUDA_OBJECTS := $(CUDA_OUT)/objects
CUDA_HEADERS := $(wildcard $(CUDA_SOURCE)/*.h $(CUDA_SOURCE)/*/*.h)
CUDA_CASES := $(patsubst $(CUDA_SOURCE)/%.cpp,$(CUDA_OBJECTS)/%.o,$(wildcard $(CUDA_SOURCE)/cases/*.cpp))
# sm_90 emits both machine code and PTX. nvcc passes .cpp files directly to the host compiler.
CUDA_OPTIONS := -std=c++17 -O1
CUDA_COMPILE = mkdir -p $(@D) && $(NVCC) -arch=sm_90 -Xcompiler -Wall,-Wextra $(CUDA_OPTIONS) -I$(CUDA_SOURCE) -c $< -o $@
CUDA_LINK = $(NVCC) -arch=sm_90 -L$(CUDA_HOME)/lib $^ -o $@

.PHONY: programs
programs: $(addprefix $(CUDA_OUT)/,demo demo-shared cases hold devices tenant profile)

$(CUDA_OUT)/demo: $(CUDA_OBJECTS)/demo.o $(CUDA_OBJECTS)/kernels.o
	$(CUDA_LINK)

# The runtime from PyPI has no unversioned libcudart.so.
$(CUDA_OUT)/demo-shared: $(CUDA_OBJECTS)/demo.o $(CUDA_OBJECTS)/kernels.o
	$(CUDA_LINK) -cudart none -l:libcudart.so.13 -Xlinker -rpath=$(CUDA_HOME)/lib:$(CUDA_HOME)/lib64

$(CUDA_OUT)/cases: $(CUDA_CASES) $(CUDA_OBJECTS)/kernels.o
	$(CUDA_LINK)

$(CUDA_OUT)/hold $(CUDA_OUT)/tenant: $(CUDA_OUT)/%: $(CUDA_OBJECTS)/%.o $(CUDA_OBJECTS)/kernels.o
	$(CUDA_LINK)

$(CUDA_OUT)/devices: $(addprefix $(CUDA_OBJECTS)/,devices.o cases/main.o kernels.o)
	$(CUDA_LINK)

# The program finds NVIDIA's CUPTI when it runs, unless the mock's directory is on the library path.
$(CUDA_OUT)/profile: $(CUDA_OBJECTS)/profile.o $(CUDA_OBJECTS)/kernels.o | $(CUDA_OUT)/cupti/libcupti.so.13
	$(CUDA_LINK) -L$(CUDA_OUT)/cupti -l:libcupti.so.13

# The client overwrites the first 12 bytes of a function.
$(CUDA_OUT)/cupti/libcupti.so.13: tests/sim/cupti/mock.cpp | $(NVCC)
	mkdir -p $(@D) && $(CC) -shared -fPIC -fno-exceptions -falign-functions=16 -Wall -Wextra -isystem $(CUDA_HOME)/include \
	    -Wl,-soname,$(@F) $< -o $@

# These need a real GPU of compute capability 9.0.
HARDWARE := $(patsubst $(CUDA_SOURCE)/%.cpp,$(CUDA_OBJECTS)/%.o,$(wildcard $(CUDA_SOURCE)/hardware/*.cpp))
$(HARDWARE): CUDA_OPTIONS := -std=c++20 -O0 -Xcompiler -Wno-missing-field-initializers,-Wno-deprecated-declarations
$(CUDA_OBJECTS)/hardware/runtime_features.o: CUDA_OPTIONS += -rdc=true -Xcompiler -Wno-missing-field-initializers

$(CUDA_OUT)/hardware: $(HARDWARE) $(addprefix $(CUDA_OBJECTS)/,hardware/runtime_features.o cases/main.o kernels.o) \
		| $(addprefix $(CUDA_OUT)/device_code.,cubin ptx fatbin)
	$(CUDA_LINK) -lcudadevrt

$(CUDA_OUT)/device_code.%: $(CUDA_SOURCE)/hardware/device_code.cu | $(NVCC)
	mkdir -p $(@D) && $(NVCC) -arch=sm_90 --$* $< -o $@

$(addprefix $(CUDA_OUT)/,micro patterns host_memory): $(CUDA_OUT)/%: $(CUDA_OBJECTS)/%.o $(CUDA_OBJECTS)/kernels.o
	$(CUDA_LINK)

$(CUDA_OBJECTS)/%.o: $(CUDA_SOURCE)/%.cu $(CUDA_HEADERS) | $(NVCC)
	$(CUDA_COMPILE)

$(CUDA_OBJECTS)/%.o: $(CUDA_SOURCE)/%.cpp $(CUDA_HEADERS) | $(NVCC)
	$(CUDA_COMPILE)

$(CUDA_OBJECTS)/%.o: tests/bench/%.cu tests/bench/benchmark.h $(CUDA_HEADERS) | $(NVCC)
	$(CUDA_COMPILE)
