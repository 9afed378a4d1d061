//! The calls of CUDA 3.1 and earlier, whose device addresses and sizes have 32 bits.
//!
//! They work only in a context from the `cuCtxCreate` of that time, which is unsupported. These entries therefore
//! transfer no host memory, and exist to return the driver's error.

use super::prelude::*;

crate::call::calls! { legacy32_calls:
    1100 blocking cuDeviceTotalMem @2000 (bytes: Out<u32>, device: Device) [UNORDERED];
    1102 blocking cuModuleGetGlobal @2000 (address: Out<u32>, size: Out<u32>, module: Handle, name: CStrPtr);
    1103 blocking cuMemGetInfo @2000 (free: Out<u32>, total: Out<u32>);
    1104 blocking cuMemAlloc @2000 (address: Out<u32>, size: u32);
    1105 blocking cuMemAllocPitch @2000 (address: Out<u32>, pitch: Out<u32>, width: u32, height: u32, element: u32);
    1106 blocking cuMemFree @2000 (address: u32) [SYNC];
    1107 blocking cuMemGetAddressRange @2000 (base: Out<u32>, size: Out<u32>, address: u32);
    1108 blocking cuMemAllocHost @2000 (address: Out<usize>, size: u32);
    1109 blocking cuMemHostGetDevicePointer @2020 (device: Out<u32>, host: usize, flags: u32);
    1110 blocking cuMemcpyHtoD @2000 (to: u32, host: usize, len: u32);
    1111 blocking cuMemcpyDtoH @2000 (host: usize, from: u32, len: u32);
    1112 blocking cuMemcpyHtoA @2000 (to: Handle, offset: u32, host: usize, len: u32);
    1113 blocking cuMemcpyAtoH @2000 (host: usize, from: Handle, offset: u32, len: u32);
    1114 blocking cuMemcpyHtoDAsync @2000 (to: u32, host: usize, len: u32, stream: Stream);
    1115 blocking cuMemcpyDtoHAsync @2000 (host: usize, from: u32, len: u32, stream: Stream);
    1116 blocking cuMemcpyHtoAAsync @2000 (to: Handle, offset: u32, host: usize, len: u32, stream: Stream);
    1117 blocking cuMemcpyAtoHAsync @2000 (host: usize, from: Handle, offset: u32, len: u32, stream: Stream);
    1118 blocking cuMemcpyDtoD @2000 (to: u32, from: u32, len: u32);
    1119 blocking cuMemcpyDtoDAsync @3000 (to: u32, from: u32, len: u32, stream: Stream);
    1120 blocking cuMemcpyDtoA @2000 (to: Handle, offset: u32, from: u32, len: u32);
    1121 blocking cuMemcpyAtoD @2000 (to: u32, from: Handle, offset: u32, len: u32);
    1122 blocking cuMemcpyAtoA @2000 (to: Handle, to_offset: u32, from: Handle, from_offset: u32, len: u32);
    1123 blocking cuMemcpy2D @2000 (copy: In<[u64; 12]>);
    1124 blocking cuMemcpy2DUnaligned @2000 (copy: In<[u64; 12]>);
    1125 blocking cuMemcpy2DAsync @2000 (copy: In<[u64; 12]>, stream: Stream);
    1126 blocking cuMemcpy3D @2000 (copy: In<[u64; 18]>);
    1127 blocking cuMemcpy3DAsync @2000 (copy: In<[u64; 18]>, stream: Stream);
    1128 blocking cuMemsetD8 @2000 (to: u32, value: u8, count: u32);
    1129 blocking cuMemsetD16 @2000 (to: u32, value: u16, count: u32);
    1130 blocking cuMemsetD32 @2000 (to: u32, value: u32, count: u32);
    1131 blocking cuMemsetD2D8 @2000 (to: u32, pitch: u32, value: u8, count: u32, rows: u32);
    1132 blocking cuMemsetD2D16 @2000 (to: u32, pitch: u32, value: u16, count: u32, rows: u32);
    1133 blocking cuMemsetD2D32 @2000 (to: u32, pitch: u32, value: u32, count: u32, rows: u32);
    1134 blocking cuArrayCreate @2000 (array: Out<Handle>, shape: In<[u32; 4]>);
    1135 blocking cuArrayGetDescriptor @2000 (shape: Out<[u32; 4]>, array: Handle);
    1136 blocking cuArray3DCreate @2000 (array: Out<Handle>, shape: In<[u32; 6]>);
    1137 blocking cuArray3DGetDescriptor @2000 (shape: Out<[u32; 6]>, array: Handle);
    1138 blocking cuTexRefSetAddress @2000 (offset: Out<u32>, texture: Handle, address: u32, size: u32);
    1139 blocking cuTexRefSetAddress2D @2020 (texture: Handle, shape: In<[u32; 4]>, address: u32, pitch: u32);
    1140 blocking cuTexRefGetAddress @2000 (address: Out<u32>, texture: Handle);
}
