//! Discovers the GPUs and MIG instances that this server serves.

use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gpu_worker::driver::{self, query};
use outboard_calls::table::{cuDeviceGet, cuDeviceGetCount, cuDeviceGetName, cuDeviceGetUuid_v2, cuDeviceTotalMem_v2};
use outboard_calls::{Out, Status, VISIBLE_DEVICES};
use outboard_mig::{Device, Gpu, Mode, count_gpus, read_gpu};
use outboard_nvml::Nvml;
use outboard_protocol::{Refusal, Response};
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;

use super::health::HealthMonitor;
use super::readiness::{NOT_READY_REASON, is_not_ready};
use crate::refusal::{refuse, refuse_unavailable};

pub struct Inventory {
    devices: OnceCell<Vec<Device>>,
    health: Arc<HealthMonitor>,
    is_waiting_for_fabric: AtomicBool,
}

impl Inventory {
    pub fn new(health: Arc<HealthMonitor>) -> Self {
        Self { devices: OnceCell::new(), health, is_waiting_for_fabric: false.into() }
    }

    /// Initializes the driver on first use, and returns the devices, which do not change afterwards. A failure is not
    /// cached, so a later call finds a driver that was installed in the meantime.
    pub async fn discover_devices(&self) -> Response<&[Device]> {
        let discover = async || {
            let devices = spawn_blocking(enumerate_devices).await;
            let devices = devices.map_err(|error| refuse_unavailable(format!("GPU discovery failed: {error}")))?;
            let devices = devices.map_err(|refusal| {
                if !is_not_ready(&refusal) {
                    return refusal;
                }
                self.is_waiting_for_fabric.store(true, Relaxed);
                Refusal { reason: NOT_READY_REASON.into(), ..refusal }
            })?;
            for device in &devices {
                log::info!("serving {} with {} MiB ({})", device.name, device.memory >> 20, device.uuid);
                self.health.start_monitoring(&device.uuid);
            }
            Response::Ok(devices)
        };
        Ok(self.devices.get_or_try_init(discover).await?)
    }

    /// Whether this process initialized CUDA before the NVSwitches were ready, and so can never use the GPUs.
    pub(super) fn is_waiting_for_fabric(&self) -> bool {
        self.is_waiting_for_fabric.load(Relaxed)
    }

    /// Empty until [`Self::discover_devices`] succeeds.
    pub fn devices(&self) -> &[Device] {
        self.devices.get().map_or(&[], Vec::as_slice)
    }
}

pub fn list_uuids(devices: &[Device]) -> Vec<String> {
    devices.iter().map(|device| device.uuid.clone()).collect()
}

/// Returns the UUIDs of the daemon's devices without initializing CUDA, and none if NVML is unavailable.
pub fn list_nvml_uuids() -> Vec<String> {
    list_uuids(&select_visible_devices(&read_nvml_gpus()))
}

/// Initializes CUDA in this process, which also keeps the GPUs initialized between clients.
fn enumerate_devices() -> Response<Vec<Device>> {
    driver::init_cuda()?;
    // If any GPU is in MIG mode, CUDA enumerates only one instance.
    let gpus = read_nvml_gpus();
    if gpus.iter().any(|gpu| gpu.mode == Mode::Enabled) {
        return Ok(select_visible_devices(&gpus));
    }
    // SAFETY: the only pointer is the output parameter.
    let device_count = unsafe { query(|count| cuDeviceGetCount { count }) };
    let devices: Result<Vec<_>, _> = device_count.and_then(|count| (0..count).map(read_cuda_device).collect());
    devices.map_err(|status| refuse(status, format!("the server cannot list its GPUs: {status}; see its kernel log")))
}

fn read_cuda_device(ordinal: i32) -> Result<Device, Status> {
    let mut name = [0u8; 256];
    // SAFETY: every pointer is an output parameter, and `name` is longer than `len`.
    let (uuid, memory) = unsafe {
        let device = query(|device| cuDeviceGet { device, ordinal })?;
        driver::call(cuDeviceGetName { name: Out(name.as_mut_ptr().cast()), len: 255, device })?;
        (query(|uuid| cuDeviceGetUuid_v2 { uuid, device })?, query(|bytes| cuDeviceTotalMem_v2 { bytes, device })?)
    };
    let hex = format!("{:032x}", u128::from_be_bytes(uuid));
    Ok(Device {
        name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
        uuid: format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]),
        memory: memory as u64,
        profile: None,
    })
}

/// Returns the GPUs that NVML can read, and none if NVML is unavailable.
fn read_nvml_gpus() -> Vec<Gpu> {
    let Ok(nvml) = Nvml::open() else { return Vec::new() };
    (0..count_gpus(&nvml).unwrap_or(0)).filter_map(|index| read_gpu(&nvml, index).ok()).collect()
}

/// Applies the daemon's `CUDA_VISIBLE_DEVICES`, which NVML ignores.
fn select_visible_devices(gpus: &[Gpu]) -> Vec<Device> {
    let visible_list = std::env::var(VISIBLE_DEVICES).ok();
    let is_visible = |gpu: &Gpu, device: &Device| {
        let matches_entry = |entry: &str| {
            let is_uuid_prefix = [device, &gpu.physical_device].iter().any(|device| device.uuid.starts_with(entry));
            entry.parse() == Ok(gpu.index) || entry.len() > "GPU-".len() && is_uuid_prefix
        };
        visible_list.as_ref().is_none_or(|list| list.split(',').map(str::trim).any(matches_entry))
    };
    gpus.iter().flat_map(|gpu| gpu.devices().filter(|device| is_visible(gpu, device))).cloned().collect()
}
