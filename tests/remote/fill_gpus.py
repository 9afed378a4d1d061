"""Allocates 280 GiB on each of eight GPUs, and checks that every allocation is in the first address window."""

from ctypes import CDLL, byref, c_size_t, c_uint64, c_void_p

ALLOCATION_BYTES = 280 << 30
FIRST_WINDOW_ADDRESS = 0x1800_0000_0000

cuda = CDLL("libcuda.so.1")
assert cuda.cuInit(0) == 0
for device in range(8):
    context, address = c_void_p(), c_uint64()
    assert cuda.cuDevicePrimaryCtxRetain(byref(context), device) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    assert cuda.cuMemAlloc_v2(byref(address), c_size_t(ALLOCATION_BYTES)) == 0
    assert address.value >= FIRST_WINDOW_ADDRESS, f"device {device} got the address {address.value:#x}"
    assert cuda.cuMemsetD8_v2(address, device, c_size_t(1)) == 0
assert cuda.cuCtxSynchronize() == 0
