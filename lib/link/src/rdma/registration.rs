//! Memory registration. The client declares pinned blocks, and each side registers a section of a block when a transfer
//! first uses it. Memory that is never transferred is therefore never locked.

use std::{
    collections::BTreeMap,
    fmt::Display,
    ops::Range,
    sync::{Arc, Once, OnceLock},
};

use outboard_verbs::{Access, Device, MemoryRegion, QueuePair};
use parking_lot::{Mutex, RwLock};
use zerocopy::IntoBytes;

use crate::{
    bulk::{
        channel::{BulkChannel, MemoryRegistry},
        range::{Direction, TransferRange},
        stream::{BulkRequest, reject_request},
    },
    error::LinkError,
    rdma_counters::RdmaCounters,
    record::EncryptedStream,
};

/// Large enough that registration is rare, and small enough that it does not delay a transfer for long.
const SECTION_BYTES: usize = 16 << 20;
/// The client reports its RDMA traffic, for the worker's metrics, each time it reaches this amount.
const TRAFFIC_REPORT_BYTES: usize = 64 << 20;
const PAGE_BYTES: usize = 4096;
/// The response to [`BulkRequest::REGISTER`] if registration failed. Any other response is a 32-bit remote key.
const REGISTRATION_FAILED: u64 = u64::MAX;

/// The unit of registration. In each `OnceLock`, `None` records a failure.
pub(super) struct Section {
    pub range: Range<usize>,
    local_region: OnceLock<Option<MemoryRegion>>,
    remote_key: OnceLock<Option<u32>>,
}

#[derive(Default)]
struct UnreportedBytes {
    written: usize,
    read: usize,
}

/// The client's registrations, and the remote keys of the worker's.
pub(super) struct RegistrationCache {
    device: Arc<Device>,
    control: Mutex<EncryptedStream>,
    /// Keyed by start address.
    sections: RwLock<BTreeMap<usize, Arc<Section>>>,
    unreported: Mutex<UnreportedBytes>,
    pub counters: Arc<RdmaCounters>,
}

impl MemoryRegistry for RegistrationCache {
    fn add_block(&self, block: Range<usize>) {
        // On kernels where a forked child loses registered pages, it would also lose other data on a partly used page.
        if !self.device.copies_on_fork() && !(block.start | block.end).is_multiple_of(PAGE_BYTES) {
            return;
        }
        let create_section = |start| {
            let range = start..block.end.min(start + SECTION_BYTES);
            (start, Arc::new(Section { range, local_region: OnceLock::new(), remote_key: OnceLock::new() }))
        };
        self.sections.write().extend(block.clone().step_by(SECTION_BYTES).map(create_section));
    }

    fn remove_block(&self, block: Range<usize>) {
        let removed: Vec<_> = self.sections.write().extract_if(block.clone(), |_, _| true).collect();
        if removed.iter().any(|(_, section)| matches!(section.remote_key.get(), Some(Some(_)))) {
            // No response is needed: a later registration of these addresses follows on the same stream.
            let mut control = self.control.lock();
            if control.writer.send(BulkRequest::new(BulkRequest::DEREGISTER, block).as_bytes()).is_err() {
                // The worker drops all of its registrations with the transport.
                control.socket().shutdown();
            }
        }
    }

    fn counters(&self) -> &Arc<RdmaCounters> {
        &self.counters
    }
}

impl RegistrationCache {
    pub fn new(device: Arc<Device>, control: EncryptedStream, counters: Arc<RdmaCounters>) -> Self {
        let control = Mutex::new(control);
        Self { device, control, sections: RwLock::default(), unreported: Mutex::default(), counters }
    }

    /// Counts `range` as transferred by RDMA, which the worker cannot observe, and reports the total if it is due.
    pub fn report_traffic(&self, range: TransferRange) -> Result<(), LinkError> {
        let mut unreported = self.unreported.lock();
        match range.direction {
            Direction::ToWorker => unreported.written += range.len,
            Direction::ToClient => unreported.read += range.len,
        }
        if unreported.written + unreported.read < TRAFFIC_REPORT_BYTES {
            return Ok(());
        }
        let UnreportedBytes { written, read } = std::mem::take(&mut *unreported);
        drop(unreported);
        let report = BulkRequest { operation: BulkRequest::REPORT_TRAFFIC, address: written, len: read };
        self.control.lock().writer.send(report.as_bytes())
    }

    pub fn find_section(&self, address: usize) -> Option<Arc<Section>> {
        let sections = self.sections.read();
        let (_, section) = sections.range(..=address).next_back()?;
        (address < section.range.end).then(|| section.clone())
    }

    /// Registers `range` for local access only. A failure is logged once for the process.
    ///
    /// # Safety
    /// `range` keeps the same physical pages for the lifetime of the region.
    pub unsafe fn register_local(&self, range: Range<usize>) -> Option<MemoryRegion> {
        // SAFETY: guaranteed by the caller. The peer gets no access.
        let register = |access| unsafe { self.device.register(range.clone(), access) };
        // Read-only memory cannot be registered for writing, and is never the destination of a transfer.
        let region = register(Access::LocalWrite).or_else(|error| match error {
            outboard_verbs::Error::Verb { errno: libc::EFAULT, .. } => register(Access::LocalRead),
            other => Err(other),
        });
        region.inspect_err(warn_slow_path).ok()
    }

    /// Returns the local region of `section`, registering it on first use.
    pub fn get_local_region<'a>(&self, section: &'a Section) -> Option<&'a MemoryRegion> {
        // SAFETY: the caller that pinned the block guarantees its pages.
        section.local_region.get_or_init(|| unsafe { self.register_local(section.range.clone()) }).as_ref()
    }

    /// Returns the key for the worker's memory at the addresses of `section`, requesting it on first use.
    pub fn get_remote_key(&self, section: &Section) -> Result<Option<u32>, LinkError> {
        if let Some(&key) = section.remote_key.get() {
            return Ok(key);
        }
        let mut control = self.control.lock();
        if let Some(&key) = section.remote_key.get() {
            return Ok(key);
        }
        let mut response = [0; 8];
        control.writer.send(BulkRequest::new(BulkRequest::REGISTER, section.range.clone()).as_bytes())?;
        control.reader.receive(&mut response)?;
        self.counters.remote_registrations.add(1);
        let key = u32::try_from(u64::from_le_bytes(response))
            .inspect_err(|_| warn_slow_path(&"the server cannot lock more memory"));
        Ok(*section.remote_key.get_or_init(|| key.ok()))
    }

    /// Transfers a range that cannot be registered, over the control channel.
    ///
    /// # Safety
    /// As for [`BulkChannel::transfer`].
    pub unsafe fn transfer_over_tcp(&self, range: TransferRange) -> Result<(), LinkError> {
        self.counters.tcp_bytes.add(range.len);
        // SAFETY: guaranteed by the caller.
        unsafe { self.control.lock().transfer(range) }
    }
}

fn warn_slow_path(cause: &impl Display) {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| log::warn!("some copies will be slower: {cause}"));
}

/// The regions that the worker has registered for its client.
pub(super) struct WorkerRegistrations {
    /// While these exist, the adapter serves the client's reads and writes without involving the worker.
    _queue_pairs: Vec<QueuePair>,
    device: Arc<Device>,
    /// Keyed by start address.
    regions: BTreeMap<usize, MemoryRegion>,
}

impl WorkerRegistrations {
    pub fn new(device: Arc<Device>, queue_pairs: Vec<QueuePair>) -> Self {
        Self { _queue_pairs: queue_pairs, device, regions: BTreeMap::new() }
    }

    /// # Safety
    /// The range of `request` stays mapped, and the client may read and write it.
    pub unsafe fn handle(&mut self, control: &mut EncryptedStream, request: &BulkRequest) -> Result<(), LinkError> {
        let range = request.address..request.address + request.len;
        match request.operation {
            BulkRequest::REGISTER => {
                // SAFETY: guaranteed by the caller.
                let region = unsafe { self.device.register(range, Access::RemoteReadWrite) };
                let region = region.inspect_err(warn_slow_path).ok();
                let response = region.as_ref().map_or(REGISTRATION_FAILED, |region| region.remote_key().into());
                self.regions.extend(region.map(|region| (request.address, region)));
                control.writer.send(&response.to_le_bytes())
            }
            BulkRequest::DEREGISTER => {
                self.regions.extract_if(range, |_, _| true).for_each(drop);
                Ok(())
            }
            _ => reject_request(control, request),
        }
    }
}
