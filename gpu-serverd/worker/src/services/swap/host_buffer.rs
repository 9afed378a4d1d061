//! The pinned host memory that holds swapped data. Pinning is several times slower than copying, so the buffer is
//! prepared in advance and kept between swaps. It is private to the worker, and ends with it.

use std::{num::NonZeroUsize, ops::Range, ptr::NonNull};

use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap_anonymous, munmap};
use outboard_calls::table::{prelude::*, *};

use crate::{driver, error::CudaResult, process::read_available_kibibytes};

/// Pinning one chunk delays a call by about 10 ms.
const CHUNK_BYTES: usize = 64 << 20;
/// How many chunks are faulted in at a time, each by its own thread.
const PARALLEL_CHUNK_COUNT: usize = 8;

/// The address of an anonymous mapping.
struct Chunk(usize);

impl Chunk {
    fn allocate() -> Option<Self> {
        let (len, protection) = (NonZeroUsize::new(CHUNK_BYTES)?, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE);
        // SAFETY: the mapping is new. Both pieces of advice only make pinning faster.
        unsafe {
            let address = mmap_anonymous(None, len, protection, MapFlags::MAP_PRIVATE).ok()?;
            let _ = madvise(address, CHUNK_BYTES, MmapAdvise::MADV_HUGEPAGE);
            libc::madvise(address.as_ptr(), CHUNK_BYTES, libc::MADV_POPULATE_WRITE);
            Some(Self(address.addr().get()))
        }
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        // SAFETY: the chunk owns the mapping, and has been unpinned.
        let _ = NonNull::new(self.0 as *mut _).map(|address| unsafe { munmap(address, CHUNK_BYTES) });
    }
}

#[derive(Default)]
pub struct HostBuffer {
    chunks: Vec<Chunk>,
    /// The number of leading chunks that are pinned.
    pinned_count: usize,
}

impl HostBuffer {
    pub fn pinned_bytes(&self) -> usize {
        self.pinned_count * CHUNK_BYTES
    }

    /// Allocates some of the chunks that are missing for `size` bytes, unless one can already be pinned. It makes no
    /// driver call.
    pub fn allocate_chunks(&mut self, size: usize) -> CudaResult {
        let missing_count = size.div_ceil(CHUNK_BYTES).saturating_sub(self.chunks.len());
        if missing_count == 0 || self.pinned_count < self.chunks.len() {
            return Ok(());
        }
        // Faulting in more pages than are available would invoke the OOM killer.
        if read_available_kibibytes().is_some_and(|available| missing_count * (CHUNK_BYTES >> 10) > available) {
            return Err(Status::OUT_OF_MEMORY);
        }
        std::thread::scope(|scope| {
            let start_thread = |_| std::thread::Builder::new().spawn_scoped(scope, Chunk::allocate);
            let threads: Vec<_> = (0..missing_count.min(PARALLEL_CHUNK_COUNT)).map(start_thread).collect();
            self.chunks.extend(threads.into_iter().filter_map(|thread| thread.ok()?.join().ok()?));
        });
        if self.pinned_count < self.chunks.len() { Ok(()) } else { Err(Status::OUT_OF_MEMORY) }
    }

    /// Pins the next allocated chunk, in the current context.
    pub fn pin_chunk(&mut self) -> CudaResult {
        if let Some(&Chunk(address)) = self.chunks.get(self.pinned_count) {
            // SAFETY: the chunk stays mapped until it is unpinned.
            unsafe {
                driver::call(cuMemHostRegister_v2 {
                    address,
                    size: CHUNK_BYTES,
                    flags: sys::CU_MEMHOSTREGISTER_PORTABLE,
                })
            }?;
            self.pinned_count += 1;
        }
        Ok(())
    }

    /// Frees the chunks beyond `size` bytes. The context that pinned them must be current.
    pub fn shrink_to(&mut self, size: usize) {
        let chunk_count = size.div_ceil(CHUNK_BYTES);
        for &Chunk(address) in self.chunks.iter().take(self.pinned_count).skip(chunk_count) {
            // SAFETY: the call only names the range.
            let _ = unsafe { driver::call(cuMemHostUnregister { address }) };
        }
        self.pinned_count = self.pinned_count.min(chunk_count);
        self.chunks.truncate(chunk_count);
    }

    /// Returns the addresses of the buffer's `offsets`, split at chunks, since one copy cannot span two.
    pub fn iter_pieces(&self, offsets: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        (offsets.start / CHUNK_BYTES..offsets.end.div_ceil(CHUNK_BYTES)).map(move |index| {
            let (Chunk(address), first_offset) = (&self.chunks[index], index * CHUNK_BYTES);
            address + offsets.start.saturating_sub(first_offset)..address + CHUNK_BYTES.min(offsets.end - first_offset)
        })
    }
}
