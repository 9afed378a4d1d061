//! A contiguous copy between the GPU and pageable or copy-only memory.

use std::{
    ops::{Range, RangeInclusive},
    sync::Arc,
};

use outboard_calls::{Stream, slot, table::cuMemcpyAsync, types::Address, wire::MAX_INLINE_BYTES};
use outboard_link::{Direction, TransferRange};

use crate::{
    call::{call_context::CallContext, capture_state, stream_actions},
    error::CudaResult,
    memory::transfers::{DirectAccess, StreamOrder},
    memory::upload_chain::GpuActivity,
    rpc::{connection, request::Request},
    state::arena::PAGE_SIZE,
    transfer::{
        buffers,
        linear::Memcpy1D,
        location::{self, MemoryKind},
        pipeline, recent_sync,
        semaphore::{self, StreamSemaphore, UploadObserver},
    },
};

/// A pinned copy is split into two or more parts of this size, so that the link and the GPU work concurrently.
const PART_BYTES: RangeInclusive<usize> = 2 << 20..=8 << 20;
/// Up to this size, waiting for the link costs less than making the GPU wait for it.
const MAX_SYNC_UPLOAD_BYTES: usize = 512 << 10;

#[derive(Clone, Copy)]
pub struct HostCopy<'a> {
    pub cx: &'a CallContext<'a>,
    pub copy: Memcpy1D,
    pub direction: Direction,
    /// The driver is known to accept the device end.
    pub is_validated: bool,
}

impl<'a> HostCopy<'a> {
    /// Runs a copy whose host end is pageable memory.
    pub unsafe fn run_pageable(mut self) -> CudaResult {
        let (cx, Memcpy1D { stream, len, .. }) = (self.cx, self.copy);
        if capture_state::is_capturing(cx, stream)? {
            // The graph accesses the memory at each launch, so it needs a buffer of its own in the worker.
            let buffer = buffers::acquire_staging_buffer(cx, len)?;
            let address = buffer.address();
            stream_actions::attach_to_capture(cx, stream, buffer)?;
            return self.run_stream_ordered(address);
        }
        if self.is_upload() && self.copy.is_synchronous {
            if self.may_join_chain() {
                return self.run_chained_upload();
            }
            self.wait_for_source()?;
        }
        if len <= MAX_INLINE_BYTES {
            return self.run_inline();
        }
        self.validate_device_end()?;
        if cx.worker.regions.find_overlapping(self.host_range()).is_some() {
            return self.run_through_buffer();
        }
        self.scan_source()?;
        pipeline::run_staged_copy(cx, self.to_transfer_range(0), &|part| self.build_part_request(part))
    }

    /// CUDA synchronizes the stream before a synchronous upload reads its source, which a host function may still write.
    fn wait_for_source(&self) -> CudaResult {
        if self.cx.worker.memory.may_wait_for_cpu() { self.cx.synchronize_stream(self.copy.stream) } else { Ok(()) }
    }

    fn may_join_chain(&self) -> bool {
        let Memcpy1D { to, len, stream, .. } = self.copy;
        len <= MAX_INLINE_BYTES
            && stream == Stream::LEGACY
            && self.cx.worker.allocations.check_ranges(self.cx.context_handle(), [to], len) == [true]
    }

    /// Posts a synchronous upload as part of an `UploadChain`, or else waits for it and so starts a chain.
    unsafe fn run_chained_upload(&self) -> CudaResult {
        let (cx, chain, cache) = (self.cx, &self.cx.worker.coherence.upload_chain, &self.cx.worker.memory.cache);
        let mut request = self.build_inline_upload(false)?;
        request.is_chained_upload = true;
        let count_submissions = || cache.take_checkpoint().submission_count();
        let get_activity = || GpuActivity { submission_count: count_submissions(), is_idle: cache.is_idle() };
        self.scan_source()?;
        if cx.can_post(&request)
            && let Some(result) = chain.try_extend(cx.context_handle(), get_activity, || cx.post(request))
        {
            return result;
        }
        let earlier_count = count_submissions();
        self.wait_for_source().and_then(|()| self.run_inline())?;
        earlier_count.inspect(|count| chain.start(cx.context_handle(), count + 1));
        Ok(())
    }

    /// The range extends into registered memory, which may be paged. The link's threads must not touch that.
    #[cold]
    unsafe fn run_through_buffer(&self) -> CudaResult {
        let (host, len) = (self.host_address() as *mut u8, self.copy.len);
        let mut buffer = if self.is_upload() { std::slice::from_raw_parts(host, len).to_vec() } else { vec![0; len] };
        self.with_host_address(buffer.as_mut_ptr() as usize).run_pageable()?;
        if !self.is_upload() {
            host.copy_from_nonoverlapping(buffer.as_ptr(), len);
        }
        Ok(())
    }

    /// Runs a copy whose host end is copy-only memory, with its buffer in the worker at `remote`.
    pub unsafe fn run_copy_only(mut self, remote: usize) -> CudaResult {
        let (cx, range, memory) = (self.cx, self.to_transfer_range(remote), self.cx.worker.memory);
        if capture_state::is_capturing(cx, self.copy.stream)? {
            // Mapped memory has the same address on both sides.
            MemoryKind::classify_for_graph(cx, range.local, range.len)?;
            return cx.wait(self.copy.build_async_request(cx)?);
        }
        self.validate_device_end()?;
        if self.is_upload() {
            let is_final = !memory.transfers().has_download_into(&self.host_range()) && !memory.may_wait_for_cpu();
            // The scan can map the source itself for kernels, so it comes first.
            if is_final {
                self.scan_source()?;
            }
            match is_final.then(|| memory.transfers().acquire_direct_access(self.host_range())).flatten() {
                Some(access) => self.upload_now(range, access)?,
                None => self.run_stream_ordered(remote)?,
            }
        } else {
            split_into_parts(range).try_for_each(|part| self.download_part(part))?;
        }
        if self.copy.is_synchronous { cx.synchronize_stream(self.copy.stream) } else { Ok(()) }
    }

    fn is_upload(&self) -> bool {
        self.direction == Direction::ToWorker
    }

    fn host_address(&self) -> usize {
        if self.is_upload() { self.copy.from } else { self.copy.to }
    }

    fn host_range(&self) -> Range<usize> {
        self.host_address()..self.host_address() + self.copy.len
    }

    fn device_address(&self) -> Address {
        if self.is_upload() { self.copy.to } else { self.copy.from }
    }

    fn with_host_address(&self, host: usize) -> Self {
        let copy =
            if self.is_upload() { Memcpy1D { from: host, ..self.copy } } else { Memcpy1D { to: host, ..self.copy } };
        Self { copy, ..*self }
    }

    /// The whole copy, with the worker's side of the host memory at `remote`.
    fn to_transfer_range(self, remote: usize) -> TransferRange {
        TransferRange { direction: self.direction, local: self.host_address(), remote, len: self.copy.len }
    }

    unsafe fn scan_source(&self) -> CudaResult {
        if self.is_upload() {
            self.cx.worker.memory.scan_upload(self.copy.from, self.copy.len, self.copy.to)
        } else {
            Ok(())
        }
    }

    /// Builds the driver's copy of `part`, between the GPU and the worker's memory.
    unsafe fn build_part_request(&self, part: TransferRange) -> CudaResult<Request<'a>> {
        let device = self.device_address() + (part.local - self.host_address());
        let (to, from) = if self.is_upload() { (device, part.remote) } else { (part.remote, device) };
        Memcpy1D { to, from, len: part.len, ..self.copy }.build_async_request(self.cx)
    }

    /// Checks the device end before the copy is split or any application memory is accessed.
    fn validate_device_end(&mut self) -> CudaResult {
        if !self.is_validated {
            location::validate_device_range(self.cx, self.device_address(), self.copy.len)?;
        }
        self.is_validated = true;
        Ok(())
    }

    /// Sends the bytes in the request, or receives them in its reply.
    unsafe fn run_inline(&self) -> CudaResult {
        let (cx, Memcpy1D { to, len, is_synchronous, .. }) = (self.cx, self.copy);
        if !self.is_upload() {
            let mut request = self.copy.build_sync_request(cx)?;
            request.frame.add_trailing_output(slot!(cuMemcpyAsync, to), to as _, len)?;
            return if is_synchronous { cx.wait(request) } else { recent_sync::wait_and_synchronize(cx, request) };
        }
        self.scan_source()?;
        cx.post_if(self.build_inline_upload(is_synchronous)?, self.is_validated && !is_synchronous)
    }

    /// Builds a request that contains the source's bytes.
    unsafe fn build_inline_upload(&self, is_synchronous: bool) -> CudaResult<Request<'_>> {
        let (cx, copy) = (self.cx, self.copy);
        let mut request = if is_synchronous { copy.build_sync_request(cx)? } else { copy.build_async_request(cx)? };
        request.frame.add_input(slot!(cuMemcpyAsync, from), copy.from as *const u8, copy.len)?;
        Ok(request)
    }

    /// Starts to send a source that cannot change before the stream reaches the copy.
    unsafe fn upload_now(&self, range: TransferRange, access: DirectAccess) -> CudaResult {
        let cx = self.cx;
        if range.len <= MAX_INLINE_BYTES {
            drop(access);
            return Self { copy: Memcpy1D { is_synchronous: false, ..self.copy }, ..*self }.run_inline();
        }
        if range.len <= MAX_SYNC_UPLOAD_BYTES {
            connection::transfer_blocking(cx.worker.session, range, None)?;
            drop(access);
            return cx.post_if(self.build_part_request(range)?, true);
        }
        // Queueing a request can map memory for kernels, which waits for the access. So all transfers start first.
        let semaphores = split_into_parts(range).map(|_| StreamSemaphore::new(cx)).collect::<CudaResult<Vec<_>>>()?;
        let access = Arc::new(access);
        for (part, semaphore) in split_into_parts(range).zip(&semaphores) {
            let observer = UploadObserver { semaphore: semaphore.clone(), _access: access.clone() };
            cx.worker.session.bulk.start_transfer(part, Some(Box::new(observer)));
        }
        drop(access);
        // The stream waits on a semaphore that is signaled once the bytes have arrived, so no thread waits.
        split_into_parts(range).zip(semaphores).try_for_each(|(part, semaphore)| {
            semaphore.enqueue_wait(cx, self.copy.stream)?;
            cx.post_if(self.build_part_request(part)?, true)
        })
    }

    /// The worker sends a message when the stream has passed the copy.
    unsafe fn download_part(&self, part: TransferRange) -> CudaResult {
        let (cx, transfers, copy) = (self.cx, self.cx.worker.memory.transfers(), self.build_part_request(part)?);
        let order = StreamOrder::from_header(&copy.frame.header);
        cx.post_if(copy, true)?;
        let Some(id) = transfers.begin_download(part, order) else { return self.enqueue_transfer(part) };
        semaphore::enqueue_notification(cx, self.copy.stream, id, part).inspect_err(|_| transfers.remove_download(id))
    }

    /// Transfers the bytes at the copy's position in the stream. This is correct in every case, including graphs, but
    /// makes the stream wait for the link.
    unsafe fn run_stream_ordered(&self, remote: usize) -> CudaResult {
        let range = self.to_transfer_range(remote);
        if self.is_upload() {
            self.enqueue_transfer(range)?;
            self.cx.post_if(self.build_part_request(range)?, self.is_validated)
        } else {
            self.cx.post_if(self.build_part_request(range)?, self.is_validated)?;
            self.enqueue_transfer(range)
        }
    }

    /// CUDA requires the application to keep the host memory valid until the copy is complete.
    unsafe fn enqueue_transfer(&self, range: TransferRange) -> CudaResult {
        let (memory, device_address) = (self.cx.worker.memory, self.device_address());
        semaphore::enqueue_transfer(self.cx, self.copy.stream, self.direction, move || {
            if range.direction == Direction::ToWorker {
                memory.scan_upload(range.local, range.len, device_address)?;
            }
            memory.transfers().transfer(range).map(|()| false)
        })
    }
}

fn split_into_parts(range: TransferRange) -> impl Iterator<Item = TransferRange> {
    range.split((range.len / 2).next_multiple_of(PAGE_SIZE).clamp(*PART_BYTES.start(), *PART_BYTES.end()))
}
