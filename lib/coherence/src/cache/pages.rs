//! Changes the presence and protection of the client's pages.

use std::{ffi::c_void, num::NonZeroUsize, ops::Range, ptr::NonNull, sync::Arc};

use nix::sys::mman::{MRemapFlags, MapFlags, ProtFlags, mmap_anonymous, mremap};

use super::{
    channel::MAX_TRANSFER_BYTES,
    region::MemoryKind,
    userfault::{InstallMode, Userfault},
};
use crate::{
    geometry::{PAGE_BYTES, cover_pages},
    parallel::try_for_each_chunk,
};

pub struct PageTable {
    pub userfault: Arc<Userfault>,
    /// Holds pages while they are checked for DMA. It has `MAX_TRANSFER_BYTES`, and lasts as long as the process.
    scratch: usize,
}

/// # Safety
/// `advice` is harmless for the contents of `pages`.
unsafe fn advise(pages: &Range<usize>, advice: i32) -> nix::Result<()> {
    // SAFETY: guaranteed by the caller.
    nix::Error::result(unsafe { libc::madvise(pages.start as _, pages.len(), advice) }).map(drop)
}

/// Makes each of `pages` present and, if it is writable, exclusive to this process.
pub fn populate(pages: &Range<usize>) -> nix::Result<()> {
    // SAFETY: neither advice changes any contents.
    unsafe { advise(pages, libc::MADV_POPULATE_WRITE).or_else(|_| advise(pages, libc::MADV_POPULATE_READ)) }
}

/// Replaces the mapping of `pages` in one step with private pages that start with the concatenated `contents`.
///
/// # Safety
/// Nothing needs the old mapping, and `contents` fit.
pub unsafe fn replace_with_private<'a>(
    pages: &Range<usize>,
    contents: impl Iterator<Item = &'a [u8]>,
) -> nix::Result<()> {
    let replacement = map_private(pages.len())?;
    let flags = MRemapFlags::MREMAP_MAYMOVE | MRemapFlags::MREMAP_FIXED;
    // SAFETY: guaranteed by the caller.
    unsafe {
        contents.fold(replacement.cast::<u8>(), |target, bytes| {
            target.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            target.add(bytes.len())
        });
        mremap(replacement, pages.len(), pages.len(), flags, NonNull::new(pages.start as _)).map(drop)
    }
}

fn map_private(len: usize) -> nix::Result<NonNull<c_void>> {
    let (protection, flags) =
        (ProtFlags::PROT_READ | ProtFlags::PROT_WRITE, MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE);
    // SAFETY: the mapping is not fixed.
    unsafe { mmap_anonymous(None, NonZeroUsize::new(len).ok_or(nix::Error::EINVAL)?, protection, flags) }
}

/// See [`PageTable::block_writes`].
pub struct WriteBlock<'a> {
    userfault: &'a Userfault,
    ranges: Vec<Range<usize>>,
}

impl WriteBlock<'_> {
    fn set_protection(&self, is_protected: bool) {
        // This fails only if the program has unmapped the memory.
        self.ranges.iter().for_each(|pages| _ = self.userfault.set_write_protection(pages, is_protected));
    }
}

impl Drop for WriteBlock<'_> {
    fn drop(&mut self) {
        self.set_protection(false);
    }
}

/// Moves the page table entries of `source` to `target`, or else to a new address and leaves `source` mapped but empty.
///
/// # Safety
/// Nothing needs the pages at `source`, or the mapping at `target`.
unsafe fn remap_pages(source: &Range<usize>, target: Option<usize>) -> nix::Result<usize> {
    let flags = libc::MREMAP_MAYMOVE | if target.is_some() { libc::MREMAP_FIXED } else { libc::MREMAP_DONTUNMAP };
    let (len, target) = (source.len(), target.unwrap_or(0));
    // SAFETY: guaranteed by the caller. Older C libraries pass no target with `MREMAP_DONTUNMAP`, which requires one.
    let address =
        nix::Error::result(unsafe { libc::syscall(libc::SYS_mremap, source.start, len, len, flags, target) })?;
    usize::try_from(address).map_err(|_| nix::Error::EFAULT)
}

impl PageTable {
    pub fn new(userfault: Userfault) -> nix::Result<Self> {
        let scratch = map_private(MAX_TRANSFER_BYTES)?.as_ptr() as usize;
        // SAFETY: the advice changes no contents. A huge page would leave no absent pages to move to.
        let _ = unsafe { advise(&(scratch..scratch + MAX_TRANSFER_BYTES), libc::MADV_NOHUGEPAGE) };
        userfault.register(&(scratch..scratch + MAX_TRANSFER_BYTES), false)?;
        Ok(Self { userfault: Arc::new(userfault), scratch })
    }

    /// Write-protects the present, writable `pages`, and returns how many bytes at their start it protected.
    ///
    /// DMA, as for `O_DIRECT` or RDMA, ignores protection and keeps the physical page. So a page that a device can reach
    /// must stay writable and in place. Moving a page fails exactly then, so memory that allows DMA is moved away and
    /// copied back.
    pub fn protect(&self, pages: &Range<usize>, kind: MemoryKind) -> nix::Result<usize> {
        if kind == MemoryKind::Managed {
            return self.userfault.set_write_protection(pages, true).map(|()| pages.len());
        }
        if !self.userfault.can_move {
            return Ok(0);
        }
        let moved =
            self.userfault.move_pages(&(pages.start..pages.end.min(pages.start + MAX_TRANSFER_BYTES)), self.scratch);
        if moved > 0 {
            try_for_each_chunk(moved, |chunk| {
                self.userfault.install(
                    &(pages.start + chunk.start..pages.start + chunk.end),
                    self.scratch + chunk.start,
                    InstallMode::Protected,
                )
            })?;
            // SAFETY: the contents have been copied back.
            unsafe { advise(&(self.scratch..self.scratch + moved), libc::MADV_DONTNEED) }?;
        }
        Ok(moved)
    }

    /// Makes the CPU's writes to the writable `ranges` of pages wait until the result is dropped.
    pub fn block_writes(&self, ranges: Vec<Range<usize>>) -> WriteBlock<'_> {
        let block = WriteBlock { userfault: &self.userfault, ranges };
        block.set_protection(true);
        block
    }

    /// Makes the CPU's accesses to the writable `pages` wait, and returns another address for them. They keep their
    /// physical pages, so DMA continues.
    ///
    /// # Safety
    /// `pages` are private, anonymous and paged, and [`Self::restore`] follows before any fault is handled.
    pub unsafe fn relocate(&self, pages: &Range<usize>) -> nix::Result<usize> {
        // SAFETY: guaranteed by the caller.
        unsafe { remap_pages(pages, None) }
    }

    /// # Safety
    /// `address` is the result of [`Self::relocate`] for `pages`.
    pub unsafe fn restore(&self, pages: &Range<usize>, address: usize) -> nix::Result<()> {
        // SAFETY: guaranteed by the caller.
        unsafe { remap_pages(&(address..address + pages.len()), Some(pages.start)) }
            .inspect_err(|_| self.revoke(pages))?;
        // A mapping loses its registration when it moves.
        self.userfault.register(pages, true)?;
        self.userfault.wake(pages)
    }

    /// Whether `pages` still belong to their region. A program can unmap registered memory and reuse its addresses.
    /// The pages must be write-protected.
    pub fn is_still_mapped(&self, pages: &Range<usize>, kind: MemoryKind) -> bool {
        kind != MemoryKind::Registered || self.userfault.set_write_protection(pages, true).is_ok()
    }

    /// # Safety
    /// `pages` belong to a region, and the worker has their contents or they are not needed.
    pub unsafe fn discard(&self, pages: &Range<usize>) -> nix::Result<()> {
        // SAFETY: guaranteed by the caller. Only the second advice works under `mlockall`, and it needs Linux 5.18.
        unsafe { advise(pages, libc::MADV_DONTNEED).or_else(|_| advise(pages, libc::MADV_DONTNEED_LOCKED)) }
    }

    /// Ends a fault that needs no data: one in padding, or one that has been resolved meanwhile.
    pub fn wake_faulting_thread(&self, address: usize, is_missing: bool) -> nix::Result<()> {
        let page = cover_pages(&(address..address + 1));
        if is_missing
            && self.userfault.install(&page, [0u8; PAGE_BYTES].as_ptr() as usize, InstallMode::Writable).is_ok()
        {
            return Ok(());
        }
        self.userfault.wake(&page)
    }

    /// Makes every access to `pages` a segmentation fault, since their contents are unavailable.
    pub fn revoke(&self, pages: &Range<usize>) {
        // SAFETY: the pages belong to a region.
        unsafe { libc::mprotect(pages.start as _, pages.len(), libc::PROT_NONE) };
        let _ = self.userfault.wake(pages);
    }
}
