//! A bulk channel over RDMA. The client's adapter reads and writes the worker's arena without using the worker's CPU.

use std::{cell::OnceCell, ptr, sync::Arc};

use outboard_verbs::{MemoryRegion, Operation, QueuePair, WorkRequest};

use super::{completion::wait_for_completion, registration::RegistrationCache};
use crate::{
    bulk::{
        channel::{BulkChannel, MAX_CHUNK_BYTES},
        range::{Direction, TransferRange},
    },
    error::LinkError,
    os::{mapping::Mapping, socket::Socket},
};

/// Unregistered memory is copied through the bounce buffer in parts of this size, so that copying one part overlaps
/// with the transfer of another.
const BOUNCE_PART_BYTES: usize = 256 << 10;
pub(super) const SEND_QUEUE_DEPTH: u16 = 16;
const _: () = assert!(MAX_CHUNK_BYTES / BOUNCE_PART_BYTES <= SEND_QUEUE_DEPTH as usize);

pub(super) struct RdmaBulkChannel {
    queue_pair: QueuePair,
    /// Created on first use, because it counts against the locked memory limit.
    bounce_buffer: OnceCell<Option<(MemoryRegion, Mapping)>>,
    cache: Arc<RegistrationCache>,
    control_socket: Socket,
}

impl RdmaBulkChannel {
    pub fn new(queue_pair: QueuePair, cache: &Arc<RegistrationCache>, control_socket: &Socket) -> Self {
        let (cache, control_socket) = (cache.clone(), control_socket.clone());
        Self { queue_pair, bounce_buffer: OnceCell::new(), cache, control_socket }
    }

    fn get_bounce_buffer(&self) -> Option<&MemoryRegion> {
        let create_buffer = || {
            let memory = Mapping::new(MAX_CHUNK_BYTES, None).ok()?;
            // SAFETY: the mapping is dropped after the region.
            Some((unsafe { self.cache.register_local(memory.addresses()) }?, memory))
        };
        self.bounce_buffer.get_or_init(create_buffer).as_ref().map(|(region, _)| region)
    }

    /// Posts one work request. If it `is_signaled`, its completion's ID is the end address of the remote range.
    ///
    /// # Safety
    /// The local range is in `region` or is sent inline, and only the adapter uses it until that completion.
    unsafe fn post_request(
        &self,
        range: TransferRange,
        region: Option<&MemoryRegion>,
        remote_key: u32,
        is_signaled: bool,
    ) -> Result<(), LinkError> {
        let request = WorkRequest {
            operation: if range.direction == Direction::ToWorker { Operation::Write } else { Operation::Read },
            region,
            local_range: range.local..range.local + range.len,
            remote_address: range.remote,
            remote_key,
            completion_id: is_signaled.then_some((range.remote + range.len) as u64),
        };
        self.cache.counters.bulk_requests.add(1);
        // SAFETY: guaranteed by the caller.
        Ok(unsafe { self.queue_pair.post_send(request) }?)
    }

    fn wait_for_send(&self) -> Result<u64, LinkError> {
        wait_for_completion(&self.queue_pair.send_completions, &self.control_socket)
    }

    /// # Safety
    /// As for [`BulkChannel::transfer`], and `range` is no longer than `buffer`.
    unsafe fn transfer_through_buffer(
        &self,
        range: TransferRange,
        buffer: &MemoryRegion,
        remote_key: u32,
    ) -> Result<(), LinkError> {
        let (remote_end, is_upload) = (range.remote + range.len, range.direction == Direction::ToWorker);
        let get_buffer_address = |part: TransferRange| buffer.start() + (part.remote - range.remote);
        self.cache.counters.copied_bytes.add(range.len);
        for part in range.split(BOUNCE_PART_BYTES) {
            let buffered = TransferRange { local: get_buffer_address(part), ..part };
            let is_signaled = !is_upload || part.remote + part.len == remote_end;
            // SAFETY: the caller guarantees the local range, and the parts do not overlap in the buffer.
            unsafe {
                if is_upload {
                    ptr::copy_nonoverlapping(part.local as *const u8, buffered.local as _, part.len);
                }
                self.post_request(buffered, Some(buffer), remote_key, is_signaled)?;
            }
        }
        let mut completed_end = 0;
        for part in range.split(BOUNCE_PART_BYTES) {
            while completed_end < (part.remote + part.len) as u64 {
                completed_end = self.wait_for_send()?;
            }
            if !is_upload {
                // SAFETY: as above, and the adapter has finished with this part.
                unsafe { ptr::copy_nonoverlapping(get_buffer_address(part) as *const u8, part.local as _, part.len) };
            }
        }
        Ok(())
    }

    /// Transfers the longest prefix of `range` that lies within one section on each side. Returns its length.
    ///
    /// # Safety
    /// As for [`BulkChannel::transfer`].
    unsafe fn transfer_prefix(&self, range: TransferRange) -> Result<usize, LinkError> {
        let cache = &self.cache;
        let (local_section, remote_section) = (cache.find_section(range.local), cache.find_section(range.remote));
        let section_limits = [(&local_section, range.local), (&remote_section, range.remote)]
            .map(|(section, address)| Some(section.as_ref()?.range.end - address));
        let len = section_limits.into_iter().flatten().fold(range.len.min(MAX_CHUNK_BYTES), usize::min);
        let range = TransferRange { len, ..range };
        let remote_key = remote_section.map(|section| cache.get_remote_key(&section)).transpose()?.flatten();
        let is_inline = range.direction == Direction::ToWorker && self.queue_pair.can_inline(len);
        // `Some(None)` means that the request needs no region.
        let get_region =
            || if is_inline { Some(None) } else { cache.get_local_region(local_section.as_ref()?).map(Some) };
        // SAFETY: guaranteed by the caller. Each branch returns only after the adapter has finished, or with an error.
        unsafe {
            if let Some(key) = remote_key
                && let Some(region) = get_region()
            {
                cache.counters.direct_bytes.add(len);
                self.post_request(range, region, key, true)?;
                self.wait_for_send()?;
            } else if let Some(key) = remote_key
                && let Some(buffer) = self.get_bounce_buffer()
            {
                self.transfer_through_buffer(range, buffer, key)?;
            } else {
                return cache.transfer_over_tcp(range).map(|()| len);
            }
        }
        cache.report_traffic(range)?;
        Ok(len)
    }
}

impl BulkChannel for RdmaBulkChannel {
    unsafe fn transfer(&mut self, mut range: TransferRange) -> Result<(), LinkError> {
        while range.len > 0 {
            // SAFETY: guaranteed by the caller. After an error, `abort` stops the adapter from accessing the memory.
            let len = unsafe { self.transfer_prefix(range) }.inspect_err(|_| self.queue_pair.abort())?;
            range =
                TransferRange { local: range.local + len, remote: range.remote + len, len: range.len - len, ..range };
        }
        Ok(())
    }
}
