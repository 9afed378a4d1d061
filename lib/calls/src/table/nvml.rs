//! NVML's queries. Calls that change a GPU's settings are left out: those belong to the server's operator.

use super::prelude::*;

crate::call::calls! { nvml_calls:
    1500 blocking nvmlInit_v2 @0 | nvmlInit @0 () => init;
    1501 blocking nvmlInitWithFlags @0 (flags: u32) => init;
    1502 blocking nvmlShutdown @0 ();
    1503 blocking nvmlSystemGetDriverVersion @0 (text: Out<c_char> = len, len: u32);
    1504 blocking nvmlSystemGetNVMLVersion @0 (text: Out<c_char> = len, len: u32);
    1505 blocking nvmlSystemGetCudaDriverVersion_v2 @0 | nvmlSystemGetCudaDriverVersion @0 (version: Out<i32>);
    1506 blocking nvmlDeviceGetCount_v2 @0 | nvmlDeviceGetCount @0 (count: Out<u32>);
    1507 blocking nvmlDeviceGetHandleByIndex_v2 @0 | nvmlDeviceGetHandleByIndex @0 (index: u32, device: Out<Handle>);
    1508 blocking nvmlDeviceGetHandleByUUID @0 (uuid: Text, device: Out<Handle>);
    1509 blocking nvmlDeviceGetHandleByPciBusId_v2 @0 | nvmlDeviceGetHandleByPciBusId @0 (id: Text, device: Out<Handle>);
    1510 blocking nvmlDeviceGetIndex @0 (device: Handle, index: Out<u32>);
    1511 blocking nvmlDeviceGetName @0 (device: Handle, text: Out<c_char> = len, len: u32);
    1512 blocking nvmlDeviceGetUUID @0 (device: Handle, text: Out<c_char> = len, len: u32);
    1513 blocking nvmlDeviceGetSerial @0 (device: Handle, text: Out<c_char> = len, len: u32);
    1514 blocking nvmlDeviceGetVbiosVersion @0 (device: Handle, text: Out<c_char> = len, len: u32);
    1515 blocking nvmlDeviceGetMinorNumber @0 (device: Handle, number: Out<u32>);
    1516 blocking nvmlDeviceGetBrand @0 (device: Handle, brand: Out<Enum>);
    1517 blocking nvmlDeviceGetArchitecture @0 (device: Handle, architecture: Out<Enum>);
    1518 blocking nvmlDeviceGetCudaComputeCapability @0 (device: Handle, major: Out<i32>, minor: Out<i32>);
    1519 blocking nvmlDeviceGetNumGpuCores @0 (device: Handle, cores: Out<u32>);
    1520 blocking nvmlDeviceGetPciInfo_v3 @0 (device: Handle, info: Out<nvml_sys::nvmlPciInfo_t>);
    1521 blocking nvmlDeviceGetMemoryInfo @0 (device: Handle, info: Out<nvml_sys::nvmlMemory_t>);
    1522 blocking nvmlDeviceGetMemoryInfo_v2 @0 (device: Handle, info: InOut<nvml_sys::nvmlMemory_v2_t>);
    1523 blocking nvmlDeviceGetBAR1MemoryInfo @0 (device: Handle, info: Out<nvml_sys::nvmlBAR1Memory_t>);
    1524 blocking nvmlDeviceGetMemoryBusWidth @0 (device: Handle, bits: Out<u32>);
    1525 blocking nvmlDeviceGetUtilizationRates @0 (device: Handle, rates: Out<nvml_sys::nvmlUtilization_t>);
    1526 blocking nvmlDeviceGetTemperature @0 (device: Handle, sensor: Enum, celsius: Out<u32>);
    1527 blocking nvmlDeviceGetFanSpeed @0 (device: Handle, percent: Out<u32>);
    1528 blocking nvmlDeviceGetPowerUsage @0 (device: Handle, milliwatts: Out<u32>);
    1529 blocking nvmlDeviceGetPowerManagementLimit @0 (device: Handle, milliwatts: Out<u32>);
    1530 blocking nvmlDeviceGetEnforcedPowerLimit @0 (device: Handle, milliwatts: Out<u32>);
    1531 blocking nvmlDeviceGetTotalEnergyConsumption @0 (device: Handle, millijoules: Out<u64>);
    1532 blocking nvmlDeviceGetPerformanceState @0 (device: Handle, state: Out<Enum>);
    1533 blocking nvmlDeviceGetClockInfo @0 (device: Handle, clock: Enum, megahertz: Out<u32>);
    1534 blocking nvmlDeviceGetMaxClockInfo @0 (device: Handle, clock: Enum, megahertz: Out<u32>);
    1535 blocking nvmlDeviceGetComputeMode @0 (device: Handle, mode: Out<Enum>);
    1536 blocking nvmlDeviceGetPersistenceMode @0 (device: Handle, mode: Out<Enum>);
    1537 blocking nvmlDeviceGetEccMode @0 (device: Handle, current: Out<Enum>, pending: Out<Enum>);
    1538 blocking nvmlDeviceGetMigMode @0 (device: Handle, current: Out<u32>, pending: Out<u32>);
    1539 blocking nvmlDeviceIsMigDeviceHandle @0 (device: Handle, is: Out<u32>);
    1540 blocking nvmlDeviceGetCurrPcieLinkGeneration @0 (device: Handle, generation: Out<u32>);
    1541 blocking nvmlDeviceGetCurrPcieLinkWidth @0 (device: Handle, width: Out<u32>);
    1542 blocking nvmlDeviceGetMaxPcieLinkGeneration @0 (device: Handle, generation: Out<u32>);
    1543 blocking nvmlDeviceGetMaxPcieLinkWidth @0 (device: Handle, width: Out<u32>);
    // The first version's records have only a process id and a size.
    1544 blocking nvmlDeviceGetComputeRunningProcesses @0 (device: Handle, count: InOut<u32>, processes: InOut<[u64; 2]> = count.read().unwrap_or(0));
    1545 blocking nvmlDeviceGetComputeRunningProcesses_v3 @0 | nvmlDeviceGetComputeRunningProcesses_v2 @0 (device: Handle, count: InOut<u32>, processes: InOut<nvml_sys::nvmlProcessInfo_t> = count.read().unwrap_or(0));
    1546 blocking nvmlDeviceGetNvLinkState @0 (device: Handle, link: u32, active: Out<Enum>);
    1547 blocking nvmlDeviceGetNvLinkVersion @0 (device: Handle, link: u32, version: Out<u32>);
    1548 blocking nvmlDeviceGetNvLinkCapability @0 (device: Handle, link: u32, capability: Enum, has: Out<u32>);
    1549 blocking nvmlDeviceGetNvLinkRemoteDeviceType @0 (device: Handle, link: u32, kind: Out<Enum>);
    1550 blocking nvmlDeviceGetNvLinkRemotePciInfo_v2 @0 (device: Handle, link: u32, info: Out<nvml_sys::nvmlPciInfo_t>);
    // The first version of the record is 52 bytes long.
    1551 blocking nvmlDeviceGetNvLinkRemotePciInfo @0 (device: Handle, link: u32, info: Out<[u32; 13]>);
    1552 blocking nvmlDeviceGetP2PStatus @0 (device: Handle, peer: Handle, capability: Enum, status: Out<Enum>);
    1553 blocking nvmlDeviceGetFieldValues @0 (device: Handle, count: i32, values: InOut<nvml_sys::nvmlFieldValue_t> = count.max(0));
    // These start with their version, whose low 24 bits are their size.
    1554 blocking nvmlDeviceGetGpuFabricInfoV @0 (device: Handle, info: InOut<u32> = (info.read().unwrap_or(0) & 0xff_ffff).div_ceil(4).max(1));
    1555 blocking nvmlDeviceGetPlatformInfo @0 (device: Handle, info: InOut<u32> = (info.read().unwrap_or(0) & 0xff_ffff).div_ceil(4).max(1));
    1556 blocking nvmlSystemGetConfComputeSettings @0 (settings: InOut<u32> = (settings.read().unwrap_or(0) & 0xff_ffff).div_ceil(4).max(1));
    1557 blocking nvmlSystemGetConfComputeState @0 (state: Out<nvml_sys::nvmlConfComputeSystemState_t>);
    1558 blocking nvmlDeviceGetTopologyCommonAncestor @0 (device: Handle, peer: Handle, level: Out<Enum>);
}
