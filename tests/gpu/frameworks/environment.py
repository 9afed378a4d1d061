"""NVML, and the variables that the driver reads at start-up. Each setting runs this file in a new process."""

# mypy: disable-error-code="import-not-found, import-untyped"

import ctypes
import os
import subprocess
import sys
import uuid
from ctypes import byref

KERNELS = b"""
.version 7.0
.target sm_75
.address_size 64
.visible .entry sleep_300_ms() {
    .reg .u32 count;
    .reg .pred more;
    mov.u32 count, 0;
LOOP:
    nanosleep.u32 1000000;
    add.u32 count, count, 1;
    setp.lt.u32 more, count, 300;
    @more bra LOOP;
    ret;
}
.visible .entry fail() { trap; }
"""

driver = ctypes.CDLL("libcuda.so.1")


def call_driver(name: str, *arguments: object) -> None:
    if status := getattr(driver, name)(*arguments):
        raise RuntimeError(f"{name} returned {status}")


def get_first_uuid() -> str:
    raw = ctypes.create_string_buffer(16)
    call_driver("cuInit", 0)
    call_driver("cuDeviceGetUuid_v2", raw, 0)
    return f"GPU-{uuid.UUID(bytes=raw.raw)}"


def run_probe(probe: str, **variables: str) -> str:
    return subprocess.check_output([sys.executable, "-IS", __file__, probe], env=os.environ | variables, text=True)


def probe_devices() -> list[int]:
    count = ctypes.c_int(-1)
    return [driver.cuInit(0), driver.cuDeviceGetCount(byref(count)), count.value]


def probe_launches() -> list[int]:
    context, module, function = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    call_driver("cuInit", 0)
    call_driver("cuDevicePrimaryCtxRetain", byref(context), 0)
    call_driver("cuCtxSetCurrent", context)
    call_driver("cuModuleLoadData", byref(module), KERNELS)
    statuses = []
    for kernel in (b"sleep_300_ms", b"sleep_300_ms", b"fail"):
        call_driver("cuModuleGetFunction", byref(function), module, kernel)
        statuses += [driver.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, None, None, None), driver.cuStreamQuery(None)]
    return statuses


def check_launch_blocking() -> str:
    statuses = run_probe("launches", CUDA_LAUNCH_BLOCKING="1").split()
    assert statuses[:4] == ["0"] * 4, f"a launch returned before its kernel had finished: {statuses}"
    return " ".join(statuses)


def check_visible_devices() -> str:
    identity = get_first_uuid()
    settings = {setting: setting for setting in ("", "-1", "0", "99", "0,0", "0,99", "99,0", "0,x")}
    settings |= {"UUID": identity, "UUID prefix": identity[:12], "another UUID": f"GPU-{uuid.UUID(int=0)}"}
    results = {name: run_probe("devices", CUDA_VISIBLE_DEVICES=setting).split() for name, setting in settings.items()}
    assert all(results[name] == ["0", "0", "1"] for name in ("0", "0,99", "UUID", "UUID prefix")), results
    assert all(results[name][0] != "0" for name in ("-1", "99,0")), results
    return ", ".join(f"{name!r} {'/'.join(result)}" for name, result in results.items())


def check_nvidia_smi() -> str:
    """Readings vary over time, so the full reports are compared only by their labels."""

    def run_nvidia_smi(*arguments: str) -> str:
        return subprocess.check_output(["nvidia-smi", *arguments], text=True)

    assert get_first_uuid() in run_nvidia_smi("-L")
    assert "MiB /" in run_nvidia_smi()
    fields = "index,name,uuid,pci.bus_id,driver_version,memory.total,compute_cap,power.limit,clocks.max.sm"
    sections = [line for line in run_nvidia_smi("-q", "-d", "MEMORY,UTILIZATION,POWER").splitlines() if ":" not in line]
    return run_nvidia_smi(f"--query-gpu={fields}", "--format=csv,noheader") + " ".join(sections)


def check_nvml() -> str:
    # Imported here, so that the child processes need only the standard library.
    import pynvml

    pynvml.nvmlInit()
    device = pynvml.nvmlDeviceGetHandleByUUID(get_first_uuid())
    name, bus, total = ctypes.create_string_buffer(96), ctypes.create_string_buffer(32), ctypes.c_size_t()
    call_driver("cuDeviceGetName", name, len(name), 0)
    call_driver("cuDeviceGetPCIBusId", bus, len(bus), 0)
    call_driver("cuDeviceTotalMem_v2", byref(total), 0)
    assert pynvml.nvmlDeviceGetName(device) == name.value.decode()
    assert pynvml.nvmlDeviceGetPciInfo(device).busId.lower().endswith(bus.value.decode().lower())
    assert total.value <= pynvml.nvmlDeviceGetMemoryInfo(device).total < 2 * total.value
    constant_queries = ["Index", "CudaComputeCapability", "MigMode", "ComputeMode", "EccMode", "PowerManagementLimit"]
    varying_queries = ["UtilizationRates", "PowerUsage", "ComputeRunningProcesses"]
    results = [pynvml.nvmlDeviceGetCount(), pynvml.nvmlSystemGetDriverVersion()]
    for query in constant_queries + varying_queries:
        try:
            result = getattr(pynvml, f"nvmlDeviceGet{query}")(device)
        except pynvml.NVMLError as error:
            results.append(f"{query}: {error}")
        else:
            results.append(result if query in constant_queries else "ok")
    pynvml.nvmlShutdown()
    return str(results)


if __name__ == "__main__":
    print(*{"devices": probe_devices, "launches": probe_launches}[sys.argv[1]]())
