"""Prints the ID and name of each process that NVML lists on the first GPU."""

import ctypes

MAX_PROCESSES = 16
WORDS_PER_PROCESS = 6

nvml, device = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
count, words = ctypes.c_uint(MAX_PROCESSES), (ctypes.c_uint * (WORDS_PER_PROCESS * MAX_PROCESSES))()
assert nvml.nvmlInit_v2() == nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(device)) == 0
assert nvml.nvmlDeviceGetComputeRunningProcesses_v3(device, ctypes.byref(count), words) == 0
for pid in words[: WORDS_PER_PROCESS * count.value : WORDS_PER_PROCESS]:
    name = ctypes.create_string_buffer(4096)
    assert nvml.nvmlSystemGetProcessName(pid, name, len(name)) == 0
    print(pid, name.value.decode())
