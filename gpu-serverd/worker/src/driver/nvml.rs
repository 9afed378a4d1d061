//! NVML queries for one device. NVML's per-process memory covers every allocation API and takes about 20 µs to read.

use std::ffi::CString;

use outboard_calls::{
    Call, CallInfo,
    nvml_list::query_nvml_list,
    table::{prelude::*, *},
};

use super::library::{call, init_nvml, query};
use crate::error::CudaResult;

/// The NVML calls with which a CUDA worker measures memory.
pub const MEMORY_QUERY_CALLS: [&CallInfo; 4] = [
    nvmlInit_v2::INFO,
    nvmlDeviceGetHandleByUUID::INFO,
    nvmlDeviceGetComputeRunningProcesses_v3::INFO,
    nvmlDeviceGetMemoryInfo_v2::INFO,
];

/// NVML's handle for a GPU or a MIG instance.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct NvmlDevice(pub Handle);

impl NvmlDevice {
    /// Looks up a device. NVML must be initialized.
    pub fn from_uuid(uuid: &str) -> CudaResult<Self> {
        let uuid = CString::new(uuid).map_err(|_| Status::INVALID_VALUE)?;
        // SAFETY: `uuid` is NUL-terminated, and `device` is the only output.
        unsafe { query(|device| nvmlDeviceGetHandleByUUID { uuid: CStrPtr(uuid.as_ptr()), device }) }.map(Self)
    }

    /// Initializes NVML if necessary and looks up a device.
    pub fn open(uuid: &str) -> anyhow::Result<Self> {
        init_nvml()?;
        Self::from_uuid(uuid).map_err(|status| anyhow::anyhow!("NVML cannot find {uuid} (error {})", status.0))
    }

    /// Returns the processes that have a context on the device, with PIDs of the caller's PID namespace.
    pub fn list_processes(self) -> CudaResult<Vec<nvml_sys::nvmlProcessInfo_t>> {
        // SAFETY: the call writes at most `count` entries.
        unsafe {
            query_nvml_list(|count, processes| {
                call(nvmlDeviceGetComputeRunningProcesses_v3 { device: self.0, count, processes })
            })
        }
    }

    /// Returns each process's utilization samples that are newer than the timestamp `since`.
    pub fn list_process_utilization(self, since: u64) -> CudaResult<Vec<nvml_sys::nvmlProcessUtilizationSample_t>> {
        // SAFETY: the call writes at most `count` entries.
        unsafe {
            query_nvml_list(|count, samples| {
                call(nvmlDeviceGetProcessUtilization { device: self.0, samples, count, since })
            })
        }
    }

    /// Returns the PID and allocated bytes of each process whose memory NVML reports.
    pub fn get_process_memory(self) -> CudaResult<Vec<(u32, u64)>> {
        let reported = self.list_processes()?.into_iter().filter(|process| process.usedGpuMemory != u64::MAX);
        Ok(reported.map(|process| (process.pid, process.usedGpuMemory)).collect())
    }

    /// Returns the bytes in use, excluding the driver's own reservation.
    pub fn get_used_memory(self) -> CudaResult<u64> {
        let version = u32::try_from(size_of::<nvml_sys::nvmlMemory_v2_t>()).unwrap_or(0) | 2 << 24;
        let mut memory = nvml_sys::nvmlMemory_v2_t { version, total: 0, reserved: 0, free: 0, used: 0 };
        // SAFETY: the pointer refers to a local.
        unsafe { call(nvmlDeviceGetMemoryInfo_v2 { device: self.0, info: (&mut memory).into() }) }?;
        Ok(memory.used)
    }

    /// Returns the fraction of NVML's last sample period in which a kernel ran. Always 0 for a MIG instance.
    pub fn get_utilization(self) -> f64 {
        let mut rates = nvml_sys::nvmlUtilization_t { gpu: 0, memory: 0 };
        // SAFETY: the pointer refers to a local.
        let _ = unsafe { call(nvmlDeviceGetUtilizationRates { device: self.0, rates: (&mut rates).into() }) };
        f64::from(rates.gpu.min(100)) / 100.0
    }

    /// Returns the GPU of a MIG instance, or `self` for a whole GPU.
    pub fn get_parent_gpu(self) -> Self {
        let mut gpu = self.0;
        // SAFETY: the pointer refers to a local.
        let result = unsafe {
            call(nvmlDeviceGetDeviceHandleFromMigDeviceHandle { mig_device: self.0, device: (&mut gpu).into() })
        };
        if result.is_ok() { Self(gpu) } else { self }
    }

    /// Returns the N of the device's `/dev/nvidiaN`.
    pub fn get_minor_number(self) -> CudaResult<u32> {
        // SAFETY: `number` is the only pointer.
        unsafe { query(|number| nvmlDeviceGetMinorNumber { device: self.get_parent_gpu().0, number }) }
    }
}
