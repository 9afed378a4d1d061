//! The tenant that the daemon has assigned to this worker.

use std::{
    io,
    os::fd::OwnedFd,
    sync::{
        OnceLock,
        atomic::Ordering::{Relaxed, Release},
    },
};

use aws_lc_rs::digest::{SHA512, digest};
use outboard_calls::{
    table::nvmlInit_v2,
    types::{ClientProcess, Device, IpcHandle},
};
use outboard_protocol::{
    accounting::{MappedPage, WorkerCounters},
    daemon::Assignment,
};
use parking_lot::Mutex;

use super::swap_account::SwapAccount;
use crate::{
    driver::{self, NvmlDevice},
    error::CudaResult,
};

/// The tenant's account for one of this worker's devices.
pub struct DeviceAccount {
    pub uuid: String,
    pub page: MappedPage,
    /// `None` unless the lease is swappable.
    pub swap: Option<SwapAccount>,
    worker_index: usize,
    nvml_device: OnceLock<NvmlDevice>,
    /// Indexed by [`Reservation`].
    reserved_bytes: Mutex<[u64; 3]>,
}

/// Memory that counts against a limit although NVML does not report it.
#[derive(Clone, Copy)]
pub enum Reservation {
    KernelBuffers,
    Managed,
    Swapped,
}

impl DeviceAccount {
    /// This worker's counters in the accounting page.
    pub fn counters(&self) -> &WorkerCounters {
        &self.page.workers[self.worker_index]
    }

    pub fn set_reserved_bytes(&self, reservation: Reservation, bytes: u64) {
        let mut reserved_bytes = self.reserved_bytes.lock();
        reserved_bytes[reservation as usize] = bytes;
        self.counters().reserved_bytes.store(reserved_bytes.iter().sum(), Relaxed);
    }

    pub fn get_reserved_bytes(&self, reservation: Reservation) -> u64 {
        self.reserved_bytes.lock()[reservation as usize]
    }

    /// Returns the device's NVML handle. A CUDA worker initializes NVML here, when a memory limit first requires it.
    pub fn get_nvml_device(&self) -> CudaResult<NvmlDevice> {
        if let Some(&device) = self.nvml_device.get() {
            return Ok(device);
        }
        // SAFETY: the call takes no pointers.
        let device = unsafe { driver::call(nvmlInit_v2 {}) }.and_then(|()| NvmlDevice::from_uuid(&self.uuid))?;
        Ok(*self.nvml_device.get_or_init(|| device))
    }
}

pub struct Tenant {
    /// SHA-512 of the tenant's name.
    pub digest: [u8; 64],
    /// See [`Assignment::server`].
    pub server_id: Option<u64>,
    /// Indexed by device ordinal.
    pub accounts: Vec<DeviceAccount>,
    pub client_process: OnceLock<ClientProcess>,
}

impl Tenant {
    /// `page_files` holds the accounting page of each device in `assignment`, and then any swap page.
    pub fn new(assignment: Assignment, mut page_files: Vec<OwnedFd>) -> anyhow::Result<Self> {
        let mut swap_file = page_files.pop_if(|_| assignment.is_swappable);
        let accounts = assignment.devices.into_iter().zip(page_files).map(|((uuid, worker_index), file)| {
            Ok(DeviceAccount {
                uuid,
                page: MappedPage::open(file)?,
                swap: swap_file.take().map(|file| SwapAccount::open(file, worker_index)).transpose()?,
                worker_index,
                nvml_device: OnceLock::new(),
                reserved_bytes: Mutex::default(),
            })
        });
        Ok(Self {
            digest: digest(&SHA512, assignment.tenant.as_bytes()).as_ref().try_into()?,
            server_id: assignment.server,
            accounts: accounts.collect::<io::Result<_>>()?,
            client_process: OnceLock::new(),
        })
    }

    pub fn get_account(&self, device: Device) -> Option<&DeviceAccount> {
        self.accounts.get(usize::try_from(device).ok()?)
    }

    /// Publishes the link's byte counts. A link belongs to no device, so the first account receives them.
    pub fn publish_traffic(&self, (received_bytes, sent_bytes): (u64, u64)) {
        let counters = self.accounts[0].counters();
        counters.received_bytes.store(received_bytes, Relaxed);
        counters.sent_bytes.store(sent_bytes, Relaxed);
    }

    /// Publishes the client's process, under which the tenant's NVML lists this worker.
    pub fn publish_client_process(&self) {
        let Some(process) = self.client_process.get() else { return };
        for counters in self.accounts.iter().map(DeviceAccount::counters) {
            counters.client_machine.store(process.machine, Relaxed);
            counters.client_pid_namespace.store(process.pid_namespace, Relaxed);
            counters.client_pid.store(process.pid, Release);
        }
    }

    /// XORs `handle` with the tenant's digest, which both masks and unmasks it.
    ///
    /// The driver opens any process's handle, but rejects the bytes that result from another tenant's digest.
    pub fn mask_ipc_handle(&self, handle: IpcHandle) -> IpcHandle {
        IpcHandle { bytes: std::array::from_fn(|index| handle.bytes[index] ^ self.digest[index]) }
    }

    /// Returns a tenant with `device_count` accounts that have no limits.
    #[cfg(test)]
    pub fn new_for_test(name: &str, device_count: usize) -> std::sync::Arc<Self> {
        let devices = (0..device_count).map(|ordinal| (format!("GPU-{ordinal}"), 0)).collect();
        let files = (0..device_count).map(|_| MappedPage::create().unwrap().file().try_clone_to_owned().unwrap());
        let assignment =
            Assignment { page_version: 1, tenant: name.into(), devices, server: None, is_swappable: false };
        Self::new(assignment, files.collect()).unwrap().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_tenant_unmasks_an_ipc_handle() {
        let masked = Tenant::new_for_test("ada", 1).mask_ipc_handle(IpcHandle { bytes: [7; 64] });
        assert_eq!(Tenant::new_for_test("ada", 1).mask_ipc_handle(masked).bytes, [7; 64]);
        assert_ne!(Tenant::new_for_test("bob", 1).mask_ipc_handle(masked).bytes, [7; 64]);
    }
}
