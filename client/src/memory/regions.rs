//! Pinned, registered and managed host memory.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::atomic::{
        AtomicBool, AtomicUsize,
        Ordering::{Relaxed, SeqCst},
    },
};

use outboard_calls::{
    Status,
    types::{Context, Handle},
};
use parking_lot::RwLock;

use crate::{error::CudaResult, memory::hints::MemoryHints, state::arena::ArenaAllocation};

/// A pointer this close to a region refers to it: a one-based array starts before its first element.
const POINTER_MARGIN_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RegionKind {
    /// From `cuMemHostAlloc`.
    Pinned,
    /// The application's own memory.
    Registered,
    /// Pinned memory that is reported to the application as managed memory.
    EmulatedManaged,
    /// Real managed memory in the worker.
    Managed,
    /// A `__managed__` variable of this module or library.
    Variable(Handle),
    /// A pool allocation or a virtual memory mapping in the worker's host memory.
    DriverHost,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// The worker maps the same pages.
    SamePages,
    /// The worker has a copy that kernels can access, and the page cache keeps the two coherent.
    Coherent,
    /// Nothing is mapped for kernels. Copies transfer their own bytes, through `HostRegion::copy_address`.
    CopyOnly,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostRegion {
    /// The start address in this process.
    pub local: usize,
    /// The start address for kernels. It differs from `local` only for registered memory whose addresses the worker uses.
    pub remote: usize,
    /// The start of the worker's buffer for copies, if the region is or has been `CopyOnly`.
    pub copy_address: Option<usize>,
    pub len: usize,
    pub kind: RegionKind,
    pub sharing: Sharing,
    /// Kernels are expected to use it. Shared pages are accessible to them either way.
    pub is_for_kernels: bool,
    pub flags: u32,
    pub context: Context,
}

impl HostRegion {
    /// Returns a coherent region that has the same addresses on both sides.
    pub fn new(kind: RegionKind, addresses: Range<usize>, context: Context) -> Self {
        let (local, len) = (addresses.start, addresses.len());
        Self {
            local,
            remote: local,
            copy_address: None,
            len,
            kind,
            sharing: Sharing::Coherent,
            is_for_kernels: true,
            flags: 0,
            context,
        }
    }

    pub fn is_managed(&self) -> bool {
        matches!(self.kind, RegionKind::EmulatedManaged | RegionKind::Managed | RegionKind::Variable(_))
    }

    /// Whether the driver, as opposed to this client, allocated the worker's memory.
    pub fn is_driver_allocated(&self) -> bool {
        matches!(self.kind, RegionKind::Managed | RegionKind::Variable(_) | RegionKind::DriverHost)
    }

    pub fn is_shared_with_kernels(&self) -> bool {
        self.sharing == Sharing::SamePages && self.is_for_kernels
    }

    /// Whether kernels can use it only through the cache, on every link.
    fn needs_cache(&self) -> bool {
        !matches!(self.kind, RegionKind::Pinned | RegionKind::EmulatedManaged)
    }

    pub fn local_range(&self) -> Range<usize> {
        self.local..self.local + self.len
    }

    pub fn remote_range(&self) -> Range<usize> {
        self.remote..self.remote + self.len
    }

    /// The start of memory in the worker that the driver knows, and that has the region's attributes.
    pub fn driver_address(&self) -> usize {
        self.copy_address.unwrap_or(self.remote)
    }
}

/// A region with the state that it owns. Dropping the entry frees its arena memory.
pub struct RegionEntry {
    pub region: HostRegion,
    hints: MemoryHints,
    /// A copy has named the region.
    was_copied: AtomicBool,
    _backing: Vec<ArenaAllocation>,
}

/// The regions of one worker, by `HostRegion::local`.
pub struct RegionRegistry {
    entries: RwLock<BTreeMap<usize, RegionEntry>>,
    /// These bound the addresses of all regions whose use by kernels has to be detected.
    scan_start: AtomicUsize,
    scan_end: AtomicUsize,
    /// How many regions are shared with kernels, and how many need the cache.
    counts: [AtomicUsize; 2],
}

impl Default for RegionRegistry {
    fn default() -> Self {
        Self {
            entries: RwLock::default(),
            scan_start: usize::MAX.into(),
            scan_end: 0.into(),
            counts: Default::default(),
        }
    }
}

impl RegionRegistry {
    /// With `is_scanned`, [`Self::find_pointers`] reports pointers to the region.
    pub fn insert(&self, region: HostRegion, backing: Vec<ArenaAllocation>, is_scanned: bool) {
        let entry = RegionEntry { region, hints: MemoryHints::default(), was_copied: false.into(), _backing: backing };
        self.entries.write().insert(region.local, entry);
        self.update_counts(&region, 1);
        if is_scanned {
            self.scan_start.fetch_min(region.local.saturating_sub(POINTER_MARGIN_BYTES), Relaxed);
            self.scan_end.fetch_max(region.local_range().end + POINTER_MARGIN_BYTES, Relaxed);
        }
    }

    /// Returns the region that contains the local `address`.
    #[inline]
    pub fn get(&self, address: usize) -> Option<HostRegion> {
        self.find_overlapping(address..address.checked_add(1)?)
    }

    /// Like [`Self::get`], and records that a copy has named the region.
    pub fn get_for_copy(&self, address: usize) -> Option<HostRegion> {
        self.with_entry(address, |entry| {
            entry.was_copied.store(true, Relaxed);
            entry.region
        })
    }

    /// Whether a copy has named the region that contains the local `address`.
    pub fn was_copied(&self, address: usize) -> bool {
        self.with_entry(address, |entry| entry.was_copied.load(Relaxed)) == Some(true)
    }

    fn with_entry<T>(&self, address: usize, access: impl FnOnce(&RegionEntry) -> T) -> Option<T> {
        let entries = self.entries.read();
        let (_, entry) = entries.range(..=address).next_back()?;
        (address < entry.region.local_range().end).then(|| access(entry))
    }

    /// Returns the region that starts at the local address `start`.
    pub fn get_by_start(&self, start: usize) -> Option<HostRegion> {
        self.entries.read().get(&start).map(|entry| entry.region)
    }

    /// Returns the last region that overlaps the local `addresses`.
    #[inline]
    pub fn find_overlapping(&self, addresses: Range<usize>) -> Option<HostRegion> {
        let last = self.entries.read().range(..addresses.end).next_back().map(|(_, entry)| entry.region);
        last.filter(|region| region.local_range().end > addresses.start)
    }

    pub fn list(&self, predicate: impl Fn(&HostRegion) -> bool) -> Vec<HostRegion> {
        self.entries.read().values().map(|entry| entry.region).filter(predicate).collect()
    }

    /// Returns the registered region whose copy in the worker contains `remote_address`.
    pub fn find_registered_by_remote(&self, remote_address: usize) -> Option<HostRegion> {
        self.list(|region| region.kind == RegionKind::Registered && region.remote_range().contains(&remote_address))
            .pop()
    }

    #[inline]
    pub fn needs_pointer_scan(&self) -> bool {
        self.scan_end.load(Relaxed) != 0
    }

    /// Calls `found` for each aligned word of `bytes` that points to a region, with the word's offset, the region, and
    /// whether a copy has named it. It may leave out regions that were inserted without `is_scanned`.
    #[inline]
    pub fn find_pointers(&self, bytes: &[u8], mut found: impl FnMut(usize, HostRegion, bool)) {
        let start = self.scan_start.load(Relaxed);
        let span = self.scan_end.load(Relaxed).saturating_sub(start);
        let words = bytes.as_chunks().0.iter().map(|&word| usize::from_le_bytes(word));
        if words.clone().fold(false, |any, word| any | (word.wrapping_sub(start) < span)) {
            for (index, word) in words.enumerate().filter(|(_, word)| word.wrapping_sub(start) < span) {
                self.list_near(word)
                    .into_iter()
                    .flatten()
                    .for_each(|(region, was_copied)| found(8 * index, region, was_copied));
            }
        }
    }

    #[inline(never)]
    fn list_near(&self, address: usize) -> [Option<(HostRegion, bool)>; 2] {
        let entries = self.entries.read();
        let nearest = entries.range(..address + POINTER_MARGIN_BYTES).rev().map(|(_, entry)| entry);
        let mut near = nearest.take_while(|entry| address < entry.region.local_range().end + POINTER_MARGIN_BYTES);
        [(); 2].map(|()| near.next().map(|entry| (entry.region, entry.was_copied.load(Relaxed))))
    }

    pub fn mark_coherent(&self, start: usize) {
        self.modify(start, |region| region.sharing = Sharing::Coherent);
    }

    pub fn mark_for_kernels(&self, start: usize) {
        self.modify(start, |region| region.is_for_kernels = true);
    }

    fn modify(&self, start: usize, change: impl FnOnce(&mut HostRegion)) {
        if let Some(RegionEntry { region, .. }) = self.entries.write().get_mut(&start) {
            let previous = *region;
            change(region);
            self.update_counts(region, 1);
            self.update_counts(&previous, -1);
        }
    }

    fn update_counts(&self, region: &HostRegion, delta: isize) {
        for (count, is_counted) in self.counts.iter().zip([region.is_shared_with_kernels(), region.needs_cache()]) {
            count.fetch_add(if is_counted { delta.cast_unsigned() } else { 0 }, SeqCst);
        }
    }

    /// Whether kernels use both shared pages and memory that needs the cache.
    pub fn is_mixed(&self) -> bool {
        self.counts.iter().all(|count| count.load(SeqCst) > 0)
    }

    /// Calls `access` with the hints of the managed region that contains all `len` bytes at `address`.
    pub fn with_hints<T>(
        &self,
        address: usize,
        len: usize,
        access: impl FnOnce(&mut MemoryHints) -> T,
    ) -> CudaResult<T> {
        let mut entries = self.entries.write();
        let (_, entry) = entries.range_mut(..=address).next_back().ok_or(Status::INVALID_VALUE)?;
        let available = entry.region.local_range().end.saturating_sub(address);
        if entry.region.is_managed() && (1..=available).contains(&len) {
            Ok(access(&mut entry.hints))
        } else {
            Err(Status::INVALID_VALUE)
        }
    }

    pub fn remove(&self, start: usize) -> Option<RegionEntry> {
        self.entries.write().remove(&start).inspect(|entry| self.update_counts(&entry.region, -1))
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    fn create_registry(kind: RegionKind) -> RegionRegistry {
        let registry = RegionRegistry::default();
        registry.insert(HostRegion { remote: 900, ..HostRegion::new(kind, 5000..5050, 1) }, Vec::new(), true);
        registry
    }

    fn find_pointers(registry: &RegionRegistry, words: &[usize]) -> Vec<(usize, bool)> {
        let mut found = Vec::new();
        registry.find_pointers(words.as_bytes(), |offset, _, was_copied| found.push((offset, was_copied)));
        found
    }

    #[test]
    fn lookup_is_bounded_by_the_region() {
        let registry = create_registry(RegionKind::Pinned);
        let found = [4999, 5000, 5049, 5050, usize::MAX].map(|address| registry.get(address).is_some());
        assert_eq!(found, [false, true, true, false, false]);
    }

    #[test]
    fn only_registered_memory_is_found_by_remote_address() {
        assert!(create_registry(RegionKind::Registered).find_registered_by_remote(949).is_some());
        assert!(create_registry(RegionKind::Pinned).find_registered_by_remote(949).is_none());
    }

    #[test]
    fn hints_require_a_range_inside_managed_memory() {
        let registry = create_registry(RegionKind::Managed);
        let is_accepted = |(address, len)| registry.with_hints(address, len, |_| ()).is_ok();
        assert_eq!([(5000, 50), (5001, 50), (5000, 0), (5050, 1)].map(is_accepted), [true, false, false, false]);
        assert!(create_registry(RegionKind::Pinned).with_hints(5000, 50, |_| ()).is_err());
    }

    #[test]
    fn scan_finds_pointers_just_outside_a_region() {
        let found = find_pointers(&create_registry(RegionKind::Pinned), &[0, 4992, 9000, 5050, usize::MAX]);
        assert_eq!(found, [(8, false), (24, false)]);
    }

    #[test]
    fn shared_pages_beside_managed_memory_are_mixed() {
        let registry = create_registry(RegionKind::Managed);
        let shared = HostRegion {
            sharing: Sharing::SamePages,
            is_for_kernels: false,
            ..HostRegion::new(RegionKind::Pinned, 9000..9100, 1)
        };
        registry.insert(shared, Vec::new(), false);
        assert!(!registry.is_mixed());
        registry.mark_for_kernels(9000);
        assert!(registry.is_mixed());
        registry.mark_coherent(9000);
        assert!(!registry.is_mixed());
    }

    #[test]
    fn scan_reports_earlier_copies() {
        let registry = create_registry(RegionKind::Pinned);
        registry.get_for_copy(5010);
        assert_eq!(find_pointers(&registry, &[5000]), [(0, true)]);
    }
}
