//! Tracks `cuMemCreate` allocations in host memory, which the driver frees once they are released and unmapped.

use std::{collections::BTreeMap, ops::Range};

use outboard_calls::types::{Address, Handle};
use parking_lot::Mutex;

#[derive(Default)]
struct State {
    /// How many references and mappings each allocation has.
    use_counts: BTreeMap<Handle, usize>,
    mappings: BTreeMap<Address, Handle>,
}

impl State {
    fn remove_use(&mut self, handle: Handle) -> Option<Handle> {
        let count = self.use_counts.get_mut(&handle)?;
        *count -= 1;
        (*count == 0).then(|| self.use_counts.remove(&handle).map(|_| handle))?
    }
}

#[derive(Default)]
pub struct HostAllocations(Mutex<State>);

impl HostAllocations {
    pub fn insert(&self, handle: Handle) {
        self.0.lock().use_counts.insert(handle, 1);
    }

    /// Counts a reference to `handle`, or its mapping at `address`. Other memory is ignored.
    pub fn add_use(&self, handle: Handle, address: Option<Address>) {
        let mut state = self.0.lock();
        if let Some(count) = state.use_counts.get_mut(&handle) {
            *count += 1;
            state.mappings.extend(address.map(|address| (address, handle)));
        }
    }

    /// Returns `handle` if this was its last use.
    pub fn release(&self, handle: Handle) -> Option<Handle> {
        self.0.lock().remove_use(handle)
    }

    /// Returns the allocations whose last use was a mapping in `addresses`.
    pub fn unmap(&self, addresses: Range<Address>) -> Vec<Handle> {
        let mut state = self.0.lock();
        let unmapped: Vec<_> = state.mappings.extract_if(addresses, |_, _| true).collect();
        unmapped.into_iter().filter_map(|(_, handle)| state.remove_use(handle)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn released_allocation_lives_until_unmapped() {
        let allocations = HostAllocations::default();
        allocations.insert(7);
        allocations.add_use(7, Some(0x1000));
        allocations.add_use(8, Some(0x2000));
        assert_eq!(allocations.release(7), None);
        assert_eq!(allocations.unmap(0..0x3000), [7]);
    }
}
