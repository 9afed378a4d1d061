//! Kernels, their attributes and their launches.

use super::prelude::*;

crate::call::calls! { kernel_calls:
    400 posted cuLaunchKernel @4000 | cuLaunchKernel_ptsz @7000 (function: Function, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32, shared: u32, stream: Stream, parameters: Raw<*mut u8>, extra: Raw<*mut u8>) [CAPTURABLE] => launch::launch_kernel;
    401 posted cuLaunchKernelEx @11060 | cuLaunchKernelEx_ptsz @11060 (config: Raw<LaunchConfig>, function: Function, parameters: Raw<*mut u8>, extra: Raw<*mut u8>) [CAPTURABLE] => launch::launch_with_config;
    402 posted cuLaunchCooperativeKernel @9000 | cuLaunchCooperativeKernel_ptsz @9000 (function: Function, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32, shared: u32, stream: Stream, parameters: Raw<*mut u8>) => launch::launch_cooperative;
    403 cached cuFuncGetAttribute @2020 (value: Out<i32>, attribute: Enum, function: Function) => kernel::get_function_attribute;
    404 cached cuFuncSetAttribute @9000 (function: Function, attribute: Enum, value: i32) => kernel::set_function_attribute;
    405 cached cuFuncSetCacheConfig @3000 (function: Function, config: Enum) => kernel::set_function_cache_config;
    406 cached cuFuncSetSharedMemConfig @4020 (function: Function, config: Enum) => kernel::set_function_shared_config;
    407 cached cuFuncGetName @12030 (name: Out<usize>, function: Function) => kernel::get_function_name;
    408 cached cuFuncGetParamInfo @12040 (function: Function, index: usize, offset: Out<usize>, size: Out<usize>);
    409 cached cuFuncGetModule @11000 (module: Out<Handle>, function: Function);
    410 blocking cuFuncIsLoaded @12040 (state: Out<Enum>, function: Function) [UNORDERED];
    411 blocking cuFuncLoad @12040 (function: Function) [UNORDERED];
    412 cached cuKernelGetFunction @12000 (function: Out<Function>, kernel: Function);
    413 cached cuKernelGetLibrary @12050 (library: Out<Handle>, kernel: Function) => module::get_kernel_library;
    414 cached cuKernelGetAttribute @12000 (value: Out<i32>, attribute: Enum, kernel: Function, device: Device) => kernel::get_kernel_attribute;
    415 cached cuKernelSetAttribute @12000 (attribute: Enum, value: i32, kernel: Function, device: Device) => kernel::set_kernel_attribute;
    416 cached cuKernelSetCacheConfig @12000 (kernel: Function, config: Enum, device: Device) => kernel::set_kernel_cache_config;
    417 cached cuKernelGetName @12030 (name: Out<usize>, kernel: Function) => kernel::get_kernel_name;
    418 cached cuKernelGetParamInfo @12040 (kernel: Function, index: usize, offset: Out<usize>, size: Out<usize>);
    419 cached cuOccupancyMaxActiveBlocksPerMultiprocessor @6050 (blocks: Out<i32>, function: Function, block_size: i32, shared: usize);
    420 cached cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags @7000 (blocks: Out<i32>, function: Function, block_size: i32, shared: usize, flags: u32);
    421 cached cuOccupancyMaxPotentialBlockSize @6050 (grid_size: Out<i32>, block_size: Out<i32>, function: Function, shared_for: SharedMemoryFn, shared: usize, limit: i32) => occupancy::find_block_size;
    422 cached cuOccupancyMaxPotentialBlockSizeWithFlags @7000 (grid_size: Out<i32>, block_size: Out<i32>, function: Function, shared_for: SharedMemoryFn, shared: usize, limit: i32, flags: u32) => occupancy::find_block_size_with_flags;
    423 cached cuOccupancyAvailableDynamicSMemPerBlock @10020 (shared: Out<usize>, function: Function, blocks: i32, block_size: i32);
    424 cached cuOccupancyMaxPotentialClusterSize @11070 (size: Out<i32>, function: Function, config: Nested<LaunchConfig>);
    425 cached cuOccupancyMaxActiveClusters @11070 (clusters: Out<i32>, function: Function, config: Nested<LaunchConfig>);
    426 cached cuTensorMapEncodeTiled @12000 (map: Out<sys::CUtensorMap>, kind: Enum, rank: u32, address: Address, sizes: In<u64> = rank.min(5), strides: In<u64> = rank.clamp(1, 5) - 1, box_sizes: In<u32> = rank.min(5), steps: In<u32> = rank.min(5), interleave: Enum, swizzle: Enum, promotion: Enum, fill: Enum);
    427 cached cuTensorMapEncodeIm2col @12000 (map: Out<sys::CUtensorMap>, kind: Enum, rank: u32, address: Address, sizes: In<u64> = rank.min(5), strides: In<u64> = rank.clamp(1, 5) - 1, lower: In<i32> = rank.clamp(2, 5) - 2, upper: In<i32> = rank.clamp(2, 5) - 2, channels: u32, pixels: u32, steps: In<u32> = rank.min(5), interleave: Enum, swizzle: Enum, promotion: Enum, fill: Enum);
    428 cached cuTensorMapEncodeIm2colWide @12080 (map: Out<sys::CUtensorMap>, kind: Enum, rank: u32, address: Address, sizes: In<u64> = rank.min(5), strides: In<u64> = rank.clamp(1, 5) - 1, lower: i32, upper: i32, channels: u32, pixels: u32, steps: In<u32> = rank.min(5), interleave: Enum, mode: Enum, swizzle: Enum, promotion: Enum, fill: Enum);
    429 cached cuTensorMapReplaceAddress @12000 (map: InOut<sys::CUtensorMap>, address: Address);
    440 blocking cuLaunchCooperativeKernelMultiDevice @9000 (launches: Raw<DeviceLaunch>, count: u32, flags: u32) [IMPLICIT_STREAM] => launch::launch_multi_device;
    // The launch API of CUDA 3, in which the driver stores the kernel's parameters.
    430 blocking cuFuncSetBlockShape @2000 (function: Function, x: i32, y: i32, z: i32);
    431 blocking cuFuncSetSharedSize @2000 (function: Function, bytes: u32);
    432 blocking cuParamSetSize @2000 (function: Function, bytes: u32);
    433 blocking cuParamSeti @2000 (function: Function, offset: i32, value: u32);
    434 blocking cuParamSetf @2000 (function: Function, offset: i32, value: f32);
    435 blocking cuParamSetv @2000 (function: Function, offset: i32, value: In<u8> = len, len: u32);
    436 blocking cuParamSetTexRef @2000 (function: Function, unit: i32, texture: Handle);
    437 blocking cuLaunch @2000 (function: Function) [IMPLICIT_STREAM];
    438 blocking cuLaunchGrid @2000 (function: Function, width: i32, height: i32) [IMPLICIT_STREAM];
    439 blocking cuLaunchGridAsync @2000 (function: Function, width: i32, height: i32, stream: Stream);
    441 cached cuFuncGetParamCount @13020 (function: Function, count: Out<usize>);
    442 cached cuKernelGetParamCount @13020 (kernel: Function, count: Out<usize>);
    443 cached cuTensorMapSetAllocationClass @13050 (map: InOut<sys::CUtensorMap>, class: Enum, effective_class: Out<Enum>);
}
