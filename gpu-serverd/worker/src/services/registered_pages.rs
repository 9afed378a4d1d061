//! Backs a client's registered memory with pages at the same addresses, so that kernels can use its host pointers.

use std::ops::Range;

use nix::sys::mman::{MmapAdvise, ProtFlags, madvise, mprotect};
use outboard_calls::Status;
use outboard_link::reserve_address_range;
use outboard_protocol::AddressWindow;
use parking_lot::Mutex;
use procfs::{
    FromRead,
    process::{MMPermissions, MMapPath, MemoryMap, MemoryMaps},
};
use rangemap::RangeSet;

use crate::error::CudaResult;

#[derive(Default)]
pub struct RegisteredPages {
    /// The addresses that nothing else in this process uses. They are read at first use.
    available: Mutex<Option<RangeSet<usize>>>,
}

/// Returns the ranges that the worker reserved above its window at startup.
fn find_reservations(maps: MemoryMaps, window: AddressWindow) -> RangeSet<usize> {
    let is_reservation = |map: &MemoryMap| map.pathname == MMapPath::Anonymous && map.perms == MMPermissions::PRIVATE;
    let to_range = |map: MemoryMap| Some(usize::try_from(map.address.0).ok()?..usize::try_from(map.address.1).ok()?);
    maps.into_iter()
        .filter(is_reservation)
        .filter_map(to_range)
        .filter(|range| range.start >= window.addresses().end)
        .collect()
}

impl RegisteredPages {
    /// Makes `pages` writable, and keeps their contents, since two registered ranges can share a page. Fails if this
    /// process uses any of the addresses.
    pub fn map(&self, pages: Range<usize>, window: AddressWindow) -> CudaResult {
        let start =
            std::ptr::NonNull::new(pages.start as _).filter(|_| !pages.is_empty()).ok_or(Status::INVALID_VALUE)?;
        let mut available = self.available.lock();
        let read_reservations = || MemoryMaps::from_file("/proc/self/maps").map(|maps| find_reservations(maps, window));
        let available = available.get_or_insert_with(|| read_reservations().unwrap_or_default());
        while let Some(gap) = { available.gaps(&pages).next() } {
            reserve_address_range(gap.clone()).map_err(|_| Status::ALREADY_MAPPED)?;
            available.insert(gap);
        }
        // SAFETY: nothing else uses the pages, and the advice changes no contents.
        unsafe {
            mprotect(start, pages.len(), ProtFlags::PROT_READ | ProtFlags::PROT_WRITE)
                .map_err(|_| Status::OUT_OF_MEMORY)?;
            let _ = madvise(start, pages.len(), MmapAdvise::MADV_HUGEPAGE);
        }
        Ok(())
    }

    pub fn contains(&self, pages: &Range<usize>) -> bool {
        self.available.lock().as_ref().is_some_and(|available| available.gaps(pages).next().is_none())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn used_addresses_are_refused() {
        let page = (&raw const *Box::leak(Box::new(0u8)) as usize) / 4096 * 4096;
        assert_eq!(
            RegisteredPages::default().map(page..page + 4096, AddressWindow::default()),
            Err(Status::ALREADY_MAPPED)
        );
    }

    #[test]
    fn shared_page_keeps_its_contents() {
        let (pages, start) = (RegisteredPages::default(), 0x1234_5000_0000);
        pages.map(start..start + 8192, AddressWindow::default()).unwrap();
        // SAFETY: both calls have mapped the second page.
        unsafe {
            ((start + 4096) as *mut u8).write(7);
            pages.map(start + 4096..start + 16384, AddressWindow::default()).unwrap();
            assert_eq!(((start + 4096) as *const u8).read(), 7);
        }
    }
}
