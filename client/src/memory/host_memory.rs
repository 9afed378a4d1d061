//! The life cycle of host memory that the GPU can access: adding a region, mapping it for kernels, and removing it.

use std::{
    ops::Range,
    sync::{Arc, Once, OnceLock, atomic::Ordering::Relaxed},
};

use outboard_calls::{
    Frame, Status, sys,
    table::{outboardDiscard, outboardFence, outboardPin},
    types::Enum,
};
use outboard_coherence::{Contents, Error, MemoryKind, PAGE_BYTES, PageCache, Region, STAGING_BYTES, Userfault};
use outboard_session::Session;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::{
    error::CudaResult,
    memory::{
        cache_transport::SessionTransport,
        driver_pages::DriverPages,
        regions::{HostRegion, RegionKind, RegionRegistry, Sharing},
        shared_mapping::SharedMapping,
        transfers::Transfers,
    },
    state::{
        arena::{Arena, ArenaAllocation},
        captures::CaptureRegistry,
    },
};

pub const PIN_FLAGS: u32 = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;

pub struct HostMemory {
    pub shared: &'static SessionTransport,
    pub cache: PageCache<&'static SessionTransport>,
    arena: Arc<Arena>,
    /// Whether the cache has started, with the reason if it cannot page.
    paging: OnceLock<CudaResult<Option<String>>>,
    /// Also serializes changes to which memory is coherent.
    driver_pages: Mutex<DriverPages>,
    /// The shared pages of each region that has left them, by its start.
    shared_mappings: Mutex<FxHashMap<usize, SharedMapping>>,
    slow_path_logged: Once,
    fault_hint_logged: Once,
}

impl HostMemory {
    pub fn new(session: &'static Session, arena: Arc<Arena>, captures: &'static CaptureRegistry) -> Self {
        let shared = &*Box::leak(Box::new(SessionTransport::new(session, captures)));
        Self {
            shared,
            cache: PageCache::new(shared),
            arena,
            paging: OnceLock::new(),
            driver_pages: Mutex::default(),
            shared_mappings: Mutex::default(),
            slow_path_logged: Once::new(),
            fault_hint_logged: Once::new(),
        }
    }

    #[inline]
    pub fn regions(&self) -> &'static RegionRegistry {
        &self.shared.regions
    }

    #[inline]
    pub fn transfers(&self) -> &'static Transfers {
        &self.shared.transfers
    }

    /// Converts an error of the cache. Memory may now be incoherent, so the connection ends.
    pub fn check_cache_result(&self, result: Result<(), Error>) -> CudaResult {
        result.map_err(|error| self.shared.session.mark_disconnected(error))
    }

    /// Starts the cache if necessary, and returns whether it can page.
    pub fn start_cache(&'static self) -> CudaResult<bool> {
        let start = || {
            let staging = self.arena.allocate(STAGING_BYTES).ok_or(Status::OUT_OF_MEMORY)?;
            // SAFETY: the allocation is never freed.
            unsafe { self.shared.session.bulk.pin(self.shared.staging.get_or_init(|| staging).pages()) };
            let userfault = match std::env::var_os("OUTBOARD_USERFAULTFD") {
                Some(value) if value == "0" => Err("OUTBOARD_USERFAULTFD is 0".into()),
                _ => Userfault::open().map_err(|error| format!("userfaultfd is unavailable ({error})")),
            };
            let reason = userfault.as_ref().err().cloned();
            self.cache.start(userfault.ok()).map_err(|error| self.shared.session.mark_disconnected(error))?;
            Ok(reason)
        };
        self.paging.get_or_init(start).as_ref().map(Option::is_none).map_err(|&status| status)
    }

    pub fn is_cache_started(&self) -> bool {
        self.paging.get().is_some()
    }

    /// Records that kernels use host memory.
    fn mark_used_by_kernels(&self) {
        if !self.shared.is_used_by_kernels.swap(true, Relaxed) {
            log::debug!("kernels use host memory, so a large pinned upload behind queued work is read in stream order");
        }
        if let Some(Ok(Some(reason))) = self.paging.get() {
            self.slow_path_logged.call_once(|| {
                log::warn!(
                    "{reason}, so host memory that kernels use is slow; give this process access to /dev/userfaultfd \
                     (`outboard doctor` shows how)"
                );
            });
        }
    }

    /// Whether work that is queued or running may be waiting for the CPU, which can then still fill a buffer whose
    /// upload is queued behind that work.
    pub fn may_wait_for_cpu(&self) -> bool {
        self.transfers().host_dependency_count.load(Relaxed) > 0
            || self.shared.is_used_by_kernels.load(Relaxed) && !self.cache.is_idle()
    }

    /// Registers `region`, which owns `backing`.
    ///
    /// # Safety
    /// The region is mapped in the worker, and overlaps no other. Unless the driver allocated it, it is mapped here too,
    /// until it is removed. Otherwise its addresses are reserved here.
    pub unsafe fn add_region(&'static self, region: HostRegion, backing: Vec<ArenaAllocation>) -> CudaResult {
        match (region.sharing, region.kind) {
            (Sharing::CopyOnly, RegionKind::Registered) => self.shared.session.bulk.pin(region.local_range()),
            (Sharing::SamePages | Sharing::CopyOnly, _) => {}
            (Sharing::Coherent, _) if region.is_driver_allocated() => self.add_driver_pages(&region)?,
            (Sharing::Coherent, RegionKind::Registered) => self.add_to_cache(&region, Contents::InClient)?,
            (Sharing::Coherent, _) => self.add_to_cache(&region, Contents::Empty)?,
        }
        // Libraries map small buffers that their kernels may never use, so pinned memory counts once its address is seen.
        let is_for_kernels_only = region.is_managed() || region.is_driver_allocated();
        if is_for_kernels_only {
            self.mark_used_by_kernels();
        }
        self.regions().insert(region, backing, !is_for_kernels_only && !region.is_shared_with_kernels());
        self.unshare_regions()
    }

    /// Moves shared pages that kernels use into the cache, if that holds other memory. A flag in a shared page would be
    /// visible at once, before its payload in the cache.
    fn unshare_regions(&'static self) -> CudaResult {
        if !self.regions().is_mixed() {
            return Ok(());
        }
        self.start_cache()?;
        let _changing = self.driver_pages.lock();
        for region in self.regions().list(HostRegion::is_shared_with_kernels) {
            let cached = to_cache_region(&region);
            // SAFETY: the region and its guard page lie in the arena's shared mapping.
            unsafe {
                self.shared_mappings.lock().insert(region.local, SharedMapping::save(region.local, region.len)?);
                self.check_cache_result(self.cache.unshare_region(&cached))?;
            }
            self.regions().mark_coherent(region.local);
        }
        Ok(())
    }

    unsafe fn add_to_cache(&'static self, region: &HostRegion, contents: Contents) -> CudaResult {
        self.start_cache()?;
        // An adapter's registration would keep the physical pages that paging replaces.
        self.shared.session.bulk.unpin(region.local_range());
        self.check_cache_result(self.cache.add_region(&to_cache_region(region), contents))
    }

    unsafe fn add_driver_pages(&'static self, region: &HostRegion) -> CudaResult {
        self.start_cache()?;
        let mut driver_pages = self.driver_pages.lock();
        for pages in driver_pages.insert(&region.local_range()) {
            if libc::mprotect(pages.start as _, pages.len(), libc::PROT_READ | libc::PROT_WRITE) != 0 {
                return Err(Status::OUT_OF_MEMORY);
            }
            // A forked child has no managed memory natively either, and would read absent pages as zeros.
            libc::madvise(
                pages.start as _,
                pages.len(),
                if region.is_managed() { libc::MADV_DONTFORK } else { libc::MADV_DOFORK },
            );
            let kind = if region.is_managed() { MemoryKind::Managed } else { MemoryKind::Pinned };
            let region = Region { local: pages.start, range: pages, kind, is_shared: !region.is_managed(), padding: 0 };
            self.check_cache_result(self.cache.add_region(&region, Contents::InWorker))?;
        }
        Ok(())
    }

    /// Makes the region that starts at `start` accessible to kernels, if it is copy-only.
    pub fn map_for_kernels(&'static self, start: usize) -> CudaResult {
        self.map_copy_only_region(start)?;
        self.regions().mark_for_kernels(start);
        self.unshare_regions()
    }

    fn map_copy_only_region(&'static self, start: usize) -> CudaResult {
        let find_region = || self.regions().get_by_start(start).filter(|region| region.sharing == Sharing::CopyOnly);
        let _changing = find_region().map(|_| self.driver_pages.lock());
        let Some(region) = find_region() else { return Ok(()) };
        log::debug!("mapping the {} bytes of pinned memory at {start:#x} for kernels", region.len);
        let (mut frame, HostRegion { remote: address, len, .. }) = (Frame::default(), region);
        // SAFETY: the call takes no pointers, and the region's addresses are reserved for it on both sides.
        unsafe {
            frame.start(outboardPin {
                address,
                len,
                flags: PIN_FLAGS,
                staging: 0,
                replaced: region.driver_address(),
            })?;
            frame.header.context = region.context;
            // Pinning is forbidden during a capture, but the application did not ask for it.
            frame.header.set_capture_mode(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as Enum);
            self.shared.session.send_and_wait(&mut frame)?.status.into_result().inspect_err(|status| {
                log::error!("cannot map the {len} bytes of pinned memory at {start:#x} for kernels: {status}");
            })?;
            self.transfers().mark_coherent(region.local_range());
            self.add_to_cache(&region, Contents::InClient)?;
            // A stream may be released by other means than the message ring.
            self.shared.session.call(outboardFence {})?;
        }
        self.regions().mark_coherent(start);
        Ok(())
    }

    /// Maps the regions to which words of `bytes` point, because kernels are about to receive `bytes`.
    ///
    /// `is_unreliable` receives a word's offset, and says whether it may be uninitialized. Such a word often holds the
    /// address from a recent copy, so it does not count for a region that copies have named.
    #[inline]
    pub fn map_referenced_regions(&'static self, bytes: &[u8], is_unreliable: impl Fn(usize) -> bool) -> CudaResult {
        let mut result = Ok(());
        if self.regions().needs_pointer_scan() {
            self.regions().find_pointers(bytes, |offset, region, was_copied| {
                let is_known = region.sharing != Sharing::CopyOnly
                    && region.is_for_kernels
                    && self.shared.is_used_by_kernels.load(Relaxed);
                if !(is_known || was_copied && is_unreliable(offset)) {
                    result = result.and_then(|()| self.map_for_kernels(region.local));
                    self.mark_used_by_kernels();
                }
            });
        }
        result
    }

    /// Like [`Self::map_referenced_regions`], for the start of the `len` bytes at `source` that are being uploaded to
    /// the device address `destination`. That finds a table of pointers without slowing a large upload.
    pub unsafe fn scan_upload(&'static self, source: usize, len: usize, destination: usize) -> CudaResult {
        const MAX_SCANNED_BYTES: usize = 64 << 10;
        let skipped = len.min(destination.wrapping_neg() % 8);
        let bytes = std::slice::from_raw_parts((source + skipped) as *const u8, (len - skipped).min(MAX_SCANNED_BYTES));
        self.map_referenced_regions(bytes, |_| false)
    }

    /// Maps the regions whose addresses the cache has found among the CPU's writes.
    #[inline]
    pub fn map_escaped_regions(&'static self) -> CudaResult {
        while let Some(start) = self.shared.escaped.peek() {
            let result = self.map_for_kernels(start);
            self.shared.escaped.remove(start);
            self.mark_used_by_kernels();
            result?;
        }
        Ok(())
    }

    /// Explains once that `status` may come from a kernel's access to copy-only memory.
    #[cold]
    pub fn explain_fault(&self, status: Status) {
        let list_unmapped = || self.regions().list(|region| region.sharing == Sharing::CopyOnly);
        if let Some(unmapped) =
            (status == Status::ILLEGAL_ADDRESS).then(list_unmapped).filter(|regions| !regions.is_empty())
        {
            self.fault_hint_logged.call_once(|| {
                log::error!(
                    "a kernel accessed an illegal address. {} large pinned buffers, such as {:#x?}, are not mapped for \
                     kernels, because nothing showed that a kernel uses them. If one does, allocate it with \
                     cudaHostAllocMapped or cudaHostRegisterMapped, or set OUTBOARD_MAP_PINNED=1",
                    unmapped.len(),
                    unmapped[0].local_range(),
                );
            });
        }
    }

    /// Removes the region that starts at `start`, and frees its memory. No work on the GPU may still use it.
    pub fn remove_region(&self, start: usize) -> CudaResult {
        let mut driver_pages = self.driver_pages.lock();
        let Some(entry) = self.regions().remove(start) else { return Ok(()) };
        let region = entry.region;
        if region.is_driver_allocated() {
            // Virtual memory keeps its contents while it is unmapped.
            let contents = if region.is_managed() { Contents::Empty } else { Contents::InWorker };
            return driver_pages
                .remove(&region.local_range())
                .into_iter()
                .try_for_each(|pages| self.unmap_driver_pages(pages, contents));
        }
        drop(driver_pages);
        self.transfers().remove_region(region.local_range());
        if region.sharing == Sharing::Coherent {
            let contents = if region.kind == RegionKind::Registered { Contents::InClient } else { Contents::Empty };
            self.check_cache_result(self.cache.remove_regions(region.remote_range(), contents))?;
        }
        if region.kind != RegionKind::Registered {
            return self.shared_mappings.lock().remove(&start).map_or(Ok(()), SharedMapping::restore);
        }
        self.shared.session.bulk.unpin(region.local_range());
        let has_own_pages = region.sharing == Sharing::Coherent && region.remote == region.local;
        if has_own_pages {
            // SAFETY: the call takes no pointers into this process.
            unsafe { self.shared.session.call(outboardDiscard { address: start, len: region.len }) }
        } else {
            Ok(())
        }
    }

    fn unmap_driver_pages(&self, pages: Range<usize>, contents: Contents) -> CudaResult {
        self.check_cache_result(self.cache.remove_regions(pages.clone(), contents))?;
        // SAFETY: no allocation uses the pages any more.
        unsafe {
            libc::mprotect(pages.start as _, pages.len(), libc::PROT_NONE);
            libc::madvise(pages.start as _, pages.len(), libc::MADV_DONTNEED);
        }
        Ok(())
    }
}

fn to_cache_region(region: &HostRegion) -> Region {
    let (kind, padding) = match region.kind {
        RegionKind::Registered => (MemoryKind::Registered, 0),
        _ => (MemoryKind::Pinned, PAGE_BYTES),
    };
    Region { range: region.remote_range(), local: region.local, kind, is_shared: false, padding }
}
