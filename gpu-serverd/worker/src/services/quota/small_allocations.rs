//! Linear allocations that share a block. One that fits into a block which is already in use takes no new memory.

use std::collections::BTreeSet;

use outboard_calls::types::Address;
use parking_lot::Mutex;

use super::sizes::BLOCK_BYTES;

/// The start address of each live allocation of at most half a block.
#[derive(Default)]
pub struct SmallAllocations(Mutex<BTreeSet<u64>>);

impl SmallAllocations {
    /// Records the allocation at `address`, and returns whether its block already held another.
    pub fn insert(&self, address: Address) -> bool {
        let (block_start, mut addresses) = (address as u64 / BLOCK_BYTES * BLOCK_BYTES, self.0.lock());
        let is_block_in_use = addresses.range(block_start..block_start + BLOCK_BYTES).next().is_some();
        addresses.insert(address as u64);
        is_block_in_use
    }

    pub fn remove(&self, address: Address) {
        self.0.lock().remove(&(address as u64));
    }

    /// Must accompany any call that can destroy a context, which frees its allocations.
    pub fn clear(&self) {
        self.0.lock().clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn block_is_in_use_while_it_holds_an_allocation() {
        let allocations = SmallAllocations::default();
        assert_eq!([0x20_0000, 0x3f_ff00, 0x40_0000].map(|address| allocations.insert(address)), [false, true, false]);
        allocations.remove(0x40_0000);
        assert!(!allocations.insert(0x40_0100));
    }
}
