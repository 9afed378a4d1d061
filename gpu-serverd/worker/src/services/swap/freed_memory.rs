//! Physical memory that the program has just freed. Creating and releasing it costs more than `cuMemAlloc` and
//! `cuMemFree` do, and an allocation of the same size often follows.

use std::time::{Duration, Instant};

use outboard_calls::types::Handle;
use parking_lot::Mutex;

/// How long the memory counts as the worker's after its free.
pub const FREED_MEMORY_TTL: Duration = Duration::from_millis(250);

/// It is unmapped, so its addresses are invalid as after any free.
pub struct FreedBlock {
    pub driver_handle: Handle,
    pub size: usize,
    freed_at: Instant,
}

#[derive(Default)]
pub struct FreedMemory(Mutex<Vec<FreedBlock>>);

impl FreedMemory {
    pub fn insert(&self, driver_handle: Handle, size: usize) {
        self.0.lock().push(FreedBlock { driver_handle, size, freed_at: Instant::now() });
    }

    pub fn take_block(&self, size: usize) -> Option<Handle> {
        let mut blocks = self.0.lock();
        let index = blocks.iter().rposition(|block| block.size == size)?;
        Some(blocks.swap_remove(index).driver_handle)
    }

    pub fn take_older_than(&self, age: Duration) -> Vec<FreedBlock> {
        self.0.lock().extract_if(.., |block| block.freed_at.elapsed() >= age).collect()
    }
}
