//! Connects the page cache to a session.

use std::{
    ops::Range,
    sync::{
        Once, OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use outboard_calls::{
    Frame, Raw, Status, slot,
    table::{cuCtxSynchronize, outboardPostCoherenceCommand, outboardRunCoherenceCommand},
    types::CoherenceCommand,
    wire::flag,
};
use outboard_coherence::{BLOCK_BYTES, Error, Staging, Transport, wire::Command};
use outboard_link::{Direction, FlushMode, TransferRange};
use outboard_session::Session;
use parking_lot::Mutex;

use crate::{
    memory::{
        regions::{RegionRegistry, Sharing},
        transfers::Transfers,
    },
    rpc::connection,
    state::{arena::ArenaAllocation, captures::CaptureRegistry},
};

/// The copy-only regions whose addresses the CPU has written to coherent memory. The cache's lock is held when they are
/// found, so they are mapped for kernels afterwards.
#[derive(Default)]
pub struct EscapedRegions {
    starts: Mutex<Vec<usize>>,
    has_any: AtomicBool,
}

impl EscapedRegions {
    fn push(&self, start: usize) {
        let mut starts = self.starts.lock();
        if !starts.contains(&start) {
            starts.push(start);
        }
        self.has_any.store(true, SeqCst);
    }

    /// Returns the start of one region. It stays in the list until it is removed, so that other threads wait too.
    #[inline]
    pub fn peek(&self) -> Option<usize> {
        self.has_any.load(SeqCst).then(|| self.starts.lock().last().copied())?
    }

    pub fn remove(&self, start: usize) {
        let mut starts = self.starts.lock();
        starts.retain(|&other| other != start);
        self.has_any.store(!starts.is_empty(), SeqCst);
    }
}

/// The parts of a worker's connection that the cache shares with its owner.
pub struct SessionTransport {
    pub session: &'static Session,
    pub regions: RegionRegistry,
    pub transfers: Transfers,
    pub escaped: EscapedRegions,
    captures: &'static CaptureRegistry,
    /// A write to managed memory has been lost, and no call has returned the error for that yet.
    pub has_lost_write: AtomicBool,
    /// Kernels are known to use host memory, so one may be waiting for the CPU.
    pub is_used_by_kernels: AtomicBool,
    conflict_logged: Once,
    pinned_conflict_logged: Once,
    /// Set before the first region is added to the cache.
    pub staging: OnceLock<ArenaAllocation>,
}

impl SessionTransport {
    pub fn new(session: &'static Session, captures: &'static CaptureRegistry) -> Self {
        let (regions, escaped) = Default::default();
        Self {
            session,
            regions,
            transfers: Transfers::new(session),
            escaped,
            captures,
            has_lost_write: false.into(),
            // Pointers to shared pages are not scanned for.
            is_used_by_kernels: session.kind.shares_memory().into(),
            conflict_logged: Once::new(),
            pinned_conflict_logged: Once::new(),
            staging: OnceLock::new(),
        }
    }

    fn transfer_staging(&self, direction: Direction, offsets: Range<usize>) -> Result<(), Error> {
        if self.session.kind.shares_memory() {
            return Ok(());
        }
        let address = self.staging.wait().address + offsets.start;
        let range = TransferRange { direction, local: address, remote: address, len: offsets.len() };
        // SAFETY: the range is in the staging buffer.
        unsafe { connection::transfer_blocking(self.session, range, None) }.map_err(|_| Error::Disconnected)
    }
}

fn encode_command(command: &Command) -> CoherenceCommand {
    zerocopy::transmute!(*command)
}

impl Transport for &'static SessionTransport {
    fn post(&self, command: &Command, input: &[u8]) -> Result<(), Error> {
        let command = encode_command(command);
        let call = outboardPostCoherenceCommand { command: (&command).into(), len: input.len(), input: input.into() };
        // SAFETY: the pointers are to `command` and `input`.
        unsafe { connection::send_immediate(self.session, call, FlushMode::Deferred) }.map_err(|_| Error::Disconnected)
    }

    fn call(&self, command: &Command, output: &mut [u8]) -> Result<u64, Error> {
        let (command, mut sequence, mut frame) = (encode_command(command), 0, Frame::default());
        let call = outboardRunCoherenceCommand {
            command: (&command).into(),
            sequence: (&mut sequence).into(),
            output: Raw::NULL,
        };
        // SAFETY: the pointers are to locals and to `output`.
        let mut exchange = || unsafe {
            frame.start(call)?;
            frame.add_trailing_output(slot!(outboardRunCoherenceCommand, output), output.as_mut_ptr(), output.len())?;
            let reply = self.session.send_and_wait(&mut frame)?;
            frame.unpack(reply.status, &reply.results)
        };
        exchange().map_err(|_: Status| Error::Disconnected).map(|()| sequence)
    }

    fn staging(&self) -> Staging {
        let address = self.staging.wait().address;
        Staging { local: address, remote: address }
    }

    fn upload(&self, offsets: Range<usize>) -> Result<(), Error> {
        self.transfer_staging(Direction::ToWorker, offsets)
    }

    fn download(&self, offsets: Range<usize>) -> Result<(), Error> {
        self.transfer_staging(Direction::ToClient, offsets)
    }

    fn poll(&self) {
        self.session.poll();
    }

    fn wait_for_downloads(&self) {
        self.transfers.wait_for_fetches();
    }

    fn inspect_writes(&self, bytes: &[u8]) {
        if self.regions.needs_pointer_scan() {
            // Words are aligned in memory, and a registered range can start anywhere.
            let aligned = bytes.get(bytes.as_ptr().align_offset(8)..).unwrap_or_default();
            self.regions.find_pointers(aligned, |_, region, _| {
                if region.sharing == Sharing::CopyOnly {
                    self.escaped.push(region.local);
                }
            });
        }
    }

    fn may_be_polled(&self, address: usize) -> bool {
        // Frameworks upload from small pinned buffers in every step, and a pause for each would slow them.
        self.is_used_by_kernels.load(SeqCst) || !self.regions.was_copied(address)
    }

    fn wait_for_gpu(&self, address: usize) {
        // Synchronizing would invalidate a capture, and a host function that faults would wait for itself.
        let may_wait = !self.captures.is_any_active() && self.transfers.host_dependency_count.load(SeqCst) == 0;
        let Some(region) = self.regions.find_overlapping(address..address + BLOCK_BYTES).filter(|_| may_wait) else {
            return;
        };
        let mut frame = Frame::default();
        // SAFETY: the call takes no pointers.
        let _ = unsafe { frame.start(cuCtxSynchronize {}) };
        frame.header.context = region.context;
        // The application's next call reports any error.
        let _ = self.session.send_with_flags_and_wait(&mut frame, flag::SYNC);
    }

    fn report_conflict(&self, address: usize) {
        if !self.regions.get(address).is_some_and(|region| region.is_managed()) {
            // Natively, too, atomic operations of the CPU and the GPU on pinned memory can lose an update.
            self.pinned_conflict_logged.call_once(|| {
                log::warn!(
                    "the CPU and a running kernel both wrote to pinned memory at {address:#x}; one write was lost"
                );
            });
        } else if !self.has_lost_write.swap(true, SeqCst) {
            self.conflict_logged.call_once(|| {
                log::error!(
                    "the CPU and a running kernel both wrote to managed memory at {address:#x}, and one write was lost, so \
                     the next synchronization returns CUDA_ERROR_NOT_SUPPORTED; synchronize before the CPU writes there"
                );
            });
        }
    }
}
