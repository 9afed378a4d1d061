#!/usr/bin/env python3
"""Closes the descriptors from 3 to the first argument after `cuInit`, and then reuses their numbers.

Prints the CUDA status of the first copy that fails. Fails if the client writes to or closes one of the new descriptors.
"""

import ctypes
import os
import select
import socket
import sys
import tempfile
import time
from pathlib import Path

COPY_BYTES = 4 << 20

cuda = ctypes.CDLL("libcuda.so.1")
context, device_memory, size = ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_size_t(COPY_BYTES)
assert cuda.cuInit(0) == 0
assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
assert cuda.cuCtxSetCurrent(context) == 0
assert cuda.cuMemAlloc_v2(ctypes.byref(device_memory), size) == 0

os.closerange(3, int(sys.argv[1]))
files, sockets = [], list[socket.socket]()
for _ in range(16):
    files.append(tempfile.mkstemp())
    sockets.extend(socket.socketpair())

while (status := cuda.cuMemcpyHtoD_v2(device_memory, bytes(COPY_BYTES), size)) == 0:
    time.sleep(0.01)
print(status)


def check_descriptors() -> None:
    for descriptor, path in files:
        assert os.path.samestat(os.fstat(descriptor), Path(path).stat()), f"descriptor {descriptor} was replaced"
        assert Path(path).stat().st_size == 0, f"descriptor {descriptor} was written to"
    assert select.select(sockets, [], [], 0)[0] == [], "a socket was written to or shut down"


# The client's background threads release the link after the call has failed.
time.sleep(0.3)
check_descriptors()
if os.fork() == 0:
    check_descriptors()
    os._exit(0)
assert os.wait()[1] == 0, "the client's fork handler closed a descriptor"
