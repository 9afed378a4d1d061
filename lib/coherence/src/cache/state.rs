//! The state machine of the client's blocks.
//!
//! ```text
//!            read fault             write fault
//!   absent ─────────────► ReadOnly ─────────────► Compared, or Exclusive while the GPU is idle
//!          ◄─────────────          ◄─────────────
//!            eviction               write-back
//! ```
//!
//! Memory that is not paged is always `Compared`, and has only a shadow copy. Whenever the GPU may be running, the worker
//! watches every resident block.

use std::{collections::BTreeSet, ops::Range, sync::Arc, time::Instant};

use super::{
    blocks::{Access, BlockTable},
    channel::{Channel, Error, Inbox, Transport},
    pages::PageTable,
    policy,
    region::{MemoryKind, Region},
    userfault::InstallMode,
};
use crate::{
    geometry::split_into_blocks,
    shadow::{Shadow, ShadowSet},
    wire::WatchMode,
};

pub type Result<T = ()> = std::result::Result<T, Error>;

pub const ALL_ADDRESSES: Range<usize> = 0..usize::MAX;

/// How many more scans a paged block stays writable if it does not change.
#[derive(Clone, Copy, Default)]
pub struct ScanBudget {
    pub remaining: u32,
    pub initial: u32,
}

pub struct State<T> {
    pub channel: Channel<T>,
    pub inbox: Arc<Inbox>,
    pub page_table: Option<PageTable>,
    pub blocks: BlockTable,
    /// The budget is `None` for memory that is not paged.
    pub shadows: ShadowSet<Option<ScanBudget>>,
    /// The starts of the `Exclusive` blocks.
    pub exclusive: Vec<usize>,
    pub may_have_unwatched: bool,
    /// The starts of the regions that other processes can write to.
    pub shared_starts: Vec<usize>,
    /// No work of this process is queued or running.
    pub is_idle: bool,
    /// What remains of a window that was too large for one fetch, and the mode in which to install it.
    pub read_ahead: Option<(Region, InstallMode)>,
    /// The blocks in which the CPU has used atomic instructions. A submission evicts them, so that the next one faults.
    pub atomic_starts: BTreeSet<usize>,
    /// When the last atomic patch was sent, unless the GPU has written since.
    pub last_atomic_patch: Option<Instant>,
}

impl<T: Transport> State<T> {
    pub fn new(transport: T, inbox: Arc<Inbox>) -> Self {
        Self {
            channel: Channel(transport),
            inbox,
            page_table: None,
            blocks: BlockTable::default(),
            shadows: ShadowSet::default(),
            exclusive: Vec::new(),
            may_have_unwatched: false,
            shared_starts: Vec::new(),
            is_idle: true,
            read_ahead: None,
            atomic_starts: BTreeSet::new(),
            last_atomic_patch: None,
        }
    }

    pub fn enable_paging(&mut self, page_table: PageTable) {
        self.page_table = Some(page_table);
    }

    pub fn page_table(&self) -> &PageTable {
        self.page_table.as_ref().expect("only paged regions have blocks and faults")
    }

    pub fn scan_cost(&self) -> usize {
        self.shadows.scan_cost()
    }

    /// Whether the next submission has anything to do.
    pub fn needs_release(&self) -> bool {
        self.is_idle || !self.shadows.is_empty() || self.blocks.may_have_victims(true)
    }

    /// Whether the program could be exchanging data with a running kernel.
    pub fn needs_timer(&self) -> bool {
        let has_resident = !self.shadows.is_empty() || !self.blocks.is_empty();
        has_resident && !self.is_idle
    }

    pub fn capture_shadows(&mut self, run: &Region, budget: Option<ScanBudget>) {
        for block in split_into_blocks(run.range.clone()) {
            let local = run.to_local(block.start);
            // SAFETY: a region is mapped until it is removed, unless it is registered memory. The block is present.
            self.shadows.insert(unsafe { Shadow::capture(block, local, run.kind == MemoryKind::Registered, budget) });
        }
    }

    pub fn make_compared(&mut self, run: &Region) {
        let initial = policy::compute_scan_budget(run.range.len());
        self.capture_shadows(run, Some(ScanBudget { remaining: initial, initial }));
        self.blocks.update(run.range.clone(), |block| block.access = Access::Compared);
    }

    pub fn make_writable(&mut self, run: &Region, is_exclusive: bool) -> Result {
        if is_exclusive {
            self.blocks.update(run.range.clone(), |block| block.access = Access::Exclusive);
            self.exclusive.extend(split_into_blocks(run.range.clone()).map(|block| block.start));
        } else {
            self.make_compared(run);
        }
        Ok(self.page_table().userfault.set_write_protection(&run.to_local_pages(&run.range), false)?)
    }

    pub fn insert_run(&mut self, run: &Region, fault_start: usize, access: Access, is_watched: bool) {
        self.blocks.insert_run(run, fault_start, access, is_watched);
        self.may_have_unwatched |= !is_watched;
        if access == Access::Exclusive {
            self.exclusive.extend(split_into_blocks(run.range.clone()).map(|block| block.start));
        }
    }
}

pub fn choose_watch_mode(run: &Region) -> WatchMode {
    if run.kind == MemoryKind::Managed { WatchMode::Migrating } else { WatchMode::Paged }
}
