//! Initialization, devices and their attributes.

use super::prelude::*;

crate::call::calls! { device_calls:
    100 blocking cuInit @2000 (flags: u32) [UNORDERED] => startup::initialize;
    101 cached cuDriverGetVersion @2020 (version: Out<i32>) => startup::get_driver_version;
    102 cached cuGetErrorName @6000 (error: i32, text: Out<usize>) => startup::get_error_name;
    103 cached cuGetErrorString @6000 (error: i32, text: Out<usize>) => startup::get_error_string;
    104 local cuGetExportTable @3000 (table: Out<usize>, id: In<[u8; 16]>) => tables::get_export_table;
    105 local cuGetProcAddress @11030 (symbol: CStrPtr, address: Out<usize>, version: i32, flags: u64) => get_proc_address_v1;
    106 local cuGetProcAddress_v2 @12000 (symbol: CStrPtr, address: Out<usize>, version: i32, flags: u64, symbol_status: Out<Enum>) => get_proc_address;
    107 local cuDeviceGet @2000 (device: Out<Device>, ordinal: i32) => device::get_by_ordinal;
    108 local cuDeviceGetCount @2000 (count: Out<i32>) => device::get_count;
    109 cached cuDeviceGetName @2000 (name: Out<c_char> = len.max(0), len: i32, device: Device);
    110 cached cuDeviceGetUuid @9020 (uuid: Out<[u8; 16]>, device: Device) => device::get_uuid_v1;
    111 cached cuDeviceGetUuid_v2 @11040 (uuid: Out<[u8; 16]>, device: Device) => device::get_uuid;
    112 cached cuDeviceGetLuid @10000 (luid: Out<[u8; 8]>, mask: Out<u32>, device: Device);
    113 cached cuDeviceTotalMem_v2 @3020 (bytes: Out<usize>, device: Device);
    114 cached cuDeviceGetAttribute @2000 (value: Out<i32>, attribute: Enum, device: Device) => device::get_attribute;
    115 cached cuDeviceGetProperties @2000 (properties: Out<sys::CUdevprop>, device: Device);
    116 cached cuDeviceComputeCapability @2000 (major: Out<i32>, minor: Out<i32>, device: Device);
    117 cached cuDeviceGetByPCIBusId @4010 (device: Out<Device>, id: CStrPtr) => device::get_by_bus_id;
    118 cached cuDeviceGetPCIBusId @4010 (id: Out<c_char> = len.max(0), len: i32, device: Device) => device::get_bus_id;
    119 cached cuDeviceGetTexture1DLinearMaxWidth @11010 (width: Out<usize>, format: Enum, channels: u32, device: Device);
    120 cached cuDeviceGetExecAffinitySupport @11040 (supported: Out<i32>, kind: Enum, device: Device);
    121 cached cuDeviceGetHostAtomicCapabilities @13000 (capabilities: Out<u32> = count, operations: In<Enum> = count, count: u32, device: Device);
    122 cached cuDeviceCanAccessPeer @4000 (can_access: Out<i32>, device: Device, peer: Device) => device::can_access_peer;
    123 cached cuDeviceGetP2PAttribute @8000 (value: Out<i32>, attribute: Enum, from: Device, to: Device) => device::get_peer_attribute;
    124 cached cuDeviceGetP2PAtomicCapabilities @13000 (capabilities: Out<u32> = count, operations: In<Enum> = count, count: u32, from: Device, to: Device);
    125 cached cuDeviceGetDevResource @12040 (device: Device, resource: Out<sys::CUdevResource>, kind: Enum);
    126 blocking cuDevSmResourceSplitByCount @12040 (result: InOut<sys::CUdevResource> = groups.read().unwrap_or(0), groups: InOut<u32>, input: In<sys::CUdevResource>, remaining: Out<sys::CUdevResource>, flags: u32, min_count: u32) [UNORDERED];
    127 blocking cuDevResourceGenerateDesc @12040 (description: Out<Handle>, resources: In<sys::CUdevResource> = count, count: u32) [UNORDERED];
    128 blocking cuFlushGPUDirectRDMAWrites @11030 (target: Enum, scope: Enum);
    129 blocking cuProfilerStart @4000 ();
    130 blocking cuProfilerStop @4000 ();
    131 blocking cuLogsCurrent @12090 (iterator: Out<u32>, flags: u32);
    132 blocking cuLogsDumpToMemory @12090 (iterator: InOut<u32>, buffer: InOut<c_char> = size.read().unwrap_or(0), size: InOut<usize>, flags: u32);
    133 blocking cuLogsDumpToFile @12090 (iterator: InOut<u32>, path: CStrPtr, flags: u32) => logs::dump_to_file;
    134 blocking cuLogsRegisterCallback @12090 (function: LogFn, data: usize, handle: Out<Handle>) [UNORDERED] => logs::register_log_callback;
    135 blocking cuLogsUnregisterCallback @12090 (handle: Handle);
    136 blocking cuDeviceRegisterAsyncNotification @12040 (device: Device, function: NotificationFn, data: usize, handle: Out<Handle>) [UNORDERED] => logs::register_device_notification;
    137 blocking cuDeviceUnregisterAsyncNotification @12040 (device: Device, handle: Handle);
    138 blocking cuDevSmResourceSplit @13010 (result: InOut<sys::CUdevResource> = group_count, group_count: u32, input: In<sys::CUdevResource>, remaining: Out<sys::CUdevResource>, flags: u32, groups: InOut<[u32; 16]> = group_count) [UNORDERED];
    139 cached cuDeviceGetFabricClusterUuid @13040 (uuid: Out<[u8; 16]>, device: Device);
    140 cached cuDeviceGetCliqueCount @13040 (count: Out<usize>, device: Device);
    141 blocking cuDeviceGetCliqueInfo @13040 (cliques: InOut<[u32; 2]> = count.read().unwrap_or(0), count: InOut<usize>, device: Device) [UNORDERED];
}
